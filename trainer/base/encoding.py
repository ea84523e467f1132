"""Finds the encoding of a text file."""

import codecs
from collections.abc import Sequence
from typing import IO

import chardet

from trainer.base.errors import UsageError

REMEDY = "Save it as UTF-8, or name its encoding with --dataset_args=encoding=NAME."
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# With more to choose from, the library takes short Western European texts for others.
CODE_PAGES = ("cp1252", "cp1251", "cp932", "cp949", "gb18030")
_CANDIDATES = (*CODE_PAGES, *UNICODE)
_SAMPLE_BYTES = 1 << 13


def encoding_of(
    file: IO[bytes], named: object = None, remedy: str = REMEDY, among: Sequence[str] = _CANDIDATES
) -> str:
    """The codec that is `named`, or else the one `among` those that chardet finds, or their first.

    The library is shown the first part of `file` that is not ASCII. Decode strictly, as a later
    line may be damaged. The text may start with a byte-order mark.
    """
    if named is not None:
        try:
            b"a".decode(str(named), "ignore")
        except LookupError:
            raise UsageError(f"encoding={named} is not one that Python knows. {remedy}") from None
        return str(named)
    start = part = file.read(_SAMPLE_BYTES)
    while part and part.isascii():
        part = file.read(_SAMPLE_BYTES)
    sample = part + file.read(_SAMPLE_BYTES) or start
    found = chardet.detect(sample, include_encodings=among, no_match_encoding=among[0])["encoding"]
    return codecs.lookup(found or "utf-8").name  # It has no answer for many control characters.


def is_wide(start: bytes) -> bool:
    """Whether a file that starts with these bytes, NUL among them, is text in UTF-16 or UTF-32."""
    return bool(chardet.detect(start, include_encodings=_CANDIDATES)["encoding"]) and b"\0" in start
