"""Finds the user's own modules that a file imports, directly or not, without running any."""

import ast
import functools
import importlib.machinery
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

_LIBRARIES = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
]


def own_modules(source: Path, package: str) -> dict[str, Path]:
    """By name. `package` is the one that `source` is in, or empty. Libraries are left out."""
    found: dict[str, Path] = {}
    folders, waiting = [str(source.parent), str(Path.cwd())], [(source, package)]
    while waiting:
        for imported in _imported_by(*waiting.pop()):
            for name, path in _files_of(imported, folders):
                if name not in found and path != source:
                    found[name] = path
                    is_package = path.stem == "__init__"
                    waiting.append((path, name if is_package else name.rpartition(".")[0]))
    return dict(sorted(found.items()))


def _imported_by(path: Path, package: str) -> set[str]:
    """With each name after `from X import`, which may be a module too."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # which its import tells, if it ever comes to that
        return set()
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".") if package and node.level else []
            if node.level <= len(parents):
                base = [*parents[: len(parents) - node.level + 1], *filter(None, [node.module])]
                names |= {".".join([*base, alias.name]) for alias in node.names}
    return names


def is_library(path: Path) -> bool:
    """Whether it was installed, if only into a folder on PYTHONPATH or behind a .pth file."""
    path = path.resolve()
    if any(map(path.is_relative_to, _LIBRARIES)):
        return True
    roots = (Path(each).resolve() for each in sys.path if each)
    inside = (root for root in roots if path.is_relative_to(root) and path != root)
    return any(path.relative_to(root).parts[0] in _installed_in(root) for root in inside)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders that the records of pip's packages there begin with."""
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


def specs_of(name: str, folders: list[str]) -> Iterator[tuple[str, ModuleSpec]]:
    """Those of `a`, `a.b` and `a.b.c`, as far as they are modules. `folders` come last."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    spec, name = spec or importlib.machinery.PathFinder.find_spec(top, folders), top
    while spec:
        yield name, spec
        if not rest or not spec.submodule_search_locations:
            return
        inner, inside = rest.pop(0), list(spec.submodule_search_locations)
        spec, name = importlib.machinery.PathFinder.find_spec(inner, inside), f"{name}.{inner}"


def _files_of(name: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    if name.partition(".")[0] in ("trainer", "__main__"):
        return
    for module, spec in specs_of(name, folders):
        if spec.has_location and spec.origin:
            if is_library(path := Path(spec.origin).resolve()):
                return
            if path.suffix == ".py":
                yield module, path
