"""What the flags in a run folder may name, as the folder may have come from anyone.

They may name what is built in, Keras's optimizers and data sets, and the user's own functions and
files outside the folder. Anything else must be typed. Finding out runs no code.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer.base import credentials, imports, wildcards
from trainer.base.errors import UsageError
from trainer.config import values

_FUNCTIONS = ("model", "dataset", "test_dataset", "optimizer", "lr_schedule")
_FILES = ("dataset", "test_dataset", "data_dir", "embeddings", "tokenizer", "init_from")
_ARGUMENTS = {"model": "model_args", "dataset": "dataset_args", "test_dataset": "dataset_args"}
_KERAS = r"(tensorflow\.)?keras"
_KNOWN = {
    "model": r"trainer\.models\.\w+:build|hf:.+",
    "dataset": rf"{_KERAS}\.datasets\.\w+:load_data|trainer\.experiments\.\w+:data",
    "optimizer": rf"{_KERAS}\.optimizers:[A-Z]\w*",
}
_KNOWN["test_dataset"] = _KNOWN["dataset"]
# The system's code, and that of every other Python on the machine.
_INSTALLED = re.compile(
    r"^/usr/(local/)?(s?bin|lib\w*|share)/|/(site|dist)-packages/|/lib\w*/py\w+\d"
)


def checked(run: Path, flags: Mapping[str, Any], names: Iterable[str]) -> list[Path]:
    """The user's own files that the stored flags of these names would run."""
    run, found = run.resolve(), []
    names = list(names)
    named = [(name, name, flags[name]) for name in names if isinstance(flags.get(name), str)]
    if "eval_sets" in names:
        named += [("eval_sets", "test_dataset", each) for each in flags["eval_sets"].values()]
    for flag, name, value in named:
        try:
            if name in _FILES:
                _check_files(run, value, flags.get("data_dir") if "dataset" in name else None)
            if name in _FUNCTIONS and not re.fullmatch(_KNOWN.get(name, ""), value):
                found += _own_source(run, value)
        except _Untrusted as reason:
            given = flags.get(of := _ARGUMENTS.get(name, ""))
            told = f", with --{of}={values.spell(credentials.withheld(given))}" if given else ""
            raise UsageError(
                f"{run} has --{flag}={value}{told}. That {reason}, and a run folder may come from "
                f"anyone. If you trust it, give --{flag} yourself."
            ) from None
    return found


class _Untrusted(Exception):
    """It completes the sentence "That ..."."""


def _check_files(run: Path, value: str, data_dir: str | None) -> None:
    """Some files are programs, as a SavedModel is, and a run folder holds none of its inputs."""
    own = Path(os.path.expanduser(value))
    for path in {own, Path(os.path.expanduser(data_dir or "")) / own}:
        for each in [path] if os.path.exists(path) else wildcards.matching(path):
            _check_outside(run, each)


def _check_outside(run: Path, path: Path) -> None:
    if path.resolve().is_relative_to(run):
        raise _Untrusted("is inside the folder")


def _own_source(run: Path, reference: str) -> list[Path]:
    """Empty if it is no reference, or if there is no such code, which its loader will tell."""
    place, _, name = reference.rpartition(":")
    if not name.isidentifier() or not (place.endswith(".py") or re.fullmatch(r"[\w.]+", place)):
        return []
    if place == "__main__":  # a notebook's cells
        held = getattr(sys.modules[place], name, None)
        if held is not None and getattr(held, "__module__", None) != place:
            raise _Untrusted("is a library's function")
        return []
    if place.endswith(".py"):
        source, package = Path(place).expanduser().resolve(), ""
    elif in_module := _source_of_module(run, place):
        source, package = in_module, place if in_module.stem == "__init__" else _parent(place)
    else:
        return []
    if not source.is_file():
        return []
    _check_outside(run, source)
    if _is_ours(source) and source.parent.name == "models" and name == "build":
        return []
    if _is_library(source):
        raise _Untrusted("is a library's function")
    imported = imports.own_modules(source, package).values()
    if not any(_defines(path, name) for path in (source, *imported)) and _imports(source, name):
        raise _Untrusted(f"is a library's function, which {source.name} imports")
    return [source]


def _source_of_module(run: Path, module: str) -> Path | None:
    for name, spec in imports.specs_of(module, [str(Path.cwd())]):
        places = [
            *(spec.submodule_search_locations or ()),
            *[spec.origin or ""] * spec.has_location,
        ]
        for path in map(Path, places):
            _check_outside(run, path)
        if not places or any(_is_library(Path(each)) for each in places):
            raise _Untrusted("is a library's function")
        if name == module and spec.has_location and spec.origin:
            return Path(spec.origin).resolve()
    return None


def _is_library(path: Path) -> bool:
    return imports.is_library(path) or _is_ours(path) or bool(_INSTALLED.search(str(path)))


def _is_ours(path: Path) -> bool:
    """A checkout has three of this package's folders beside it."""
    package = Path(__file__).resolve().parent.parent
    is_checkout = not (package / "models").is_dir()
    beside = [package.parent / name for name in ("models", "input", "configs")] * is_checkout
    return any(map(path.resolve().is_relative_to, [package, *beside]))


def _parent(module: str) -> str:
    return module.rpartition(".")[0]


def _statements(path: Path) -> list[ast.AST]:
    """All that runs as a module is imported, so without the insides of functions and classes."""
    try:
        waiting: list[ast.AST] = [ast.parse(path.read_bytes())]
    except (OSError, SyntaxError, ValueError):
        return []
    for node in waiting:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            waiting.extend(ast.iter_child_nodes(node))
    return waiting


def _defines(path: Path, name: str) -> bool:
    return any(
        (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
        for node in _statements(path)
    )


def _imports(path: Path, name: str) -> bool:
    aliases = (node for node in _statements(path) if isinstance(node, ast.alias))
    return any((alias.asname or alias.name) in (name, "*") for alias in aliases)
