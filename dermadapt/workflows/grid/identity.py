"""Digests of all that decides a run's result, so that only an identical run is reused."""

import ast
import hashlib
import inspect
import json
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from dermadapt.data.domain import Domain
from dermadapt.data.pixels import file_key, in_threads
from dermadapt.strategies import Strategy
from dermadapt.workflows.grid.config import Variant

# Raise this when a change to the package, outside strategies and losses, changes results.
_REVISION = 1
_OWN_MATHEMATICS = ("dermadapt.strategies.", "dermadapt.losses.")


def digest(*parts: Any) -> str:
    """A short digest of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def domain_digest(domain: Domain) -> str:
    """Follows the images' content, labels and lesions, and not where the files are."""
    keys = list(in_threads(file_key, list(domain.rows["path"]), f"Checking {domain.name}"))
    return digest(keys, list(domain.rows["label"]), list(domain.rows["lesion"]))


def variant_digest(variant: Variant, strategies: list[type]) -> str:
    """Follows the settings, any local weights, and the code of whatever the settings name."""
    settings = variant.changed_settings()
    named = {sys.modules.get(text.rpartition(".")[0]) for text in _texts(settings)}
    roots = {sys.modules[kind.__module__] for kind in strategies} | {m for m in named if m}
    code = {module.__name__: _code(module) for module in _reachable(roots)}
    weights = settings["model"].get("pretrained")
    files = []
    if isinstance(weights, str) and (path := Path(weights).expanduser()).exists():
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return digest(_REVISION, settings, code, [file_key(str(file)) for file in files])


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _reachable(roots: set[ModuleType]) -> set[ModuleType]:
    """The modules that a researcher may edit, among these and all that they import."""
    packages = {module.__name__.partition(".")[0] for module in roots if _defines_method(module)}
    found: set[ModuleType] = set()
    waiting = list(roots)
    while waiting:
        module = waiting.pop()
        if module not in found and _is_editable(module, packages):
            found.add(module)
            waiting += [m for name in _imports(module) if (m := sys.modules.get(name))]
            waiting += [m for item in vars(module).values() if (m := _home(item))]
    return found


def _home(item: Any) -> ModuleType | None:
    is_code = inspect.isclass(item) or inspect.isfunction(item) or inspect.ismodule(item)
    return inspect.getmodule(item) if is_code else None


def _defines_method(module: ModuleType) -> bool:
    return any(isinstance(v, type) and issubclass(v, Strategy) for v in vars(module).values())


def _imports(module: ModuleType) -> list[str]:
    """Modules named by `from x import y`, since a constant does not know where it came from."""
    nodes = ast.walk(ast.parse(Path(module.__file__ or "").read_bytes()))
    return [
        resolve_name("." * node.level + (node.module or ""), module.__package__)
        for node in nodes
        if isinstance(node, ast.ImportFrom)
    ]


def _is_editable(module: ModuleType, packages: set[str]) -> bool:
    file, package = getattr(module, "__file__", None) or "", module.__name__.partition(".")[0]
    if not file.endswith(".py"):
        return False
    if package == "dermadapt":
        return module.__name__.startswith(_OWN_MATHEMATICS)
    is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return package in packages or not is_installed


def _code(module: ModuleType) -> str:
    text = Path(module.__file__ or "").read_bytes()
    if module.__name__.startswith(_OWN_MATHEMATICS):
        # Without comments and docstrings, so that rewording a release does not repeat every run.
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        text = ast.unparse(tree).encode()
    return hashlib.sha256(text).hexdigest()
