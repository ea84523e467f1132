"""Finds a delimited file's separator and quoting, and cuts it into cells.

pyarrow parses the file, a block at a time. It lets an unclosed quote swallow rows, counts rows and
not lines, and takes one width only, so the `csv` module cuts the first rows and irregular blocks.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError, suggest

from . import text_files
from .request import Request
from .table_numbers import is_number

# Where several fit equally the first wins, as commas are the likeliest to lie inside cells.
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ","}
SPACES, NONE = " ", ""
SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 2 << 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
# A cell that starts with a quote, and does not end with the closing one before the next tab.
_ODDLY_QUOTED = re.compile(rb'"(?<=[\t\n]")(?![^"\t\n]*(""[^"\t\n]*)*"[\t\n])')

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.
Batch = tuple[np.ndarray, list[Any]]  # Each row's line, and an Arrow array for each column.


@dataclass(frozen=True)
class Dialect:
    encoding: str
    separator: str
    quotes: str = "csv"
    spaced: bool = False  # A space follows every separator.


def sniff(path: Path, request: Request) -> Dialect:
    encoding = text_files.encoding_of(path, request.dataset_args.get("encoding"))
    start = _lines(next(text_files.blocks(path, encoding), (1, b"\n"))[1])[:300]
    hint = _EXCEL_HINT.fullmatch(start[0])
    separator = _asked_separator(request)
    if separator is None:
        separator = hint[1] if hint else _likeliest_separator(start)
    dialect = Dialect(encoding, separator, spaced=_is_spaced(start[bool(hint) :], separator))
    quotes = request.choice("quotes", ("csv", "single", "plain", "backslash"))
    return replace(dialect, quotes=quotes or _quoting(path, dialect))


def sample(path: Path, dialect: Dialect) -> list[Row]:
    """The first rows that are not empty, which show the header and the types of the columns."""
    first, size = [], 0
    for row in islice(chain.from_iterable(pieces(path, dialect)), SAMPLE_ROWS):
        first.append(row)
        size += sum(map(len, row[1])) + 8 * len(row[1])
        if size > _SAMPLE_CHARACTERS and len(first) >= 30:
            break
    return first


def pieces(path: Path, dialect: Dialect, first: int = 1, width: int = 0) -> Iterator[Any]:
    """From the line `first` on, a batch for each block whose rows have `width` cells, else rows."""
    open_row, problem = b"", None
    size = max(1 << 20, width << 10)  # Each block costs some time for each column.
    for number, block in text_files.blocks(path, dialect.encoding, size):
        if number < first:
            number, block = first, block.split(b"\n", first - number)[-1]
        number, block, open_row = number - open_row.count(b"\n"), open_row + block, b""
        if width and (batch := _parsed(block, number, dialect, width)):
            yield batch
            continue
        lines, rows, done = _lines(block), [], 0
        if number == 1 and _EXCEL_HINT.fullmatch(lines[0]):
            lines[0] = "\n"
        reader = _reader(lines, dialect, strict=True)
        try:
            for cells in reader:
                if "".join(cells).strip():
                    rows.append((number + done, cells))
                done = getattr(reader, "line_num", done + 1)
        except csv.Error as error:
            problem = UsageError(
                f"{path}, line {number + done:,}: a quoted cell does not end where it should "
                f'({error}). Write a quote inside a cell as "". If quotes are ordinary text in '
                'this file, add --dataset_args=quotes=plain; if they are written \\", '
                "quotes=backslash."
            )
            if reader.line_num < len(lines):
                raise problem from None
            open_row = "".join(lines[done:]).encode()  # It may end in the next block.
        yield rows
    if open_row and problem:
        raise problem


def _parsed(block: bytes, number: int, dialect: Dialect, width: int) -> Batch | None:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    separator, quoted = dialect.separator, dialect.quotes != "plain" and b'"' in block
    if separator in (SPACES, NONE) or not separator.isascii():
        return None
    if dialect.quotes in ("single", "backslash"):
        return None
    if quoted and (dialect.spaced or not _is_well_quoted(block, separator)):
        return None
    names = [str(column) for column in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    heights = np.ones(len(table), np.int64)
    if quoted and len(table) != text_files.count_lines(block):
        heights += sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
    if dialect.spaced:
        columns = [pc.ascii_ltrim(column, " ") for column in columns]
    return number + np.cumsum(heights) - heights, columns


def _is_well_quoted(block: bytes, separator: str) -> bool:
    """Whether each quote starts a cell, ends one or is doubled."""
    codes = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    outside = np.concatenate([codes[quotes[0::2] - 1], codes[quotes[1::2] + 1]])
    return len(quotes) % 2 == 0 and not outside.tobytes().translate(
        None, f'{separator}"\n'.encode()
    )


def _lines(block: bytes) -> list[str]:
    return [line.decode() for line in block.splitlines(keepends=True)]


def _reader(lines: Iterable[str], dialect: Dialect, strict: bool) -> Any:
    if dialect.separator == SPACES:
        return (line.removeprefix("# ").split() for line in lines)
    if dialect.separator == NONE:
        return ([line[:-1]] for line in lines)
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_LINE))
    return csv.reader(
        lines,
        delimiter=dialect.separator,
        quoting=csv.QUOTE_NONE if dialect.quotes == "plain" else csv.QUOTE_MINIMAL,
        quotechar="'" if dialect.quotes == "single" else '"',
        escapechar="\\" if dialect.quotes == "backslash" else None,
        skipinitialspace=dialect.spaced,
        strict=strict,
    )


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

    def blocks() -> Iterator[bytes]:
        return (block for _, block in text_files.blocks(path, dialect.encoding))

    if dialect.separator != "\t" or not any(
        b'"' in block and _ODDLY_QUOTED.search(b"\n" + block) for block in blocks()
    ):
        return "csv"
    lines = (line for block in blocks() for line in _lines(block) if line.strip())
    tabs = (line.count("\t") for line in lines if not _EXCEL_HINT.fullmatch(line))
    return "plain" if len(set(dropwhile(lambda count: not count, tabs))) <= 1 else "csv"
