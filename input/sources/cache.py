"""Work done once for a file: kept in a folder that appears whole or not at all."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError

from . import locks

_FORMAT = 1  # Raise it when a reader changes what it writes.
_BUILT_ON = "built_on"  # The file in an entry that tells which machine built it.
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def root() -> Path:
    if own := os.environ.get("TRAINER_CACHE"):
        return Path(own).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainer"


def cached(
    kind: str, files: Sequence[Path], options: Any, build: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` filled for these files and options, and the JSON that it returned."""
    slot = f"{kind}-{_digest([_FORMAT, options, os.path.abspath(files[0]), len(files)])}"
    folder = root() / "data" / f"{slot}-{_stamp(files)}"
    if not (folder / "entry.json").is_file():
        with contextlib.ExitStack() as stack:
            lock = locks.exclusive(folder.with_name(f"{slot}.lock"), f"reading {files[0]}")
            try:
                stack.enter_context(lock)
            except OSError as error:
                raise _unwritable(error) from None
            if not (folder / "entry.json").is_file():  # Else it was built during the wait.
                _fill(folder, slot, build)
    return folder, json.loads((folder / "entry.json").read_text())


def progress(items: Iterable[Any] | None, what: str, **options: Any) -> Any:
    """A progress bar that shows on a terminal only, and only for work that takes a while."""
    from tqdm import tqdm

    return tqdm(items, what, disable=None, leave=False, delay=0.5, unit_scale=True, **options)


def _fill(folder: Path, slot: str, build: Callable[[Path], dict[str, Any]]) -> None:
    """Builds in a folder of this machine's own, as some file systems lock within a machine only."""
    machine = _digest(socket.gethostname())
    partial = folder.with_name(f"{slot}.partial-{machine}")
    try:
        for stale in [partial, *_outdated(folder, slot, machine)]:
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        (partial / "entry.json").write_text(json.dumps(build(partial)))
        (partial / _BUILT_ON).write_text(machine)
        try:
            partial.rename(folder)
        except OSError:
            if not (folder / "entry.json").is_file():  # Else another machine finished first.
                raise
    except OSError as error:
        if error.errno in _CANNOT_WRITE:
            raise _unwritable(error) from None
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _outdated(folder: Path, slot: str, machine: str) -> Iterator[Path]:
    """The slot's entries that are damaged, or that this machine built from older files.

    Another machine may have a copy of its own at the same path, and be reading its entry now.
    """
    for entry in folder.parent.glob(f"{slot}-*"):
        try:
            is_own = (entry / _BUILT_ON).read_text() == machine
        except OSError:
            is_own = True
        if not (entry / "entry.json").is_file() or (is_own and entry != folder):
            yield entry


def _unwritable(error: OSError) -> UsageError:
    return UsageError(
        f"The cache {root()} cannot be written: {error.strerror}. "
        "Set TRAINER_CACHE to a writable folder with room for the unpacked data."
    )


def _stamp(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        stat = path.stat()
        times = (
            stat.st_mtime_ns,
            stat.st_ctime_ns,
        )  # Copies keep the first; nothing sets the second.
        digest.update(repr((os.path.abspath(path), stat.st_size, times)).encode())
    # File clocks tick every few milliseconds at best, which a quick rewrite can beat.
    for path in files[:8]:
        with path.open("rb") as file:
            digest.update(file.read(1 << 16))
    return digest.hexdigest()[:16]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
