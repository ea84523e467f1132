"""Finds a delimited file's separator and quotes, by DuckDB wherever that loses no rows."""

import contextlib
import glob
import itertools
import re
from dataclasses import replace
from pathlib import Path

import duckdb

from trainer.base.errors import UsageError, suggest

from . import formats, text_files
from .request import Request
from .table_header import MOST_TITLE_ROWS
from .table_numbers import is_number
from .table_rows import NONE, QUOTES, SPACES, Delimited, connection, copied, start_of

# Where several fit equally the first wins, as commas are the likeliest to lie inside cells.
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ","}
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)


def opened(path: Path, encoding: str, request: Request, copy: Path) -> Delimited:
    """Writes the file to `copy`. What the request leaves open is found from its first lines."""
    blocks = (block for _, block in text_files.blocks(path, encoding))
    first, separator = next(blocks, b"\n"), _asked_separator(request)
    if hint := _EXCEL_HINT.match(first):
        first, separator = first[hint.end() :], hint[1].decode() if separator is None else separator
    start = start_of(first)
    if separator is None and _is_numbers_between_spaces(start):
        separator = SPACES
    quotes = request.choice("quotes", QUOTES)
    if separator not in (SPACES, NONE):
        copy.write_text("".join(start), "utf-8")
        separator, found = _sniffed(copy, separator)
        separator = separator or ("\t" if formats.suffix(path) == "tsv" else ",")
        quotes = quotes or found
    table = copied(str(path), itertools.chain([first], blocks), copy, separator, quotes or "csv")
    table = replace(table, spaced=_is_spaced(start, separator))
    is_open = table.has_quotes and "quotes" not in request.dataset_args
    if is_open and separator == "\t" and _has_quotes_as_text(table):
        return replace(table, quotes="plain")
    return table


def _sniffed(path: Path, separator: str | None) -> tuple[str | None, str]:
    """The separator, if there are several columns, and the quotes.

    Left to choose, DuckDB cuts `1,5;2,5` at its commas. So it is asked about each separator.
    """
    query = (
        "select Delimiter, Quote, SkipRows, len(Columns) from sniff_csv($1, delim=$2, "
        "ignore_errors=$3, all_varchar=true, comment='', header=false, hive_partitioning=false)"
    )
    text = path.read_text("utf-8")
    candidates = [each for each in (separator or SEPARATORS.values()) if each in text]
    with connection() as database:
        for has_flaws in (False, True):  # The second goes by the first line, so not past a title.
            found = []
            for each in candidates:
                with contextlib.suppress(duckdb.InvalidInputException):
                    found += database.execute(
                        query, [glob.escape(str(path)), each, has_flaws]
                    ).fetchall()
            if fitting := [row for row in found if row[3] > 1 and row[2] <= MOST_TITLE_ROWS]:
                best, quote, _, _ = min(fitting, key=lambda row: row[2])
                return best, "single" if quote == "'" and _needs_single(text, best) else "csv"
    return separator, "csv"


def _needs_single(text: str, separator: str) -> bool:
    """DuckDB takes `'` for the quote as soon as a few texts begin with an apostrophe."""
    rows = [line.split(separator) for line in text.split("\n") if separator in line]
    quoted = sum(any(cell.startswith("'") for cell in cells) for cells in rows)
    return 2 * quoted > len(rows) or len(set(map(len, rows))) > 1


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


def _is_numbers_between_spaces(start: list[str]) -> bool:
    """As `numpy.savetxt` writes them. DuckDB knows no runs of spaces."""
    last = (start[1:] or start)[-20:]
    words = [word for line in last for word in line.split()]
    if any("\t" in line for line in last) or any(word.strip(",;|") != word for word in words):
        return False
    return len(words) >= 1.5 * len(last) and sum(map(is_number, words)) > 0.6 * len(words)


def _is_spaced(start: list[str], separator: str) -> bool:
    if separator not in (",", ";", "|"):
        return False
    unquoted = re.sub(r'("[^"]*")+', '"', "".join(start))
    following = re.findall(re.escape(separator) + r'([^"\n])', unquoted)
    return following.count(" ") > max(0.9 * len(following), len(start) / 4)


def _has_quotes_as_text(table: Delimited) -> bool:
    """Whether each line of a tab-separated file is a whole row, which quotes would spoil.

    Many such files of texts have no quoting, and DuckDB would let a quote swallow their rows.
    """
    with table.path.open("rb") as file:
        tabs = (line.count(b"\t") for line in file if line.strip(b"\0 \t\n"))
        if len(set(itertools.dropwhile(lambda count: not count, tabs))) > 1:
            return False
    try:
        return sum(len(lines) for lines, _ in table.batches()) < table.lines
    except UsageError:
        return True
