"""Work done once for a file: kept in a folder that appears whole or not at all."""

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
from trainer.base.files import cache_root

from . import claims, locks

_FORMAT = 4  # Raise it when a reader changes what it writes.
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def cached(
    kind: str, files: Sequence[Path], options: Any, build: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` filled for these files and options, and the JSON that it returned."""
    slot = f"{kind}-{_digest([_FORMAT, options, os.path.abspath(files[0]), len(files)])}"
    folder = cache_root() / "data" / f"{slot}-{_stamp(files)}"
    claims.claim(folder)
    if not (entry := _entry(folder)):
        with locks.exclusive(folder.with_name(f"{slot}.lock"), f"reading {files[0]}", _unwritable):
            entry = _entry(folder) or _fill(folder, slot, build)  # The wait may have brought it.
    return folder, entry["result"]


def cached_file(
    kind: str, files: Sequence[Path], options: Any, pieces: Iterator[Any], size: int | None = None
) -> Path:
    """A file of the bytes that a generator gives. It is run only if the file is not there."""

    def build(folder: Path) -> dict[str, Any]:
        with progress(None, f"Unpacking {files[0].name}", total=size, unit="B") as bar:
            write(folder / "content", pieces, size or 0, files[0], bar)
        return {}

    return cached(kind, files, options, build)[0] / "content"


def write(target: Path, pieces: Iterable[Any], size: int, source: Path, bar: Any) -> None:
    """Writes a file of an entry, if there is room for the `size` bytes that `source` has for it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(target.parent).free):
        raise UsageError(
            f"{source} needs {size / 1e9:.1f} GB more to unpack, and the cache has "
            f"{free / 1e9:.1f} GB free. Set TRAINER_CACHE to a folder on a larger disk."
        )
    with target.open("wb") as out:
        for piece in pieces:
            bar.update(out.write(piece))


def progress(items: Iterable[Any] | None, what: str, **options: Any) -> Any:
    """A progress bar that shows on a terminal only, and only for work that takes a while."""
    from tqdm import tqdm

    return tqdm(items, what, disable=None, leave=False, delay=0.5, unit_scale=True, **options)


def _entry(folder: Path) -> dict[str, Any]:
    """Which machine built an entry, and with what result. It is empty if missing or damaged."""
    try:
        entry = json.loads((folder / "entry.json").read_bytes())
        return {key: entry[key] for key in ("machine", "result")}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}


def _fill(folder: Path, slot: str, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Builds in a folder of this machine's own, as some file systems lock within a machine only."""
    machine = _digest(socket.gethostname())
    partial = folder.with_name(f"{slot}.partial-{machine}")
    try:
        for old in folder.parent.glob(f"{slot}-*"):
            # Another machine may have its own copy at the same path, and be reading its entry now.
            if not (entry := _entry(old)):
                shutil.rmtree(old, ignore_errors=True)
            elif entry["machine"] == machine and old != folder:
                with claims.unless_claimed(old) as is_free:
                    if is_free:
                        shutil.rmtree(old, ignore_errors=True)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        entry = {"machine": machine, "result": build(partial)}
        (partial / "entry.json").write_text(json.dumps(entry))
        partial.rename(folder)
    except OSError as error:
        if not _entry(folder):  # Else another machine finished first.
            if error.errno in _CANNOT_WRITE:
                raise _unwritable(error) from None
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return _entry(folder)


def _unwritable(error: OSError) -> UsageError:
    return UsageError(
        f"The cache {cache_root()} cannot be written: {error.strerror}. "
        "Set TRAINER_CACHE to a writable folder with room for the unpacked data."
    )


def _stamp(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        stat = path.stat()
        times = stat.st_mtime_ns, stat.st_ctime_ns  # Copies keep the first; none sets the second.
        digest.update(repr((os.path.abspath(path), stat.st_size, times)).encode())
    # File clocks tick every few milliseconds at best, which a quick rewrite can beat.
    for path in files[:8]:
        with path.open("rb") as file:
            digest.update(file.read(1 << 16))
    return digest.hexdigest()[:16]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
