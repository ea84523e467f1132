"""Finds a table's separator and quoting, and cuts it into rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError, suggest

from . import text_files
from .request import Request
from .table_numbers import is_number

# Where several fit equally the first wins, as commas are the likeliest to lie inside cells.
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ","}
SPACES, NONE = " ", ""
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 2 << 20

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.


@dataclass(frozen=True)
class Dialect:
    encoding: str
    separator: str
    quotes: str = "csv"
    spaced: bool = False  # A space follows every separator.


def sniff(path: Path, request: Request) -> Dialect:
    encoding = text_files.encoding_of(path, request.dataset_args.get("encoding"))
    start, size = [], 0
    for line in islice(text_files.lines(path, encoding), 300):
        start.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    hint = _EXCEL_HINT.fullmatch(start[0]) if start else None
    separator = _asked_separator(request)
    if separator is None:
        separator = hint[1] if hint else _likeliest_separator(start)
    dialect = Dialect(encoding, separator, spaced=_is_spaced(start[bool(hint) :], separator))
    quotes = request.choice("quotes", ("csv", "plain", "backslash"))
    return replace(dialect, quotes=quotes or _quoting(path, dialect))


def rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    """Every row that is not empty."""
    lines = text_files.lines(path, dialect.encoding)
    if dialect.separator in (SPACES, NONE):
        for number, line in enumerate(lines, 1):
            if line.strip():
                split = line.removeprefix("# ").split()
                yield number, split if dialect.separator == SPACES else [line.rstrip("\n")]
        return
    reader, number = _reader(_without_hint(lines), dialect, strict=True), 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number:,}: a quoted cell does not end where it should ({error}). "
            'Write a quote inside a cell as "". If quotes are ordinary text in this file, add '
            '--dataset_args=quotes=plain; if they are written \\", quotes=backslash.'
        ) from None


def sample(path: Path, dialect: Dialect) -> list[Row]:
    """The first rows, from which the header and the types of the columns are found."""
    first, size = [], 0
    for row in islice(rows(path, dialect), _SAMPLE_ROWS):
        first.append(row)
        size += sum(map(len, row[1])) + 8 * len(row[1])
        if size > _SAMPLE_CHARACTERS and len(first) >= 30:
            break
    return first


def _reader(lines: Iterable[str], dialect: Dialect, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_LINE))
    return csv.reader(
        lines,
        delimiter=dialect.separator,
        quoting=csv.QUOTE_NONE if dialect.quotes == "plain" else csv.QUOTE_MINIMAL,
        escapechar="\\" if dialect.quotes == "backslash" else None,
        skipinitialspace=dialect.spaced,
        strict=strict,
    )


def _without_hint(lines: Iterator[str]) -> Iterator[str]:
    for line in islice(lines, 1):
        yield "\n" if _EXCEL_HINT.fullmatch(line) else line
    yield from lines


def _asked_separator(request: Request) -> str | None:
    if "separator" not in request.dataset_args:
        return None
    names = {**SEPARATORS, "space": SPACES, "none": NONE}
    text = str(request.dataset_args["separator"])
    separator = names.get(text.lower(), "\t" if text == "\\t" else text)
    if len(separator) > 1 or separator in ('"', "\n", "\r"):
        raise UsageError(
            f"--dataset_args: separator={text} is not one character or a name for one. "
            + suggest(text, names)
        )
    return separator


def _likeliest_separator(start: list[str]) -> str:
    def regularity(separator: str) -> float:
        shares = [0.0]
        for quotes in ("csv", "plain") if separator == "\t" else ("csv",):
            cut = _reader(start, Dialect("", separator, quotes, spaced=True), strict=False)
            widths = Counter(len(cells) for cells in cut if "".join(cells).strip())
            if widths and widths[1] <= widths.total() / 2:
                shares.append(max(n for w, n in widths.items() if w > 1) / widths.total())
        return max(shares)

    scores = {separator: regularity(separator) for separator in SEPARATORS.values()}
    best = max(scores, key=scores.__getitem__)
    last = [line for line in start[1:] or start if line.strip()][-20:]
    words = [word for line in last for word in line.split()]
    if len(words) >= 1.5 * len(last) and sum(map(is_number, words)) > 0.6 * len(words):
        spaced_out = not any(word[-1] in ",;|" or word[0] in ",;|" for word in words)
        if not scores[best] or (best == "," and spaced_out):
            return SPACES
    return best if scores[best] else ","


def _is_spaced(start: list[str], separator: str) -> bool:
    if separator not in (",", ";", "|"):
        return False
    unquoted = re.sub(r'("[^"]*")+', '"', "".join(start))
    following = re.findall(re.escape(separator) + r'([^"\n])', unquoted)
    return following.count(" ") > 0.9 * len(following)


def _quoting(path: Path, dialect: Dialect) -> str:
    """Tab-separated files often have quotes that are only text. Every line is then a whole row."""
    if dialect.separator != "\t":
        return "csv"
    lines = (line for line in text_files.lines(path, dialect.encoding) if line.strip())
    tabs: Counter[int] = Counter()
    quoted = False
    for line in _without_hint(lines):
        if tabs or "\t" in line:  # A title has none.
            tabs[line.count("\t")] += 1
        quoted = quoted or '"' in line
    if not quoted or len(tabs) > 1:
        return "csv"
    try:
        widths = Counter(len(cells) - 1 for _, cells in rows(path, dialect) if len(cells) > 1)
    except UsageError:
        return "plain"
    return "csv" if widths == tabs else "plain"
