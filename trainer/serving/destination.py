"""Checks --output before any work is done, and puts an export in its place whole."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainer.base import files
from trainer.base.errors import UsageError
from trainer.input import vocabulary
from trainer.serving import vocabulary_files

_OF_A_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "debug"}
_FOR_TRANSFORMERS = re.compile(
    r"(adapter_)?model[-\w]*\.safetensors(\.index\.json)?|chat_template\.jinja"
    r"|((adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map)\.json"
)


def checked(output: str, overwrite: bool, saved_model: bool = False) -> Path:
    path = Path(output).expanduser().resolve()
    if not path.parent.is_dir():
        raise UsageError(f"--output={output}: there is no folder {path.parent}. Make it first.")
    if not path.exists():
        return path
    if path.is_dir() != saved_model:
        kind = "a folder" if path.is_dir() else "a file, and the export is a folder"
        raise UsageError(f"--output={output} is {kind}. Give another name.")
    if saved_model:
        inside = set(os.listdir(path))
        if not inside:
            return path
        extra = path / vocabulary_files.FOLDER
        if extra.is_dir() and set(os.listdir(extra)) <= set(vocabulary.FILES):
            inside.remove(extra.name)
        if "saved_model.pb" not in inside or inside - _OF_A_SAVED_MODEL:
            raise UsageError(
                f"--output={output} holds files that are no part of a SavedModel, and an export "
                "would replace the whole folder. Name a new one."
            )
    if not overwrite:
        raise UsageError(f"--output={output} exists. Give another name, or add --overwrite.")
    return path


def for_transformers(output: str, overwrite: bool) -> Path:
    path = Path(output).expanduser().resolve()
    if not path.is_dir() or not (inside := os.listdir(path)):
        return checked(output, overwrite, saved_model=True)
    if not all(map(_FOR_TRANSFORMERS.fullmatch, inside)):
        raise UsageError(
            f"--output={output} holds files that are no part of a model, and an export would "
            "replace the whole folder. Name a new one."
        )
    if not overwrite:
        raise UsageError(f"--output={output} exists. Give another name, or add --overwrite.")
    return path


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write a file or a folder that takes the place of `path` if all goes well."""
    with (
        files.write_errors(path),
        tempfile.TemporaryDirectory(files.PARTIAL, f".{path.name}.", path.parent) as folder,
    ):
        new, old = Path(folder) / f"new{path.suffix.lower()}", Path(folder) / "old"
        yield new
        if path.is_dir():
            path.rename(old)
        try:
            new.replace(path)
        except BaseException:
            if old.exists():
                old.rename(path)
            raise
