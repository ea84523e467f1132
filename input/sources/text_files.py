"""Finds a text file's encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.base.errors import UsageError

from . import packed

MAX_LINE = 16 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_REMEDY = "Save it as UTF-8, or name its encoding with --dataset_args=encoding=NAME."


def _as_latin1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


# Windows-1252 leaves five bytes undefined; browsers read them as Latin-1.
codecs.register_error("trainer.latin1", _as_latin1)


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a file's first bytes give away."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) <= max(even, odd) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def encoding_of(path: Path, named: object = None) -> str:
    if named is not None:
        try:
            b"a".decode(str(named), "ignore")
        except LookupError:
            raise UsageError(
                f"--dataset_args: encoding={named} is not one that Python knows."
            ) from None
        return str(named)
    if marked := marked_encoding(packed.head(path, 4096)):
        return marked
    invalid = valid = 0
    with _open(path, "utf-8", "surrogateescape") as file:
        while block := file.read(1 << 20):
            if not block.isascii():
                own = len(_NOT_UTF8.findall(block))
                invalid += own
                valid += len(block) - len(block.encode("ascii", "ignore")) - own
    # With more valid characters than stray bytes it is UTF-8 with a flaw, which `lines` will name.
    if invalid <= valid:
        return "utf-8"
    start = packed.head(path, 1 << 16)
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", start)))
    if in_runs > len(re.findall(rb"[\x80-\xff]", start)) / 2:
        raise UsageError(f"{path} is neither UTF-8 nor Western European text. {_REMEDY}")
    return "cp1252"


def lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines of a file, each line ending turned into a newline."""
    errors = "trainer.latin1" if encoding == "cp1252" else "surrogateescape"
    number = 0
    with _open(path, encoding, errors) as file:
        try:
            while line := file.readline(MAX_LINE):
                number += 1
                if len(line) == MAX_LINE:
                    raise UsageError(
                        f"{path}, line {number:,} is over the limit of {MAX_LINE:,} characters. "
                        "Put one example on each line."
                    )
                if not line.isascii():
                    line = line.lstrip("\ufeff")  # Files joined end to end keep their marks.
                    if _NOT_UTF8.search(line):
                        raise UsageError(f"{path}, line {number:,} is not {encoding}. {_REMEDY}")
                if "\0" in line:
                    raise UsageError(f"{path}, line {number:,} has a NUL byte. {_REMEDY}")
                if line != "\x1a":  # DOS's end-of-file mark.
                    yield line
        except UnicodeError:
            raise UsageError(f"{path} is not {encoding} after line {number:,}. {_REMEDY}") from None


@contextmanager
def _open(path: Path, encoding: str, errors: str) -> Iterator[io.TextIOWrapper]:
    with packed.reading(path) as raw:
        yield io.TextIOWrapper(raw, encoding, errors)
