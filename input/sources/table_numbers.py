"""Numbers as spreadsheets write them: decimal commas, grouped digits and typographic signs."""

import re
from collections.abc import Iterable

from trainer.base.errors import UsageError

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "?", "-", ".", "\\n")
# Typographic and full-width signs, and the spaces and apostrophe that group digits.
_TIDY = str.maketrans("\u2212\uff0d\uff0e\u00a0\u202f\u2009\u2019", "--.   '")
_TRUTH = {"true": 1.0, "false": 0.0}


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{group}' ])\d{{3}}((?P=group)\d{{3}})*"
    return re.compile(rf"[-+]?(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?")


_PATTERNS = {"dot": _pattern(".", ","), "comma": _pattern(",", ".")}


def parse(cell: str, decimal: str) -> float | None:
    """A cell's value when its decimal mark is a `dot` or a `comma`, or None if it has none."""
    text = cell.translate(_TIDY).strip()
    match = _PATTERNS[decimal].fullmatch(text)
    if match is None:
        return _TRUTH.get(text.lower())
    return float(text.replace(match["group"] or " ", "").replace(",", "."))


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
        raise ambiguous(*doubtful)
    return None


def ambiguous(place: str, cell: str) -> UsageError:
    return UsageError(
        f"{place}: {cell.strip()!r} depends on which mark is the decimal one. Say so with "
        "--dataset_args=decimal=dot or decimal=comma."
    )
