"""Keeps the vector that a frozen encoder gave each text, so that no later run pays for it again."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Callable

import numpy as np

from trainer import UsageError
from trainer.base.files import cache_root

_FORMAT = 1  # Raise it when an encoder's output changes.
_TEXTS_A_COMMIT = 1024  # the most work that an interruption loses


def cached(
    checksum: str, texts: list[bytes], dim: int, encode: Callable[[list[bytes]], np.ndarray]
) -> np.ndarray:
    """A float32 vector for each text. `encode` sees only those new to the encoder `checksum`."""
    path = cache_root() / "encodings" / f"{_FORMAT}-{checksum[:32]}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=600)) as database:
            vectors = _fetch(database, texts, encode)
    except (OSError, sqlite3.Error) as error:
        raise UsageError(
            f"The cache {path} cannot be used: {error}. Delete it if it is damaged, or set "
            "TRAINER_CACHE to a writable folder with room."
        ) from None
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(texts), dim)


def _fetch(
    database: sqlite3.Connection, texts: list[bytes], encode: Callable[[list[bytes]], np.ndarray]
) -> list[bytes]:
    database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
    keys = {text: hashlib.sha256(text).digest()[:16] for text in texts}
    found = {}
    with database:
        database.execute("BEGIN")  # one lock for all the reads
        for text, key in keys.items():
            if row := database.execute("SELECT vector FROM vectors WHERE key=?", [key]).fetchone():
                found[text] = row[0]
    # Texts of like length go together, which spares an encoder most of its padding.
    new = sorted((text for text in keys if text not in found), key=len)
    for start in range(0, len(new), _TEXTS_A_COMMIT):
        part = new[start : start + _TEXTS_A_COMMIT]
        for text, vector in zip(part, encode(part), strict=True):
            if not np.isfinite(vector).all():
                raise UsageError(
                    f"--embeddings gives a vector that is not finite for the text "
                    f"{text.decode(errors='replace')[:60]!r}. Remove it, or use another encoder."
                )
            found[text] = vector.astype("<f4").tobytes()
        with database:
            rows = [(keys[text], found[text]) for text in part]
            database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
    return [found[text] for text in texts]
