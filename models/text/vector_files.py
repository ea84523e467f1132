"""Opens a file of word vectors, packed or not, and keeps what was parsed in the cache."""

import contextlib
import hashlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from trainer import UsageError
from trainer.base.errors import suggest

from ...input.sources import cache, packed
from ...input.sources.request import listed, notify
from . import sources, vector_formats


class Vectors(NamedTuple):
    words: list[str]
    table: np.ndarray  # float32, a row a word, mapped from the disk
    checksum: str  # of the words and numbers, whatever the file's format
    encoding: str


def read(
    path: Path, member: str | None = None, most: int | None = None, encoding: str | None = None
) -> Vectors:
    """The first `most` vectors of a file, or of `member` of a zip archive or a folder."""
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        path, member = path / _choose(path, names, member), None
    elif member is not None and not sources.is_zip(path):
        raise UsageError(f"--model_args: member={member} is for archives, not {path}. Drop it.")

    def build(folder: Path) -> dict[str, Any]:
        with _opened(path, member) as (file, name):
            return _write_table(file, name, folder, most, encoding)

    folder, entry = cache.cached("vectors", [path], [member, most, encoding], build)
    for note in entry["notes"]:
        notify(note)
    words = entry["words"]
    table = np.memmap(folder / "table", "<f4", "r").reshape(len(words), -1)
    return Vectors(words, table, entry["checksum"], entry["encoding"])


@contextlib.contextmanager
def _opened(path: Path, member: str | None) -> Iterator[tuple[IO[bytes], str]]:
    if not sources.is_zip(path):
        with packed.reading(path) as file:
            yield file, str(path)
        return
    with packed.reporting_damage(path), zipfile.ZipFile(path) as archive:
        name = _choose(path, [i.filename for i in archive.infolist() if not i.is_dir()], member)
        with packed.open_member(archive, archive.getinfo(name)) as file:
            yield file, f"{path} ({name})"


def _choose(path: Path, names: list[str], member: object) -> str:
    names = sorted(name for name in names if not sources.is_hidden(PurePosixPath(name)))
    if member is None:
        found = [
            name
            for name in names
            if not PurePosixPath(name).name.lower().startswith(("readme", "licen", "meta.json"))
        ]
    else:
        found = [name for name in names if name == str(member)]
        found = found or [name for name in names if PurePosixPath(name).name == str(member)]
        if not found:
            raise UsageError(f"{path} has no file {member}. {suggest(str(member), names)}")
    if not found:
        raise UsageError(f"{path} holds neither word vectors nor a SavedModel. Check the path.")
    if len(found) > 1:
        raise UsageError(
            f"{path} holds {listed(found)}. Choose the word vectors, as in "
            f"--model_args=member={found[0]}."
        )
    return found[0]


def _write_table(
    file: IO[bytes], name: str, folder: Path, most: int | None, named: str | None
) -> dict[str, Any]:
    encoding = vector_formats.find_encoding(file, name, named)
    words: dict[str, None] = {}  # a set that keeps its order
    repeated: list[str] = []
    notes: list[str] = []
    checksum = hashlib.sha256()
    with (
        (folder / "table").open("wb") as table,
        cache.progress(None, "Reading word vectors", unit=" words") as bar,
    ):
        for block, rows in vector_formats.blocks(file, name, notes, encoding, named):
            kept = []
            for row, word in enumerate(block):
                if word in words:
                    repeated.append(word)
                elif len(words) != most:
                    words[word] = None
                    kept.append(row)
            numbers = rows[kept].astype("<f4", copy=False)
            table.write(numbers.tobytes())
            checksum.update(numbers.tobytes())
            bar.update(len(block))
            if len(words) == most:
                break
    if not words:
        raise UsageError(f"{name} has no vectors. Copy or download it again.")
    if repeated:
        notes.append(f"{name} repeats {listed(list(map(repr, repeated)))}. The first is used.")
    checksum.update(json.dumps(list(words)).encode())
    return {
        "words": list(words),
        "checksum": checksum.hexdigest(),
        "encoding": named or encoding,
        "notes": notes,
    }
