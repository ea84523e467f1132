"""Keeps a command's --output off the files that it or the run reads, and off the run's own."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.base import wildcards
from trainer.base.errors import UsageError
from trainer.config import layers, values
from trainer.config.flag import Trait, having, parse_all
from trainer.config.schema import FLAGS
from trainer.run_folder import folder

_OF_A_RUN = (folder.DESCRIPTION, folder.FLAGS, folder.METRICS, folder.SUMMARY, folder.WEIGHTS)
_PATHS = having(FLAGS, Trait.PATH)
_KEYWORDS = [name for name, flag in FLAGS.items() if flag.parse is values.keywords]
_HEAD = 1 << 16  # bytes, which say whether a file is ours


def head_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_HEAD)
    except OSError as error:
        raise UsageError(
            f"--output: {path} cannot be replaced: {error.strerror}. Give another name."
        ) from None


def refuse_other_files(path: Path, command: str, is_own: Callable[[bytes], Any]) -> None:
    """For a command with no --overwrite. `is_own` judges the first bytes of a file."""
    if not path.exists():
        return
    if not path.is_file() or ((head := head_of(path)) and not is_own(head)):
        raise UsageError(
            f"--output: {path} exists, and `{command}` did not write it. Give another name, or "
            "delete it first."
        )


def refuse_inputs(path: Path, run: Path, given: Mapping[str, Any], is_earlier: bool) -> None:
    """`given` has the command's flags. An earlier output may be replaced in a folder of data."""
    if path.name in _OF_A_RUN and (path.parent / folder.DESCRIPTION).exists():
        raise UsageError(f"--output: {path} belongs to a run. Give another name.")
    if not path.exists():
        return
    held = layers.read_flagfile(run / folder.FLAGS)
    of_run = parse_all(FLAGS, {name: held.get(name) for name in (*_PATHS, *_KEYWORDS)})
    for flags in (given, of_run):
        for name, source in _inputs(flags):
            is_part = source.is_dir() and path.is_relative_to(source.resolve())
            if path.samefile(source) or (is_part and (name == "embeddings" or not is_earlier)):
                raise UsageError(
                    f"--output: {path} is {'part of ' * (not path.samefile(source))}the file to be "
                    f"read as --{name}{' by the run' * (flags is not given)}. Give another name."
                )


def _inputs(flags: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    named = [(name, flags.get(name)) for name in _PATHS if name != "data_dir"]
    named += [(name, value) for name in _KEYWORDS for value in flags.get(name, {}).values()]
    root = Path(os.path.expanduser(flags.get("data_dir") or ""))
    for name, value in named:
        if value and isinstance(value, str):
            own = Path(os.path.expanduser(value))
            for path in {own, root / own}:
                found = [path] if os.path.exists(path) else wildcards.matching(path)
                yield from ((name, each) for each in found if each.exists())
