"""Tells a file's format from its first bytes or its suffix."""

import re
import zipfile
from pathlib import Path

from trainer.base.errors import UsageError

from . import array_files, packed, pictures, record_files

_SUFFIXES = {
    **dict.fromkeys(("png", "jpg", "jpeg", "jfif", "bmp", "gif", "webp", "tif", "tiff"), "image"),
    **dict.fromkeys(("ppm", "pgm", "pbm"), "image"),
    **dict.fromkeys(("csv", "tsv", "tab"), "table"),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec"), "TFRecord"),
    "npy": "array",
    "npz": "npz",
    "bin": "CIFAR",
}
_TO_CSV = "Save it as CSV, or read it in a function of your own: --dataset=FILE.py:NAME."
_REFUSED = {
    b"PAR1": f"is a Parquet file. {_TO_CSV}",
    b"\x89HDF": f"is an HDF5 file. {_TO_CSV}",
    b"\xd0\xcf\x11\xe0": f"is an Excel workbook. {_TO_CSV}",
    b"SQLite format": f"is an SQLite database. {_TO_CSV}",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the data with `git lfs pull`.",
    **dict.fromkeys((b'{"', b"[{", b"[\n", b"{\n", b"[\r", b"{\r"), f"is JSON. {_TO_CSV}"),
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html"), "is a web page. Download it again."),
    **{
        bytes([0x80, protocol]): "is a pickle, and pickles are never loaded. Save the data as "
        ".npz; for CIFAR, get the binary version."
        for protocol in range(2, 6)
    },
}


def suffix(path: Path) -> str:
    name = re.sub(r"\.(gz|xz|bz2)$", "", path.name.lower())
    return name.rpartition(".")[2] if "." in name else ""


def by_suffix(path: Path) -> str | None:
    return _SUFFIXES.get(suffix(path))


def by_content(path: Path, start: bytes) -> str | None:
    if record_files.is_record(start):
        return "TFRecord"
    if suffix(path) == "bin" and not start.startswith(b"\0\0\x08"):
        return None  # Raw pixels can look like anything.
    if start.startswith(array_files.NPY_MAGIC) or array_files.is_idx(start):
        return "array"
    if pictures.is_picture(start):
        return "image"
    if start[257:262] == b"ustar":
        return "archive"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with packed.reporting_damage(path), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise UsageError(f"{path} is a spreadsheet or a document. {_TO_CSV}")
        return "npz" if all(name.endswith(".npy") for name in names) else "archive"
    return None


def refuse_others(path: Path, start: bytes) -> None:
    if record_files.is_record(start) or suffix(path) == "bin":  # These can start with anything.
        return
    for magic, problem in _REFUSED.items():
        if start.startswith(magic):
            raise UsageError(f"{path} {problem}")
