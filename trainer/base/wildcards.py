"""Keeps characters such as [ and * in a real file's name from being read as a pattern."""

import functools
import glob
import os
import re
import tempfile
from pathlib import Path

_SPECIAL = re.compile(r"[*?\[\\]")


def fixed_folder(pattern: Path) -> Path:
    """The deepest folder of a pattern that exists as it is spelled."""
    return next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())


def matching(pattern: Path) -> list[Path]:
    """The paths that match. Only what follows `fixed_folder` is a pattern."""
    folder = fixed_folder(pattern)
    found = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)
    return [folder / name for name in found]


def are_in(path: Path) -> bool:
    return bool(_SPECIAL.search(str(path.absolute())))


def for_tensorflow(folder: Path) -> Path:
    """A path by which TensorFlow finds the checkpoint or the SavedModel in this folder.

    It first takes the path as a pattern and then as a name, so no escaping suits it. A link does.
    """
    if not are_in(folder):
        return folder
    link = Path(tempfile.mkdtemp(dir=_links().name), _SPECIAL.sub("_", folder.name) or "folder")
    link.symlink_to(folder.absolute(), target_is_directory=True)
    return link


@functools.cache
def _links() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, as a loaded SavedModel keeps its assets' paths."""
    usual = Path(tempfile.gettempdir())
    return tempfile.TemporaryDirectory(prefix="trainer-", dir="/tmp" if are_in(usual) else usual)
