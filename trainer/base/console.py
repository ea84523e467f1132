"""Lines for the person at the terminal, kept clear of any progress bar."""

import contextlib
import sys
from collections.abc import Sequence
from typing import TextIO

from tqdm import tqdm

from trainer.base import stores

muted = False  # on every worker but the chief


def say(text: str) -> None:
    if not muted:
        _write(text, sys.stdout)


def warn(text: str) -> None:
    if not muted:
        _write(f"warning: {text}", sys.stderr)


def note(text: str) -> None:
    """For a command whose standard output is its result."""
    if not muted:
        _write(text, sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    # A closed pipe or a lost terminal must not end a run.
    with contextlib.suppress(OSError):
        tqdm.write(stores.with_urls(text), file=stream)
        stream.flush()


def size(count: float) -> str:
    """Bytes, in the decimal unit that suits them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def rounded(value: float) -> str:
    """To three digits, or to the whole number where those would need an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def flops(count: float) -> str:
    unit, scale = next((pair for pair in (("T", 1e12), ("G", 1e9)) if count >= pair[1]), ("M", 1e6))
    return f"{rounded(count / scale)} {unit}FLOP"


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") and noun != "epoch" else "s"
    return f"{count:,} {noun}{ending}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows as aligned columns. The first row is the heading."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
