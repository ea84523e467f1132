"""Tells a file's format from its first bytes or its suffix."""

import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from trainer.base.errors import UsageError

from . import array_files, packed, pictures, record_files

_SUFFIXES = {
    **dict.fromkeys(("png", "jpg", "jpeg", "jfif", "bmp", "gif", "webp", "tif", "tiff"), "image"),
    **dict.fromkeys(("ppm", "pgm", "pbm"), "image"),
    **dict.fromkeys(("csv", "tsv", "tab", "parquet", "jsonl", "ndjson", "xlsx"), "table"),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec"), "TFRecord"),
    "npy": "array",
    "npz": "npz",
    "bin": "CIFAR",
}
_TO_CSV = "Save it as CSV, or read it in a function of your own: --dataset=FILE.py:NAME."
_REFUSED = {
    b"\x89HDF": f"is an HDF5 file. {_TO_CSV}",
    b"\xd0\xcf\x11\xe0": "is an old or locked Excel workbook. Save it as .xlsx, with no password.",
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
_OF_OTHER_LIBRARIES = {
    "ARFF": (rb"(?i)(%.*\n|\s)*@relation\s", "scipy.io.arff.loadarff"),
    "LIBSVM": (rb"[-+.\d]+( +(qid|\d+):[-+.\deE]+){2}\s", "sklearn.datasets.load_svmlight_file"),
}


def suffix(path: Path) -> str:
    name = re.sub(r"\.(gz|xz|bz2)$", "", path.name.lower())
    return name.rpartition(".")[2] if "." in name else ""


def by_suffix(path: Path) -> str | None:
    return _SUFFIXES.get(suffix(path))


def of_table(path: Path, start: bytes) -> str | None:
    """The format of a table that is not delimited text."""
    if start.startswith(b"PAR1\x15"):
        return "Parquet"
    if start.startswith(b"PK\x03\x04"):
        with packed.reporting_damage(path), zipfile.ZipFile(path) as archive:
            return "Excel" if "xl/workbook.xml" in archive.namelist() else None
    is_json = re.match(rb'\s*\{ *"', start) and suffix(path) not in ("csv", "tsv")
    return "JSON Lines" if is_json or suffix(path) in ("jsonl", "ndjson") else None


def by_content(path: Path, start: bytes) -> str | None:
    if record_files.is_record(start):
        return "TFRecord"
    if of_table(path, start):
        return "table"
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


def refuse_known(path: Path, start: bytes) -> None:
    """For a file that `by_content` does not know, gives the remedy if it is of a common kind."""
    for magic, problem in _REFUSED.items():
        if start.startswith(magic) and suffix(path) != "bin":
            raise UsageError(f"{path} {problem}")
    for name, (pattern, reader) in _OF_OTHER_LIBRARIES.items():
        if re.match(pattern, start) or suffix(path) == name.lower():
            raise UsageError(f"{path} is in the {name} format, which {reader} reads. {_TO_CSV}")


def refuse_conversations(name: object, types: Iterable[object]) -> None:
    """For a table with columns of these Arrow types, none of which was named as its input."""
    if any(re.match(r"list<.*struct<.*\brole: ", str(each)) for each in types):
        raise UsageError(
            f"{name} holds conversations, which need a pretrained model's chat template. Give "
            "--model=hf:NAME, or name other columns with --input_columns."
        )
