"""Lets one process at a time download or unpack a thing, while the others wait for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .request import notify

_SILENT_SECONDS = 2.0


@contextmanager
def exclusive(path: Path, work: str) -> Iterator[None]:
    """Holds the lock file `path`. `work` tells a user who waits what the holder is doing.

    Put the file beside what it guards, so that all who share the one share the other. The lock is
    the operating system's, and ends with its process. Raises OSError if the file cannot be made.
    """
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=_SILENT_SECONDS)
    except filelock.Timeout:
        notify(f"waiting for another process, which is {work}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
