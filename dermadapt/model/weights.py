"""Creates a timm model, and loads its pretrained weights whole or refuses them."""

import difflib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import try_to_load_from_cache
from timm.models import PretrainedCfg
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from dermadapt.errors import InputError, short_list
from dermadapt.files import StrPath


def create_timm(name: str, pretrained: bool | StrPath, image_size: int) -> nn.Module:
    """A timm model without its classifier. `pretrained` may name a file, or a folder of them."""
    options: dict[str, Any] = {"num_classes": 0}
    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        close = difflib.get_close_matches(name, timm.list_pretrained(), 3)
        hint = f"Did you mean {short_list(close)}?" if close else "See timm.list_pretrained()."
        raise InputError(f"timm has no backbone {name!r}. {hint}") from error
    if config is not None and config.fixed_input_size:
        options["img_size"] = image_size
    if not isinstance(pretrained, bool):
        return _create_from_file(name, weights_file(name, pretrained), **options)
    if pretrained:
        return _create_from_hub(name, config, **options)
    model: nn.Module = timm.create_model(name, **options)
    return model


def weights_file(name: str, given: StrPath) -> Path:
    """The file that the user named, or this model's file in the folder that they named."""
    file = Path(given).expanduser()
    file = file / f"{name}.safetensors" if file.is_dir() else file
    if not file.is_file():
        raise InputError(f"The weights file {file} does not exist. Check the path.")
    return file


def _create_from_file(name: str, file: Path, **options: Any) -> nn.Module:
    """A timm model with every weight from this file. The file's classifier is left out."""
    overlay = {"file": str(file), "custom_load": False}
    try:
        with _unmatched_keys() as (missing, unexpected):
            model: nn.Module = timm.create_model(
                name, pretrained=True, pretrained_cfg_overlay=overlay, **options
            )
    except Exception as error:  # safetensors, torch and timm each raise their own kinds.
        raise InputError(f"{file} does not hold weights for {name}: {str(error)[:200]}") from error
    # Blocks beyond the model's last are those of a deeper model. Other heads do no harm.
    stacks = tuple(
        f"{path}."
        for path, m in model.named_modules()
        if isinstance(m, nn.Sequential | nn.ModuleList)
    )
    heads = tuple(f"{path}." for path, m in model.named_children() if not list(m.parameters()))
    surplus = [
        k for k in unexpected if k.startswith(stacks) and not k.startswith(("head.", *heads))
    ]
    if missing or surplus:
        found = [f"lacks {short_list(missing, 2)}"] if missing else []
        found += [f"has {short_list(unexpected, 2)}"] if unexpected else []
        raise InputError(
            f"{file} does not hold weights for {name}: it {', and '.join(found)}. "
            "Name the backbone that they belong to, or save them under timm's keys."
        )
    return model


def _create_from_hub(name: str, config: PretrainedCfg | None, **options: Any) -> nn.Module:
    """A timm model with its published weights. Once they are cached, no network is used."""
    if config is not None and (cached := _cached(config)):
        overlay = {"file": cached, "custom_load": cached.endswith(".npz")}
        options["pretrained_cfg_overlay"] = overlay
    try:
        model: nn.Module = timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # The hub's client has its own kinds too.
        raise InputError(
            f"The weights of {name} are not cached and could not be downloaded "
            f"({type(error).__name__}): is there a network? On a machine that has one, save "
            f"https://huggingface.co/timm/{name}/resolve/main/model.safetensors as "
            f"FOLDER/{name}.safetensors, and pass --pretrained FOLDER (--model.pretrained for fit)."
        ) from error
    return model


def _cached(config: PretrainedCfg) -> str | None:
    """The file that timm would use, if the hub's cache has it. timm itself asks the hub first."""
    if not config.hf_hub_id:
        return None
    repository, _, revision = config.hf_hub_id.partition("@")
    named = config.hf_hub_filename or "pytorch_model.bin"
    safe = named.replace("pytorch_", "").replace(".bin", ".safetensors")
    names = safe, named.replace(".bin", ".safetensors"), named
    found = (try_to_load_from_cache(repository, n, revision=revision or None) for n in names)
    return next((file for file in found if isinstance(file, str)), None)


@contextmanager
def _unmatched_keys() -> Iterator[tuple[list[str], list[str]]]:
    """Collect the missing and unexpected keys of models that are built and loaded in the block.

    timm loads leniently when it drops a classifier, and does not return what it skipped.
    """
    missing: list[str] = []
    unexpected: list[str] = []
    watched: set[nn.Module] = set()

    def note(_module: nn.Module, keys: tuple[list[str], list[str]]) -> None:
        missing[:], unexpected[:] = keys

    def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
        if parent not in watched:
            watched.add(parent)
            hooks.enter_context(parent.register_load_state_dict_post_hook(note))

    with ExitStack() as hooks, register_module_module_registration_hook(watch):
        yield missing, unexpected
