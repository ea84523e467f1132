"""Compressed files and archives, known by their content whatever their names."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from trainer.base.errors import UsageError

from .cache import cached, cached_file, progress, write

_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turns the many errors of the decompressors into one message."""
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno is not None:  # The system's, not the data's.
            raise
        raise UsageError(
            f"{path} is damaged or cut short ({error}). Copy or download it again."
        ) from None


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """The bytes of a file, decompressed if need be."""
    with reporting_damage(path), (_opener(path) or open)(path, "rb") as file:
        yield file


def head(path: Path, size: int) -> bytes:
    with reading(path) as file:
        return file.read(size)


def plain(path: Path) -> Path:
    """The file itself or, if it is compressed, its content in the cache."""
    if _opener(path) is None:
        return path
    return cached_file("plain", [path], None, _pieces(reading(path)))


def unzipped(path: Path, member: zipfile.ZipInfo) -> Path:
    """One member of a zip archive, in the cache."""

    def pieces() -> Iterator[bytes]:
        with reporting_damage(path), zipfile.ZipFile(path) as archive:
            yield from _pieces(open_member(archive, member))

    return cached_file("member", [path], member.filename, pieces(), member.file_size)


def extracted(path: Path) -> Path:
    """A folder in the cache with the regular files of a zip or tar archive."""

    def build(top: Path) -> dict[str, Any]:
        (top / path.name).mkdir()
        with reporting_damage(path), progress(None, f"Unpacking {path.name}", unit="B") as bar:
            for name, size, source in _members(path):
                inner = PurePosixPath(name.replace("\\", "/"))
                if inner.is_absolute() or ".." in inner.parts:
                    raise UsageError(f"{path} has {name}, outside its own folder. Pack it again.")
                write(top / path.name / inner, _pieces(source), size, path, bar)
        return {}

    return cached("archive", [path], None, build)[0] / path.name


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(member)
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise UsageError(
            f"{archive.filename}: {member.filename} cannot be unpacked here "
            f"({'it has a password' if member.flag_bits & 1 else error}). Unpack it yourself."
        ) from None


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if head(path, 2) == b"PK" and head(path, 262)[257:] != b"ustar":
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if not member.is_dir():
                    yield member.filename, member.file_size, open_member(archive, member)
        return
    with tarfile.open(path) as tar:
        for entry in tar:
            if entry.isdir():
                continue
            try:
                content = tar.extractfile(entry)  # Follows links within the archive only.
            except KeyError:
                content = None
            if content is None:
                raise UsageError(
                    f"{path}: {entry.name} is not a file. Unpack the archive yourself."
                )
            yield entry.name, entry.size, content


def _pieces(source: AbstractContextManager[IO[bytes]]) -> Iterator[bytes]:
    with source as file:
        while piece := file.read(1 << 20):
            yield piece


def _opener(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(10)
    return next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
