"""Unsupervised domain adaptation for dermoscopy, on PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dermadapt.data.datamodule import DomainDataModule
    from dermadapt.data.spec import InputSpec
    from dermadapt.errors import InputError
    from dermadapt.model.adapter import DomainAdapter
    from dermadapt.model.backbones import Backbone
    from dermadapt.model.encoder import Encoder
    from dermadapt.model.predictor import Predictor
    from dermadapt.strategies.base import Context, Neck, Outputs, Phase, Strategy, Survey
    from dermadapt.workflows.adapt import adapt
    from dermadapt.workflows.benchmark import benchmark
    from dermadapt.workflows.classify import classify
    from dermadapt.workflows.demo import demo
    from dermadapt.workflows.domains import domains
    from dermadapt.workflows.export import export
    from dermadapt.workflows.shift import shift

__version__ = "0.1.0"

__all__ = [
    "Backbone",
    "Context",
    "DomainAdapter",
    "DomainDataModule",
    "Encoder",
    "InputError",
    "InputSpec",
    "Neck",
    "Outputs",
    "Phase",
    "Predictor",
    "Strategy",
    "Survey",
    "adapt",
    "benchmark",
    "classify",
    "demo",
    "domains",
    "export",
    "shift",
]

# Names load on first use, because importing torch takes seconds and `--help` must not.
_MODULES = {
    "Backbone": "model.backbones",
    "Encoder": "model.encoder",
    "InputSpec": "data.spec",
    "Predictor": "model.predictor",
    "DomainAdapter": "model.adapter",
    "DomainDataModule": "data.datamodule",
    "InputError": "errors",
    **dict.fromkeys(["Context", "Neck", "Outputs", "Phase", "Strategy", "Survey"], "strategies"),
    **{name: f"workflows.{name}" for name in __all__ if name.islower()},
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'dermadapt' has no attribute {name!r}")
    return getattr(import_module(f"dermadapt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
