"""What it takes to repeat a run: versions, the commit, and hashes of the user's code."""

import hashlib
import importlib
import inspect
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.base import imports, user_code
from trainer.base.errors import UsageError
from trainer.config import layers, rules
from trainer.config.schema import Config

_LIBRARIES = ("trainer", "tensorflow", "keras", "numpy")
_OWNERS = {
    "model": "the model",
    "optimizer": "the optimizer",
    "lr_schedule": "the schedule",
    "dataset": "the generator",
}
_ITSELF = ""  # in place of a module's name, for the function's own file or text


def versions() -> dict[str, str]:
    found = {name: importlib.import_module(name).__version__ for name in _LIBRARIES}
    return found | {"python": platform.python_version()}


def of_code(config: Config, is_generated: bool = False) -> dict[str, Any]:
    """`git` is that of the model's file, or else of the working folder, or None.

    The data's code counts only if it `is_generated`, as other data has a fingerprint.
    """
    flags = [flag for flag in _OWNERS if flag != "dataset" or is_generated]
    try:
        source = user_code.source_file(layers.model_reference(config.model), "model")
    except UsageError:  # a function from a notebook has no file
        source = None
    is_own = source is not None and not layers.is_ours(config.model)
    code = source.read_bytes() if source else _code_in_cell(config)
    return {
        "model_sha256": None if code is None else hashlib.sha256(code).hexdigest(),
        "code": {flag: hashes for flag in flags if (hashes := _hashes(config, flag))},
        "git": (_git(source.parent) if source and is_own else None) or _git(Path.cwd()),
    }


def edits(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """What has changed since a run began, such as "The model's file". `now` is from `of_code`."""
    hashes = before.get("model_sha256"), now["model_sha256"]  # None where no source was found
    found = ["The model's file"] if all(hashes) and hashes[0] != hashes[1] else []
    known: dict[str, Any] = next((s["code"] for s in before["starts"] if s["code"]), {})
    for flag, modules in now["code"].items():
        for name, digest in modules.items():
            if known.get(flag, {}).get(name, digest) != digest:
                owner = _OWNERS[flag]
                itself = f"{owner.capitalize()}'s code"
                found.append(f"The module {name}, which {owner} imports," if name else itself)
    return found


def _hashes(config: Config, flag: str) -> dict[str, str]:
    """Of a flag's function, and of the user's modules that it imports."""
    reference = getattr(config, flag)
    place, found = reference.rpartition(":")[0], dict[str, bytes]()
    try:
        source = user_code.source_file(reference, flag) if place else None
    except UsageError:
        source = None
    if source:
        package = place if source.stem == "__init__" else place.rpartition(".")[0]
        modules = imports.own_modules(source.resolve(), "" if place.endswith(".py") else package)
        found = {name: path.read_bytes() for name, path in ({_ITSELF: source} | modules).items()}
    passed = rules.passed_object(config, flag)
    if flag == "model":  # it is `model_sha256`
        found.pop(_ITSELF, None)
    elif text := _text_of(getattr(getattr(passed, "train", passed), "batches", passed)):
        found[_ITSELF] = text  # the rest of a script, such as its flags, may well change
    return {name: hashlib.sha256(code).hexdigest()[:16] for name, code in found.items()}


def _text_of(function: Callable[..., Any] | None) -> bytes | None:
    try:
        return inspect.getsource(getattr(function, "func", function)).encode()  # type: ignore[arg-type]
    except (OSError, TypeError):
        return None


def _code_in_cell(config: Config) -> bytes | None:
    """The text of a function from a notebook, whose kernel keeps its cells."""
    try:
        passed = rules.passed_object(config, "model")
        return _text_of(passed or user_code.load(config.model, "model"))
    except UsageError:
        return None


def _git(folder: Path) -> dict[str, Any] | None:
    command = [
        "git",
        "--no-optional-locks",
        "status",
        "--porcelain=v2",
        "--branch",
        "--untracked-files=no",
    ]
    try:
        lines = subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=10,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return {
        "commit": lines[0].split()[-1],
        "dirty": any(not line.startswith("#") for line in lines),
    }
