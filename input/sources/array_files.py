"""The headers of .npy, .npz and IDX files. Their arrays stay on disk, and nothing is unpickled."""

import math
import struct
import tokenize
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainer.base.errors import UsageError

from . import packed
from .cache import cached
from .columns import Column, FileArray, blocks
from .naming import is_litter

NPY_MAGIC = b"\x93NUMPY"
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def open_array(path: Path) -> Column:
    """The array of a .npy or IDX file, compressed or not."""
    content = packed.plain(path)
    size = content.stat().st_size
    if packed.head(content, 6) == NPY_MAGIC:
        return _npy(content, 0, size, str(path))
    start = packed.head(content, 4 + 4 * 255)
    if not is_idx(start):
        raise UsageError(f"{path} does not start as a .npy or IDX file does. Copy it again.")
    shape, dtype = struct.unpack_from(f">{start[3]}I", start, 4), np.dtype(IDX_TYPES[start[2]])
    offset = 4 + 4 * len(shape)
    _check_size(str(path), size - offset, shape, dtype)
    return FileArray(content, offset, shape, dtype)


def is_idx(start: bytes) -> bool:
    if len(start) < 8 or start[:2] != b"\0\0" or start[2] not in IDX_TYPES:
        return False
    return 1 <= start[3] <= 8 and len(start) >= 4 + 4 * start[3]


def npz_members(path: Path) -> dict[str, Callable[[], Column]]:
    """A function to open each array by, so that those not asked for cost nothing."""
    with packed.reporting_damage(path), zipfile.ZipFile(path) as archive:
        return {
            member.filename.removesuffix(".npy"): partial(_npz_member, path, member)
            for member in archive.infolist()
            if member.filename.endswith(".npy") and not is_litter(member.filename.split("/")[0])
        }


def _npz_member(path: Path, member: zipfile.ZipInfo) -> Column:
    name = f"{path}: {member.filename.removesuffix('.npy')}"
    if member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & 1:
        with path.open("rb") as file:
            file.seek(member.header_offset + 26)
            name_and_extra = sum(struct.unpack("<HH", file.read(4)))
        return _npy(path, member.header_offset + 30 + name_and_extra, member.file_size, name)

    def build(folder: Path) -> dict[str, Any]:
        packed.check_room(path, member.file_size, folder)
        with (
            packed.reporting_damage(path),
            zipfile.ZipFile(path) as archive,
            packed.open_member(archive, member) as file,
        ):
            packed.copy(file, folder / "array.npy", member.filename, member.file_size)
        return {}

    folder = cached("npz", [path], member.filename, build)[0]
    return _npy(folder / "array.npy", 0, member.file_size, name)


def _npy(path: Path, start: int, size: int, name: str) -> Column:
    with path.open("rb") as file:
        file.seek(start)
        shape, fortran, dtype = _npy_header(file, name)
        offset = file.tell()
    if dtype.hasobject:
        raise UsageError(
            f"{name} holds pickled Python objects, which are never loaded. Save it as numbers of "
            "one shape, or as text with np.array(texts, dtype=str)."
        )
    if dtype.kind not in "biufUS" or not shape:
        raise UsageError(
            f"{name} has type {dtype} and shape {shape}. Save a plain array of real numbers or "
            "text, with a row an example."
        )
    _check_size(name, size - (offset - start), shape, dtype)
    if fortran and len(shape) > 1 and all(shape):
        return _in_c_order(path, offset, shape, dtype)
    return FileArray(path, offset, shape, dtype)


def _npy_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise UsageError(f"{name} has a damaged header ({error}). Save it again.") from None


def _in_c_order(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Column:
    """A copy in the cache of a Fortran-ordered array, such as pandas gives."""

    def build(folder: Path) -> dict[str, Any]:
        with (folder / "rows").open("wb") as out:
            for _, rows in blocks(np.memmap(path, dtype, "r", offset, shape, order="F")):
                out.write(rows.tobytes())
        return {}

    return FileArray(cached("rows", [path], offset, build)[0] / "rows", 0, shape, dtype)


def _check_size(name: str, size: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if size < shape[0] * row_bytes:
        raise UsageError(
            f"{name} is cut short at index {size // row_bytes:,} of {shape[0]:,}. "
            "Copy or download it again."
        )
    if size > shape[0] * row_bytes:
        raise UsageError(
            f"{name} has {size - shape[0] * row_bytes:,} bytes after its array of shape {shape}. "
            "Save one array a file."
        )
