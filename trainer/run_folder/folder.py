"""A run folder: its files' names, its format version, and the lock that keeps it to one run.

run.json has the flags that decide the weights (`experiment`), the `data`, and whether each input of
bytes is divided by 255 (`pixels`). The data's `layout` says how to read new files like it, and its
`reading` what a reader must be told, beyond the flags, to give the same examples again.

`starts` lists every start, with the `step` that it went on from, its `devices`, `versions` and
`git`, the `optimizer` in words, whether it `follows_compile`, and hashes of the model's file
(`model_sha256`) and of the user's other `code`. Those of the first start are at the top level too.
"""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.base import locks, stores
from trainer.base.errors import UsageError
from trainer.base.files import PARTIAL
from trainer.config import layers
from trainer.run_folder import json_files, migration, shapes

OF_CALLER = "the caller's batches"  # the data's name, in a run of `fit` or `distribute`
FORMAT_VERSION = 2
DESCRIPTION, FLAGS, METRICS, SUMMARY = "run.json", "flags.cfg", "metrics.jsonl", "summary.json"
WEIGHTS, CHECKPOINTS, TIMELINE = "weights.npz", "checkpoints", "timeline"
AUDIT, REPORT = "audit.json", "report.html"
_LOCK = ".lock"


def read_description(path: Path) -> dict[str, Any]:
    """What run.json says of a run. Refuses what is no run folder, or is of a newer format."""
    if not (path / DESCRIPTION).is_file():
        state = f"has no {DESCRIPTION}" if path.is_dir() else "does not exist"
        raise UsageError(
            f"{path} is not a run folder: it {state}. Give the folder that training named."
        )
    # The version comes first, as a newer format may have other entries.
    versions = [json_files.read(path / DESCRIPTION, {}).get("format_version")]
    if not isinstance(versions[0], int):
        raise UsageError(
            f"{path / DESCRIPTION} has no format_version, so it is not ours. Choose another folder."
        )
    with contextlib.suppress(UsageError):
        versions.append(json_files.read(path / SUMMARY, {}).get("format_version"))
    for version in versions:
        check_version(version, path)
    found = read_json(path / DESCRIPTION)
    if not found["starts"]:
        raise UsageError(f"{path / DESCRIPTION} lists no starts. Restore it from a copy.")
    return found


def check_version(version: Any, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tf-towers to open it."
        )


def read_json(path: Path) -> dict[str, Any]:
    known = {DESCRIPTION: shapes.DESCRIPTION, SUMMARY: shapes.SUMMARY}
    found = json_files.read(path, shape := known.get(path.name, {}))
    if found.get("format_version") != 1 or path.name not in (DESCRIPTION, SUMMARY, AUDIT):
        return found
    if path.name == DESCRIPTION:
        return json_files.checked(migration.of_description(found, path), shape, path)
    return json_files.checked(migration.of_results(found), shape, path)


def read_flags(path: Path) -> dict[str, Any]:
    """What flags.cfg says, for opening the run's model."""
    held, found = layers.read_flagfile(path / FLAGS), json_files.read(path / DESCRIPTION, {})
    return migration.of_flags(held, found) if found["format_version"] == 1 else held


def start_at(description: dict[str, Any], step: int) -> dict[str, Any]:
    """The start that saved the checkpoint of this step."""
    first, *later = description["starts"]
    return [first, *(start for start in later if start["step"] < step)][-1]


def new_folder(model: str) -> Path:
    """Makes a folder under runs/ that no other process has."""
    stem = re.sub(
        r"\W+", "_", Path(model.rpartition(":")[2]).name.partition("@")[0]
    ) + time.strftime("-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with _unwritable_is_refused(path):
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                return path
    raise AssertionError


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[dict[str, Any] | None]:
    """Locks a folder, new or ours, for writing. Gives its description if it holds a run.

    The lock ends with the process, however that ends.
    """
    with stores.leased(path), _locked(path) as description:
        yield description


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[dict[str, Any] | None]:
    if path.exists() and not path.is_dir():
        raise UsageError(f"--run_dir={path} is a file. Name a folder.")
    if (path / DESCRIPTION).exists():
        read_description(path)
    elif path.exists() and (
        others := sorted(
            set(os.listdir(path)) - {_LOCK, _LOCK + locks.LEASE, DESCRIPTION + PARTIAL}
        )
    ):
        raise UsageError(
            f"--run_dir={path} holds files that are not a run's ({', '.join(others[:3])}). "
            "Name a new or empty folder."
        )
    try:
        with _unwritable_is_refused(path):
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.W_OK):
                raise PermissionError(13, "it is read-only")
            lock = locks.acquired(path / _LOCK, timeout=0)
    except TimeoutError:
        raise UsageError(
            f"Another run is using {path}. Wait for it, stop it, or use another --run_dir."
        ) from None
    try:
        yield read_description(path) if (path / DESCRIPTION).exists() else None
    finally:
        lock.release()
        if not (path / DESCRIPTION).exists():  # refused before it began: leave nothing
            with contextlib.suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()


@contextlib.contextmanager
def _unwritable_is_refused(path: Path) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise
    except OSError as error:
        raise UsageError(
            f"Cannot write to {path}: {error.strerror}. Use a --run_dir that is writable and has "
            "room."
        ) from None
