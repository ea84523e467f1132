"""Reads a text file in blocks of whole lines, and names the line that is not text."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainer.base import encoding as encodings
from trainer.base.errors import UsageError

from . import packed

MAX_LINE = 16 << 20


def encoding_of(path: Path, named: object = None) -> str:
    with packed.reading(path) as file:
        return encodings.encoding_of(file, named)


def blocks(path: Path, encoding: str, size: int = 1 << 18) -> Iterator[tuple[int, bytes]]:
    """The number of a block's first line, and its lines as UTF-8, each ending in a newline."""
    number = 1

    def flaw(before: str, problem: str) -> UsageError:
        line = number + before.count("\n")
        return UsageError(f"{path}, line {line:,} {problem}")

    with packed.reading(path) as raw:
        file = io.TextIOWrapper(raw, encoding, "surrogateescape")
        try:
            while text := file.read(min(size, MAX_LINE)):
                if len(rest := file.readline(MAX_LINE)) == MAX_LINE:
                    limit = f"is over the limit of {MAX_LINE:,} characters."
                    raise flaw(text, f"{limit} Put one example on each line.")
                text = (text + rest).removesuffix("\x1a").removesuffix("\n") + "\n"  # DOS's end.
                if "\ufeff" in text:  # Files joined end to end keep their marks.
                    text = re.sub("(?m)^\ufeff+", "", text)
                if "\0" in text:
                    raise flaw(text.partition("\0")[0], f"has a NUL byte. {encodings.REMEDY}")
                block = text.encode()
                yield number, block
                number += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        except UnicodeEncodeError as error:
            raise flaw(text[: error.start], f"is not {encoding}. {encodings.REMEDY}") from None
        except UnicodeError:
            raise flaw("", f"or a later one is not {encoding}. {encodings.REMEDY}") from None
