"""The headers of .npy, .npz and IDX files. Their arrays stay on disk, and nothing is unpickled."""

import math
import struct
import tokenize
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainer.base.errors import UsageError

from . import packed
from .cache import cached_file
from .columns import Column, FileArray, OpenFile, blocks
from .naming import is_litter

NPY_MAGIC = b"\x93NUMPY"
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_Header = tuple[tuple[int, ...], bool, np.dtype]  # The bool is whether the order is Fortran's.


def open_array(path: Path) -> Column:
    """The array of a .npy or IDX file, compressed or not."""
    content = packed.plain(path)
    start, size = packed.head(content, 64), content.stat().st_size
    if not (start.startswith(NPY_MAGIC) or is_idx(start)):
        raise UsageError(f"{path} does not start as a .npy or IDX file does. Copy it again.")
    return _array(content, 0, size, str(path), _idx_header if is_idx(start) else _npy_header)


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
        name_and_extra = struct.unpack("<HH", OpenFile(path).read(member.header_offset + 26, 4))
        start = member.header_offset + 30 + sum(name_and_extra)
    else:
        path, start = packed.unzipped(path, member), 0
    return _array(path, start, member.file_size, name, _npy_header)


def _array(path: Path, start: int, size: int, name: str, header: Callable[..., _Header]) -> Column:
    """The array whose header and values take `size` bytes from `start`."""
    with path.open("rb") as file:
        file.seek(start)
        shape, fortran, dtype = header(file, name)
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
    size, row_bytes = size - (offset - start), math.prod(shape[1:]) * dtype.itemsize
    if size < shape[0] * row_bytes:
        raise UsageError(
            f"{name} is cut short at index {size // row_bytes:,} of {shape[0]:,}. "
            "Copy or download it again."
        )
    if extra := size - shape[0] * row_bytes:
        raise UsageError(
            f"{name} has {extra:,} bytes after its array of shape {shape}. Save one array a file."
        )
    if fortran and len(shape) > 1 and all(shape):  # as pandas gives
        return in_cache(np.memmap(path, dtype, "r", offset, shape, order="F"), [path], offset)
    return FileArray(path, offset, shape, dtype)


def _idx_header(file: IO[bytes], name: str) -> _Header:
    _, code, rank = struct.unpack(">HBB", file.read(4))
    return struct.unpack(f">{rank}I", file.read(4 * rank)), False, np.dtype(IDX_TYPES[code])


def _npy_header(file: IO[bytes], name: str) -> _Header:
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise UsageError(f"{name} has a damaged header ({error}). Save it again.") from None


def in_cache(column: Column, files: Sequence[Path], options: Any) -> Column:
    """A plain copy of a column that is slow to read by row."""
    size = math.prod(column.shape) * column.dtype.itemsize
    pieces = (rows.tobytes() for _, rows in blocks(column))
    path = cached_file("rows", files, options, pieces, size)
    return FileArray(path, 0, column.shape, column.dtype)
