"""What it takes to repeat a run: versions, the commit, and a hash of the model's file."""

import hashlib
import importlib
import inspect
import platform
import subprocess
from pathlib import Path
from typing import Any

from trainer.base import user_code
from trainer.base.errors import UsageError
from trainer.config import layers, rules
from trainer.config.schema import Config

_LIBRARIES = ("trainer", "tensorflow", "keras", "numpy")


def versions() -> dict[str, str]:
    found = {name: importlib.import_module(name).__version__ for name in _LIBRARIES}
    return found | {"python": platform.python_version()}


def of_code(config: Config) -> dict[str, Any]:
    """`git` is that of the model's file, or else of the working folder, or None."""
    try:
        source = user_code.source_file(layers.model_reference(config.model), "model")
    except UsageError:  # a function from a notebook has no file
        source = None
    is_own = source is not None and config.model not in layers.BUILT_IN_MODELS
    code = source.read_bytes() if source else _code_in_cell(config)
    return {
        "model_sha256": None if code is None else hashlib.sha256(code).hexdigest(),
        "git": (_git(source.parent) if source and is_own else None) or _git(Path.cwd()),
    }


def _code_in_cell(config: Config) -> bytes | None:
    """The text of a function from a notebook, whose kernel keeps its cells."""
    try:
        function = rules.passed_object(config, "model") or user_code.load(config.model, "model")
        return inspect.getsource(getattr(function, "func", function)).encode()
    except (UsageError, OSError, TypeError):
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
