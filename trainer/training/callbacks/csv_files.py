"""Keeps a CSVLogger's file in step with the checkpoints, as metrics.jsonl is.

No row is lost or doubled, except under `append=True` in a run that was killed before its first
checkpoint, whose rows stay. A user's own logger sees again the epochs after the checkpoint.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras.callbacks import Callback, CSVLogger

from trainer.base import console, files

Mark = tuple[int, str]  # the length and the hash of what the file held


def mark(callback: Callback) -> Mark | None:
    if not isinstance(callback, CSVLogger) or not (path := Path(callback.filename)).is_file():
        return None
    with files.write_errors(path):
        files.sync(path)
    return _mark_of(path.read_bytes())


@contextlib.contextmanager
def continued(callback: Callback, saved: Mark | None) -> Iterator[None]:
    """Drops the rows that came after the mark. Inside, the logger opens its file to add to it."""
    if not isinstance(callback, CSVLogger):
        yield
        return
    path, append = Path(callback.filename), callback.append
    if saved and path.is_file() and _mark_of(path.read_bytes()[: saved[0]]) == saved:
        with files.write_errors(path):
            os.truncate(path, saved[0])
    elif saved:
        console.warn(f"{path} no longer has this run's rows. The rest are added at its end.")
    callback.append, callback.append_header = append or bool(saved), True
    try:
        yield
    finally:
        callback.append = append


@contextlib.contextmanager
def undone_on_failure(callbacks: Sequence[Callback]) -> Iterator[None]:
    """Drops the rows that were written inside, which a resume will write again."""
    paths = [Path(each.filename) for each in callbacks if isinstance(each, CSVLogger)]
    sizes = {path: path.stat().st_size for path in paths if path.is_file()}
    try:
        yield
    except BaseException:
        for path, size in sizes.items():
            with contextlib.suppress(OSError):
                os.truncate(path, size)
        raise


def close(callback: Callback) -> None:
    if isinstance(callback, CSVLogger) and callback.csv_file:
        callback.csv_file.close()


def _mark_of(content: bytes) -> Mark:
    return len(content), hashlib.sha256(content).hexdigest()
