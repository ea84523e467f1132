"""Finds where a table starts, and whether its first row names its columns.

DuckDB takes the first row of any file of texts for a header, and so would lose an example. What
decides here is what a run knows: the names of its label and inputs, and that classes recur.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trainer.base.errors import UsageError

from . import naming
from .request import Layout, Request, listed
from .table_numbers import is_missing, is_number
from .table_rows import Row

TEXT_NAMES = (
    ("text", "question_text", "comment_text", "sentence", "message", "review"),
    ("question", "comment", "tweet", "content", "body", "sms", "document"),
)
_USUAL = {name for tier in (*naming.LABEL_NAMES, *TEXT_NAMES, naming.ID_NAMES) for name in tier}
_YES = ("true", "yes", "1")
MOST_TITLE_ROWS, _COLUMNS_COMPARED = 30, 100


@dataclass(frozen=True)
class Head:
    """How a table starts. `body` is the first rows of data, cut or padded to `width`."""

    name: str  # What messages call the table.
    header: Row | None
    body: list[Row]
    width: int
    padded_width: int  # With the unnamed columns at the end.
    notes: list[str] = field(default_factory=list)
    separator: str = ","
    types: Sequence[str] = ()  # Of the columns, in a format that has them.

    @property
    def unit(self) -> str:
        return "row" if self.types else "line"

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line:,}"

    @cached_property
    def words(self) -> set[int]:
        """The columns that are not meant as numbers."""
        return {i for i in range(self.width) if not is_numeric(self.cells(i))}

    def cells(self, column: int) -> list[str]:
        return [cells[column].strip() for _, cells in self.body]


def find(path: str, sample: list[Row], request: Request, like: Layout | None) -> Head:
    said = request.choice("header", (*_YES, "false", "no", "0"))
    asked = None if said is None else said in _YES
    if not sample:
        raise UsageError(f"{path} has no rows. Check the path and the file.")
    names = [*request.input_columns, *(like or {}).get("names", ())]
    names += [] if request.unlabelled else (request.label_column or "").split(",")
    expected = {naming.key(name) for name in names if name and not name.isdecimal()}
    usual = Counter(len(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
    named = (_named_row(sample, each, usual) for each in (expected, _USUAL) if asked is not False)
    start = next((row for row in named if row is not None), None)
    has_header = start is not None
    if start is None:
        top = range(min(len(sample) - 1, MOST_TITLE_ROWS))
        start = next((i for i in top if not _is_title(sample[i:], usual)), len(top))
        has_header = _is_header(path, sample[start:], like is not None) if asked is None else asked
    if like is not None and not has_header and (usual < 3 or len(sample) < 10):
        start = 0  # A few new rows say too little to tell a title from an example.
    header = sample[start] if has_header else None
    body = [row for row in sample[start + has_header :] if not header or row[1] != header[1]]
    if not body:
        raise UsageError(f"{path} has a header and no rows under it. Check the file.")
    # Spreadsheets pad every row to the widest; those last columns have no name and little else.
    width = padded_width = len(header[1]) if header else usual
    while width > 1 and not (header and header[1][width - 1].strip()):
        if sum(len(c) >= width and bool(c[width - 1].strip()) for _, c in body) > len(body) / 5:
            break
        width -= 1
    body = [(line, (cells + [""] * width)[:width]) for line, cells in body]
    notes = [f"the text above line {(header or body[0])[0]} is skipped as a title"] if start else []
    return Head(path, header, body, width, padded_width, notes)


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether a column is meant as numbers. Its stray words are then errors, not text."""
    present = [cell for cell in cells[:200] if not is_missing(cell)]
    return 2 * sum(map(is_number, present)) > len(present)


def is_categorical(cells: Sequence[str]) -> bool:
    distinct = set(cells)
    return len(distinct) <= len(cells) / 2 and all(map(_could_be_name, distinct))


def _named_row(sample: list[Row], names: set[str], usual: int) -> int | None:
    """The first row that has one of these names, if no example comes before it."""
    for index, (_, cells) in enumerate(sample[: MOST_TITLE_ROWS if usual > 1 else 1]):
        rows = sample[index:]
        if names.isdisjoint(map(naming.key, cells)):
            if len(cells) == usual and _is_example(rows):
                return None
        elif not _is_title(rows, usual) and not _has_class(rows):
            return index
    return None


def _is_title(rows: list[Row], usual: int) -> bool:
    """Whether the first row is a comment, a lone cell, or a short row above a header."""
    first, *others = cells = rows[0][1]
    if first.startswith("#") and len(cells) != usual:
        return True
    is_lone = usual > 1 and first.strip() and not "".join(others).strip()
    is_above_header = len(cells) < usual and not _is_example(rows[1:])
    return bool(is_lone or is_above_header) and not _is_example(rows)


def _is_header(path: str, rows: list[Row], is_new: bool) -> bool:
    """For a first row with no known name. Doubt about a file of new rows means no header."""
    (line, cells), numbers = rows[0], _over_numbers(rows)
    numbered = [cell.strip() for cell in cells if is_number(cell)]
    if _has_class(rows):
        if all(numbers):
            return False
    elif len(numbered) > 1 and numbered == [*map(str, range(len(numbered)))]:  # As pandas names.
        if len(numbered) > 5 or not all(c.strip().isdecimal() for _, row in rows for c in row):
            return True
    elif numbers:
        if all(numbers) or 2 * sum(numbers) <= len(numbers):
            return not all(numbers)
    elif not all(map(_could_be_name, cells)) or (is_new and (len(cells) < 2 or len(rows) <= 10)):
        return False
    elif any(other == cells for _, other in rows[1:]):
        pass  # Headers recur in joined files, and so do examples.
    elif (has_classes := any(is_categorical(column) for _, column in _columns(rows))) or is_new:
        return has_classes
    shown = listed([cell[:20] for cell in cells], 4)
    raise UsageError(
        f"{path}, line {line}: it is not clear whether {shown} are the columns' names or data. "
        "Say so with --dataset_args=header=true or header=false."
    )


def _is_example(rows: list[Row]) -> bool:
    """Whether the first row is like those below it."""
    numbers = _over_numbers(rows)
    return _has_class(rows) or (bool(numbers) and all(numbers))


def _has_class(rows: list[Row]) -> bool:
    """Whether a word of the first row recurs in its column."""
    return any(cell in column and not is_numeric(column[:30]) for cell, column in _columns(rows))


def _over_numbers(rows: list[Row]) -> list[bool]:
    """For each column of numbers, whether the first row has one there too."""
    return [is_number(cell) for cell, column in _columns(rows) if is_numeric(column[:30])]


def _columns(rows: list[Row]) -> list[tuple[str, list[str]]]:
    """Each cell of the first row that is no gap, with those below it."""
    first, body = rows[0][1], [cells for _, cells in rows[1:] if cells != rows[0][1]]
    pairs = (
        (cell.strip(), [cells[index].strip() for cells in body if len(cells) > index])
        for index, cell in enumerate(first[:_COLUMNS_COMPARED])
    )
    return [(cell, column) for cell, column in pairs if column and not is_missing(cell)]


def _could_be_name(cell: str) -> bool:
    return len(cell) <= 48 and len(cell.split()) <= 4
