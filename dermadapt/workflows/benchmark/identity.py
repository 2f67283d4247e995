"""Digests of all that decides a run's result, so that only an identical run is reused."""

import ast
import hashlib
import inspect
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, resolve_name
from pathlib import Path
from types import ModuleType

from dermadapt.data.pixels import file_digest
from dermadapt.files import StrPath
from dermadapt.model.adapter import DomainAdapter
from dermadapt.model.backbones import Backbone
from dermadapt.model.weights import weights_file
from dermadapt.reading.domain import Domain
from dermadapt.strategies import Strategy
from dermadapt.threads import in_threads
from dermadapt.workflows.benchmark.config import Variant

_PACKAGE = Path(__file__).parents[2]
# These only parse and show, so they cannot change a run's result.
_PRESENTATION = ("cli/", "reports/")


def digest(*parts: object) -> str:
    """A short digest of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def domain_digest(domain: Domain) -> str:
    """A digest of the images' content, file names, labels and ids, but not of their folder."""
    paths = list(domain.rows["path"])
    keys = list(in_threads(file_digest, paths, f"Checking {domain.name}"))
    facts = domain.rows.drop(columns=["image", "path"]).astype(str).to_dict("list")
    return digest(keys, list(map(os.path.basename, paths)), facts)


def path_and_digest(path: StrPath) -> tuple[str, str] | None:
    """A file's path with a digest of its bytes. A folder has none."""
    file = Path(path).expanduser()
    return (str(file), file_digest(str(file))) if file.is_file() else None


def source_files(variant: Variant, strategies: list[type]) -> dict[str, Path]:
    """The code that a run depends on: the package, the user's modules and their imports."""
    named = {_module_of(text) for text in _texts(variant.settings)}
    roots = {sys.modules[kind.__module__] for kind in strategies} | {m for m in named if m}
    files = [*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.toml")]
    own = {file.relative_to(_PACKAGE).as_posix(): file for file in files}
    return _reachable(roots) | {n: f for n, f in own.items() if not n.startswith(_PRESENTATION)}


def variant_digest(variant: Variant, model: DomainAdapter, code: dict[str, Path]) -> str:
    """A digest of the settings, any local weights, and the variant's `source_files`."""
    pretrained, weights = model.pretrained, []
    if not isinstance(pretrained, bool):
        names = [one.name for one in model.backbones if isinstance(one, Backbone)]
        weights = [file_digest(str(weights_file(name, pretrained))) for name in names]
    texts = {
        name: _text_digest(
            file.read_bytes(), file.suffix == ".py" and file.is_relative_to(_PACKAGE)
        )
        for name, file in code.items()
    }
    return digest(variant.settings, texts, weights)


def _module_of(import_path: str) -> ModuleType | None:
    """The module that text such as `my_file.MyClass` names, if it names one."""
    name = import_path.rpartition(".")[0]
    return _located(name) if all(map(str.isidentifier, import_path.split("."))) and name else None


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _reachable(roots: set[ModuleType]) -> dict[str, Path]:
    """The files of the user's own modules among `roots` and all that those import."""
    packages = {module.__name__.partition(".")[0] for module in roots if _defines_method(module)}
    found: dict[str, Path] = {}
    waiting = list(roots)
    while waiting:
        module = waiting.pop()
        if module.__name__ not in found and _is_editable(module, packages):
            found[module.__name__] = Path(module.__file__ or "")
            waiting += [m for name in _imports(module) if (m := _located(name))]
            waiting += [m for item in vars(module).values() if (m := _home(item))]
    return found


def _located(name: str) -> ModuleType | None:
    """A module by its name. One that only a function imports is found, but is not run."""
    if name in sys.modules:
        return sys.modules[name]
    parent = name.rpartition(".")[0]
    spec = PathFinder.find_spec(name, getattr(_located(parent), "__path__", []) if parent else None)
    is_python = spec is not None and (spec.origin is None or spec.origin.endswith(".py"))
    return module_from_spec(spec) if spec and is_python else None


def _home(item: object) -> ModuleType | None:
    is_code = inspect.isclass(item) or inspect.isfunction(item) or inspect.ismodule(item)
    return inspect.getmodule(item) if is_code else None


def _defines_method(module: ModuleType) -> bool:
    return any(isinstance(v, type) and issubclass(v, Strategy) for v in vars(module).values())


def _imports(module: ModuleType) -> Iterator[str]:
    """The names in a module's import statements, including those inside functions."""
    for node in ast.walk(ast.parse(Path(module.__file__ or "").read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            yield (base := resolve_name("." * node.level + (node.module or ""), module.__package__))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _is_editable(module: ModuleType, packages: set[str]) -> bool:
    file, package = getattr(module, "__file__", None) or "", module.__name__.partition(".")[0]
    if not file.endswith(".py") or package == "dermadapt":
        return False
    is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return package in packages or not is_installed


@cache
def _text_digest(text: bytes, is_own_code: bool) -> str:
    if is_own_code:
        # Without comments and docstrings, so that rewording a release does not repeat every run.
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        text = ast.unparse(tree).encode()
    return hashlib.sha256(text).hexdigest()
