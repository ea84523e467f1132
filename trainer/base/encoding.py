"""Finds the encoding of a text file."""

import codecs
import re
from typing import IO

from trainer.base.errors import UsageError

REMEDY = "Save it as UTF-8, or name its encoding with --dataset_args=encoding=NAME."
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_WESTERN = ["cp1252", "latin_1"]
_MOST_MESS = 0.5  # The library's own limit refuses a short file with a few typographic signs.
_SAMPLE_BYTES = 1 << 16


def encoding_of(file: IO[bytes], name: object, named: object = None, remedy: str = REMEDY) -> str:
    """The codec for a file: the one `named`, or else UTF-8, UTF-16, UTF-32 or Western European.

    `file` is read in flat memory until it stops being ASCII, and is left there. Messages call it
    `name`. Decode strictly, as a later line may be damaged. "utf-8" text may start with a
    byte-order mark.
    """
    if named is not None:
        try:
            b"a".decode(str(named), "ignore")
        except LookupError:
            raise UsageError(f"encoding={named} is not one that Python knows. {remedy}") from None
        return str(named)
    # Offered wide and narrow encodings at once, the library takes short Western texts for UTF-16.
    sample, candidates = file.read(_SAMPLE_BYTES), _WIDE
    if is_wide(sample):
        end = sample.rfind(b"\n") + 1 or len(sample)
        sample = sample[: end + -end % 4]
    else:
        while sample and sample.isascii():
            sample = file.read(_SAMPLE_BYTES)
        sample, candidates = sample + file.readline(_SAMPLE_BYTES), _WESTERN
        # A file that starts as UTF-8 is held to it. The library would take it for Windows-1252 and
        # garble every accent if it had one stray byte, or only a few signs such as £ and €.
        first = re.search(rb"[\x80-\xff][^\r\n]*", sample)
        if not first or first[0].decode(errors="ignore").encode() == first[0]:
            return "utf-8"

    from charset_normalizer import from_bytes

    best = from_bytes(
        sample, cp_isolation=candidates, threshold=_MOST_MESS, preemptive_behaviour=False
    ).best()
    if best is None:
        raise UsageError(f"{name} is not UTF-8, UTF-16 or Western European text. {remedy}")
    return best.encoding


def is_wide(start: bytes) -> bool:
    """Whether a text's first bytes are those of UTF-16 or UTF-32."""
    marks = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return start.startswith(marks) or start.count(0) > len(start) / 8
