"""Work done once for a file: kept in a folder that appears whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from trainer.errors import UsageError

_FORMAT = 1  # Raise it when a reader changes what it writes.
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
        _fill(folder, slot, build)
    return folder, json.loads((folder / "entry.json").read_text())


def progress(items: Iterable[Any] | None, what: str, **options: Any) -> Any:
    """A progress bar that shows on a terminal only, and only for work that takes a while."""
    from tqdm import tqdm

    return tqdm(items, what, disable=None, leave=False, delay=0.5, unit_scale=True, **options)


def _fill(folder: Path, slot: str, build: Callable[[Path], dict[str, Any]]) -> None:
    from filelock import FileLock

    partial = folder.with_name(f"{slot}-partial")
    lock = FileLock(folder.with_name(f"{slot}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise _unwritable(error) from None
    try:
        if (folder / "entry.json").is_file():  # Another process built it while this one waited.
            return
        for stale in folder.parent.glob(f"{slot}-*"):
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        (partial / "entry.json").write_text(json.dumps(build(partial)))
        partial.rename(folder)
    except OSError as error:
        if error.errno in _CANNOT_WRITE:
            raise _unwritable(error) from None
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()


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
