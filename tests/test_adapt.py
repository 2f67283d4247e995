"""`adapt`, and the use of its model by `classify` and `export`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TINY_ADAPT,
    differing,
    fitted,
    table_of,
    tiny_data,
    tiny_model,
    write_images,
    write_odd_pictures,
)
from PIL import Image

from dermadapt import InputError, adapt, classify, export
from dermadapt.workflows.adapt import FILES


def weights(result):
    return torch.load(result.folder / "model.ckpt", weights_only=True)["state_dict"]


def test_writes_its_files_and_learns(adapted, clinics):
    assert sorted(path.name for path in adapted.folder.iterdir()) == sorted(FILES)
    table = pd.read_csv(adapted.folder / "predictions.csv")
    metrics = json.loads((adapted.folder / "metrics.json").read_text())
    assert list(table) == ["image", "p_melanoma", "p_nevus", "prediction", "flagged", "warning"]
    assert list(table.image) == list(pd.read_csv(clinics[1]).image)
    assert list(table.prediction == "melanoma") == list(table.p_melanoma >= metrics["threshold"])
    assert metrics["source"]["auroc"] > 0.9 and metrics["source"]["sensitivity"] >= 0.95
    low, high = metrics["target"]["intervals"]["auroc"]
    assert low < metrics["target"]["auroc"] <= high
    page = (adapted.folder / "report.html").read_text()
    assert "carcinomas among them" in page and "http" not in page.split("base64")[0]


def test_the_model_is_the_same_without_target_labels(adapted, clinics):
    blind = adapt(clinics[0], clinics[1].parent / "target", "blind", **TINY_ADAPT)
    assert not differing(weights(adapted), weights(blind))
    assert blind.metrics["target"] is None
    assert blind.metrics["threshold"] == adapted.metrics["threshold"]
    assert "accuracy at this clinic is unknown" in Path("blind/report.html").read_text()


def test_runs_as_one_process_inside_a_cluster_job(adapted, clinics, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert not differing(weights(adapted), weights(adapt(*clinics, "out", **TINY_ADAPT)))


def test_its_config_repeats_it_and_nothing_is_overwritten_unasked(adapted, command):
    again = ["adapt", "--config", adapted.folder / "config.yaml", "--out", "again"]
    assert command(*again)[0] == 0
    expected = (adapted.folder / "predictions.csv").read_text()
    assert Path("again/predictions.csv").read_text() == expected
    status, printed = command(*again, "--prevalence", "0.02")
    assert status == 1 and "--overwrite" in printed
    assert Path("again/predictions.csv").read_text() == expected

    assert command(*again, "--prevalence", "0.02", "--overwrite")[0] == 0
    rare = pd.read_csv("again/predictions.csv")
    assert rare.p_melanoma.mean() < adapted.predictions.p_melanoma.mean()
    assert list(rare.prediction) == list(adapted.predictions.prediction)


def test_a_lower_sensitivity_flags_fewer(adapted, clinics):
    metrics = adapt(*clinics, "out", sensitivity=0.5, **TINY_ADAPT).metrics
    assert metrics["source"]["sensitivity"] >= 0.5 and metrics["sensitivity_asked"] == 0.5
    assert metrics["flagged_share"] < adapted.metrics["flagged_share"]
    assert metrics["threshold"] > adapted.metrics["threshold"]


def test_the_prevalence_is_estimated_only_where_the_clinics_look_alike(adapted):
    from dermadapt.data.synthetic import write_clinics

    table = table_of(write_clinics(Path("more"), count=400, side=40, seed=1)[0])
    rest = table[200:]
    target = rest.drop(rest.index[rest.label == "melanoma"][40:])
    prevalence = adapt(table[:200], target, "out", **TINY_ADAPT).metrics["prevalence"]
    assert prevalence["basis"] == "estimated" and abs(prevalence["error"]) < 0.08
    assert adapted.metrics["prevalence"]["basis"] != "estimated"
    assert adapted.metrics["prevalence"]["used"] >= 0.5


def test_several_sources_many_classes_and_a_tiny_one_class_target(clinics, command):
    names = ["=1+1.jpg", "<b>.jpg", "[red]$x^$.jpg"]
    write_images("<i>[bold]/mel", names[1:])
    write_images("<i>[bold]", names[:1], seed=1)
    write_images("more", [f"{label}/{n}.png" for label in ("bcc", "<u>") for n in range(3)], seed=2)
    tiny = ["--backbone=test_resnet", "--pretrained=false", "--image_size=32"]
    status, printed = command("adapt", clinics[0], "more", "<i>[bold]", "--out=out", *tiny)
    assert status == 0 and "<i>[bold]" in printed and "undefined" in printed
    table = pd.read_csv("out/predictions.csv")
    assert table.shape == (3, 8) and table.image[0] == "'=1+1.jpg"
    assert json.loads(Path("out/metrics.json").read_text())["target"]["auroc"] is None
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;.jpg" in page and not any(tag in page for tag in ("<b>.jpg", "<i>", "<u>"))


def test_classes_without_a_positive_one_and_a_single_target_image(clinics):
    source = table_of(clinics[0]).assign(label=list("abc" * 21)[:61])
    result = adapt(source, clinics[1].parent / "target/00000.png", "out", **TINY_ADAPT)
    assert result.metrics["threshold"] is None and result.predictions.prediction[0] in "abc"
    with pytest.raises(InputError, match="--positive"):
        adapt(source, clinics[1], "other", sensitivity=0.9, **TINY_ADAPT)


def test_without_network_or_weights_the_error_says_how_to_pass_a_file(
    clinics, command, monkeypatch
):
    import huggingface_hub.constants
    import timm
    from safetensors.torch import save_file

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "no-models")
    arguments = ["adapt", *clinics, "--out=out", "--backbone=test_resnet", "--image_size=32"]
    status, printed = command(*arguments)
    assert status == 1 and "--pretrained FOLDER" in printed
    save_file(stored := timm.create_model("test_resnet").state_dict(), "test_resnet.safetensors")
    assert command(*arguments, "--pretrained", ".")[0] == 0
    found = torch.load("out/model.ckpt")["state_dict"]
    assert torch.equal(
        found["predictor.network.encoder.backbone.conv1.0.weight"], stored["conv1.0.weight"]
    )


@pytest.mark.parametrize("seed", range(3))
def test_classify_repeats_adapt_in_any_order_and_company(
    seed, adapted, clinics, empty_cache, offline
):
    rows = np.random.default_rng(seed).permutation(61)[: [1, 9, 61][seed]]
    table = table_of(clinics[1]).iloc[rows]
    found = classify(adapted.folder / "model.ckpt", table)
    assert list(found.predictions.image) == list(table.image)
    np.testing.assert_allclose(
        found.predictions.p_melanoma, adapted.predictions.p_melanoma[rows], atol=1e-5
    )
    if len(rows) == 61:
        for name in ("auroc", "sensitivity", "specificity"):
            assert found.scores[name] == pytest.approx(adapted.metrics["target"][name])


def test_classify_never_scores_the_images_that_trained_the_model(adapted, clinics, command):
    shutil.copytree(clinics[0].parent, "copy")
    status, printed = command(
        "classify", adapted.folder / "model.ckpt", "copy/source.csv", "--out=p.csv"
    )
    assert status == 0 and "61 images also in the source" in printed and "AUROC" not in printed
    with pytest.raises(InputError, match="--overwrite"):
        classify(adapted.folder / "model.ckpt", clinics[1], "p.csv")


@pytest.mark.parametrize("made_by", ["adapt", "fit"])
def test_onnx_gives_the_same_from_its_metadata_alone(made_by, adapted, clinics):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    model = adapted.folder / "model.ckpt"
    if made_by == "fit":
        fitted(tiny_model(), tiny_data(clinics[0])).trainer.save_checkpoint(model := "fit.ckpt")
    session = onnxruntime.InferenceSession(export(model, "model.onnx"))
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    size, expected = facts["preprocessing"]["size"], classify(model, clinics[1]).predictions
    images = [Image.open(path).resize(size, Image.BILINEAR) for path in table_of(clinics[1]).image]
    for count in (1, 61):
        probabilities, called = session.run(
            None, {"pixels": np.stack(images[:count]).transpose(0, 3, 1, 2)}
        )
        np.testing.assert_allclose(probabilities[:, 0], expected.p_melanoma[:count], atol=1e-4)
        assert [facts["classes"][number] for number in called] == list(expected.prediction[:count])
    write_odd_pictures("odd")
    odd = classify(model, "odd").predictions
    pictures = images[:9] + [Image.open(f"odd/{n}").resize(size, Image.BILINEAR) for n in odd.image]
    expected = pd.concat([expected[:9], odd])
    asked = np.array([facts["columns"].index(name) for name in ("flagged", "warning")])
    inputs = {"pixels": np.stack(pictures).transpose(0, 3, 1, 2), "columns": asked}
    flagged, warning = session.run(None, inputs)[0].astype(int).T
    assert list(flagged) == list(expected.flagged) and warning.any()
    assert [facts["warnings"][number] for number in warning] == list(expected.warning)
    assert facts["threshold"] == (adapted.metrics["threshold"] if made_by == "adapt" else None)
    assert b"site-packages" not in Path("model.onnx").read_bytes()
