"""Finds where a table starts, and whether its first row names its columns."""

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
_MOST_TITLE_ROWS = 30
_YES = ("true", "yes", "1")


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
    lenient = like is not None  # Doubt about a file of new rows is settled as no header.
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
        top = range(min(len(sample) - 1, _MOST_TITLE_ROWS))
        start = next((i for i in top if not _is_title(sample, i, usual)), len(top))
        has_header = _is_header(path, sample[start:], lenient) if asked is None else asked
    if lenient and not has_header and (usual < 3 or len(sample) < 10):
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
    notes = [f"the text above line {(header or body[0])[0]} is skipped as a title"] * (start > 0)
    return Head(path, header, body, width, padded_width, notes)


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether a column is meant as numbers. Its stray words are then errors, not text."""
    present = [cell for cell in cells[:200] if not is_missing(cell)]
    return 2 * sum(map(is_number, present)) > len(present)


def is_categorical(cells: Sequence[str]) -> bool:
    distinct = set(cells)
    return len(distinct) <= len(cells) / 2 and all(map(_could_be_name, distinct))


def _named_row(sample: list[Row], expected: set[str], usual: int) -> int | None:
    """The first row that has a column's usual name, where that is not simply a value."""
    for index, (_, cells) in enumerate(sample[:_MOST_TITLE_ROWS]):
        body = [other for _, other in sample[index + 1 :] if other != cells]
        named = [
            column
            for column, cell in enumerate(cells)
            if naming.key(cell) in expected and cell not in _column(body, column)
        ]
        fills = _filled(cells) > 1 or usual == 1 or not cells[0].strip()
        if named and fills and (usual > 1 or index == 0) and not _votes(cells, body)[2]:
            above = (other for _, other in sample[:index] if len(other) == usual)
            if not any(_fits(other, body) for other in above):
                return index
    return None


def _is_title(sample: list[Row], index: int, usual: int) -> bool:
    cells, body = sample[index][1], [other for _, other in sample[index + 1 :]]
    if cells[0].startswith("#") and len(cells) != usual:
        return True
    typical = max(map(_filled, body))
    short = _filled(cells) < typical and len(cells) < usual
    lone = _filled(cells) == 1 < typical and bool(cells[0].strip())
    if not (short or lone) or _fits(cells, body):
        return False
    # With no header under it, a line of several cells may be a broken row of data.
    below = (i for i in range(index + 1, len(sample) - 1) if len(sample[i][1]) == usual)
    first = next(below, len(sample) - 1)
    return lone or not _fits(sample[first][1], [other for _, other in sample[first + 1 :]])


def _is_header(path: str, rows: list[Row], lenient: bool) -> bool:
    (line, cells), body = rows[0], [other for _, other in rows[1:] if other != rows[0][1]]
    words, numbers, recurring, novel = _votes(cells, body)
    counted = [cell.strip() for cell in cells if is_number(cell)]
    # pandas calls unnamed columns 0, 1, 2...
    counts = len(counted) > 1 and counted == [str(number) for number in range(len(counted))]
    if counts and not recurring:
        whole_numbers = all(cell.strip().isdecimal() for other in body for cell in other)
        if not whole_numbers or len(counted) > 5:
            return True
    elif words and words >= numbers and not recurring:
        return True
    elif not words:
        if numbers or recurring or not all(map(_could_be_name, cells)):
            return False
        if novel and (not lenient or (len(cells) > 1 and len(body) >= 10)):
            return True
        if lenient:
            return False
    shown = listed([cell[:20] for cell in cells], 4)
    raise UsageError(
        f"{path}, line {line}: it is not clear whether {shown} are the columns' names or data. "
        "Say so with --dataset_args=header=true or header=false."
    )


def _fits(cells: list[str], body: list[list[str]]) -> bool:
    words, numbers, recurring, _ = _votes(cells, body)
    return bool(recurring or (numbers and not words))


def _votes(cells: list[str], body: list[list[str]]) -> tuple[int, int, int, int]:
    """Counts words over numbers, numbers over numbers, known categories and new ones."""
    words = numbers = recurring = novel = 0
    for index, cell in enumerate(cell.strip() for cell in cells[:100]):
        column = _column(body, index)
        if is_missing(cell) or not column:
            continue
        if is_numeric(column[:30]):
            numbers += is_number(cell)
            words += not is_number(cell)
        elif cell in column:
            recurring += 1
        elif is_categorical(column):
            novel += 1
    return words, numbers, recurring, novel


def _column(body: list[list[str]], index: int) -> list[str]:
    return [cells[index].strip() for cells in body if len(cells) > index]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _could_be_name(cell: str) -> bool:
    return len(cell) <= 48 and len(cell.split()) <= 4
