"""A stored model as ONNX."""

import json
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from dermadapt import __version__
from dermadapt.errors import missing_extra
from dermadapt.files import ResultFile, StrPath
from dermadapt.model.checkpoint import load_predictor
from dermadapt.model.predictor import Predictor
from dermadapt.model.screen import WARNINGS
from dermadapt.workflows.training import quietly


def export(model: StrPath, out: StrPath, *, overwrite: bool = False) -> Path:
    """Write one ONNX file that does all that `classify` does after resizing.

    Its input `pixels` is `uint8`, shape (n, 3, side, side). Its two outputs are `probabilities`
    and `prediction`, a class's number. The optional input `columns` chooses what `probabilities`
    holds: the classes by default, and after them come `flagged` and `warning`. Its metadata has,
    as JSON, `classes`, `columns`, `warnings`, `positive`, `detected`, `threshold` and
    `preprocessing`.

    Args:
        model: A checkpoint from `adapt` or `fit`.
        out: The file to write.
        overwrite: Replace it if it exists.

    Returns:
        The file's path.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise missing_extra("Exporting", "onnx")
    result = ResultFile(out, overwrite, model)
    predictor = load_predictor(model)
    example = torch.zeros(2, 3, predictor.side, predictor.side, dtype=torch.uint8)
    classes = torch.arange(len(predictor.classes.names))
    with quietly("torch.onnx", "onnxscript", "onnx_ir"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _TwoOutputs(predictor).eval(),
            (example, classes),
            input_names=["pixels", "columns"],
            output_names=["probabilities", "prediction"],
            dynamic_shapes=({0: torch.export.Dim("images")}, {0: torch.export.Dim("chosen")}),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which would give away the user's paths.
    program.model.metadata_props.update(_metadata(predictor))
    from onnx.numpy_helper import from_array

    onnx_model = program.model_proto
    # An initializer of the same name is how ONNX gives an input a default.
    onnx_model.graph.initializer.append(from_array(classes.numpy(), "columns"))
    with result.writing() as scratch:
        scratch.write_bytes(onnx_model.SerializeToString())
    return result.path


class _TwoOutputs(nn.Module):
    """Programs unpack two outputs, so the flag and the warning are further columns of the first."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, pixels: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        found = self.predictor(pixels)
        flags = torch.stack([found.flagged.float(), found.warning.float()], 1)
        return torch.cat([found.probabilities, flags], 1).index_select(1, columns), found.prediction


def _metadata(predictor: Predictor) -> dict[str, str]:
    side = predictor.side
    preprocessing = {
        "size": [side, side],
        "resize": "the whole picture, with Pillow's bilinear filter",
        "jpeg": f"before decoding, call Pillow's Image.draft(None, ({2 * side}, {2 * side}))",
        "colour": "8-bit sRGB, after any EXIF rotation",
        "layout": "NCHW",
        "dtype": "uint8",
        "normalisation": "none: the model crops and normalises",
    }
    values = {
        "classes": predictor.classes.names,
        "columns": [*(f"p_{name}" for name in predictor.classes.names), "flagged", "warning"],
        "warnings": WARNINGS,
        "detected": predictor.detected,
        "positive": predictor.classes.positive,
        "threshold": predictor.threshold,
        "preprocessing": preprocessing,
        "dermadapt_version": __version__,
        "notice": "Research software, not a medical device.",
    }
    return {name: json.dumps(value) for name, value in values.items()}
