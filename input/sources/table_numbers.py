"""Numbers as spreadsheets write them: decimal commas, grouped digits and typographic signs."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from trainer.base.errors import UsageError

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "?", "-", ".", "\\n")
# Typographic and full-width signs, and the spaces and apostrophe that group digits.
_TIDY = str.maketrans("\u2212\uff0d\uff0e\u00a0\u202f\u2009\u2019", "--.   '")
_UNITS = re.compile(r"^(-?)[$€£¥] ?| ?[%€]$")
_LEDGER = re.compile(r"^\([$€£¥]?(.+)\)$|^(.+)-$")  # Negative amounts, as accountants write them.
_TRUTH = {"true": 1.0, "false": 0.0}


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{group}' ])\d{{3}}((?P=group)\d{{3}})*"
    return re.compile(rf"[-+]?(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?")


_PATTERNS = {"dot": _pattern(".", ","), "comma": _pattern(",", ".")}


def parse(cell: str, decimal: str) -> float | None:
    """A cell's value when its decimal mark is a `dot` or a `comma`, or None if it has none."""
    text = _UNITS.sub(r"\1", cell.translate(_TIDY).strip())
    match = _PATTERNS[decimal].fullmatch(_LEDGER.sub(r"-\1\2", text))
    if match is None:
        return _TRUTH.get(text.lower())
    return float(match[0].replace(match["group"] or " ", "").replace(",", "."))


def value(cell: str, decimal: str | None) -> float:
    """NaN for a gap, and infinity for what is no number or needs a `decimal` that is not known."""
    if is_missing(cell):
        return math.nan
    found = None if decimal is None and "," in cell else parse(cell, decimal or "dot")
    return math.inf if found is None else found


def are_numbers(cells: Sequence[str]) -> bool:
    """Whether a column holds quantities. A few stray words are flaws, but many make it codes."""
    counts = Counter([cell for cell in cells if not is_missing(cell)][:200])
    words = [c for c in counts if parse(c, "dot") is None and parse(c, "comma") is None]
    strays, total = sum(counts[word] for word in words), counts.total()
    is_whole = not any("." in cell or "," in cell for cell in counts.keys() - words)
    is_codes = is_whole and len(words) >= 3 and strays > total / 20
    is_codes = is_codes or (strays >= 3 and len(counts) <= 12)
    return 2 * strays <= total and not is_codes


def is_number(cell: str) -> bool:
    text = cell.translate(_TIDY).strip()
    return bool(_PATTERNS["dot"].fullmatch(text) or _PATTERNS["comma"].fullmatch(text))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def decimal_mark(cells: Iterable[tuple[str, str]], separator: str) -> str | None:
    """The mark that these (place, cell) show to be decimal, or None if they do not show one."""
    doubtful = None
    for place, cell in cells:
        if "," not in cell and "." not in cell:
            continue
        dot, comma = parse(cell, "dot"), parse(cell, "comma")
        if (dot is None) != (comma is None):
            return "comma" if dot is None else "dot"
        # Semicolons come from the countries where a dot groups thousands.
        if dot != comma and ("," in cell or separator == ";"):
            doubtful = doubtful or (place, cell)
    if doubtful:
        raise _ambiguous(*doubtful)
    return None


def not_a_number(place: str, cell: str, decimal: str | None, remedy: str) -> UsageError:
    shown = repr(cell.strip()[:40])
    if decimal is None and "," in cell and is_number(_UNITS.sub(r"\1", cell)):
        return _ambiguous(place, cell)
    if decimal and is_number(cell) and parse(cell, decimal) is None:
        return UsageError(
            f"{place}: {shown} does not have the decimal {decimal} of the numbers before it. "
            "Write them all in one way."
        )
    return UsageError(
        f"{place}: {shown} is not a finite number. Correct it or, if the column is words, add "
        f"--dataset_args={remedy}."
    )


def _ambiguous(place: str, cell: str) -> UsageError:
    return UsageError(
        f"{place}: {cell.strip()!r} depends on which mark is the decimal one. Say so with "
        "--dataset_args=decimal=dot or decimal=comma."
    )
