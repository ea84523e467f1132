"""The one pass over a table's rows, which checks them and writes its columns to the cache."""

import unicodedata
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

import numpy as np

from trainer.base.errors import UsageError

from . import naming, table_numbers, table_rows
from .cache import progress
from .column_files import ColumnWriter
from .labels import MAX_CLASSES
from .request import Layout, Request, listed
from .table_columns import Columns
from .table_header import Head, is_numeric
from .table_rows import Dialect, Row

_CELLS_A_BATCH, _CHARACTERS_A_BATCH = 1 << 15, 4 << 20
_SUMS = ("total", "totals", "grand_total", "subtotal", "sum", "average", "mean")


class Scan:
    """Writes `line`, `label`, and either `numbers` or a column for each input's position."""

    def __init__(
        self,
        path: Path,
        dialect: Dialect,
        head: Head,
        columns: Columns,
        request: Request,
        like: Layout | None,
    ) -> None:
        self.path, self.dialect, self.head, self.columns = path, dialect, head, columns
        self.dtype = request.choice("dtype", ("float32", "float64")) or "float32"
        if like and like.get("number_type"):
            self.dtype = like["number_type"]
        self.words: dict[str, int] | None = None
        self.spilled: list[int] = []
        self.repeated_headers = 0
        numeric = [i for i in columns.inputs if i not in columns.texts]
        if columns.label is not None:
            cells = head.cells(columns.label)
            if like and like.get("labels") == "value" and like.get("label_words"):
                self.words = {}
            elif request.choice("labels", ("classes", "regression")) == "classes":
                self.words = None if all(map(table_numbers.is_number, cells)) else {}
            elif not is_numeric(cells):
                self.words = {}
            numeric += [columns.label] * (self.words is None)
        marked = (
            (self._place(line, i), cells[i])
            for line, cells in head.body
            for i in numeric
            if "," in cells[i] or "." in cells[i]
        )
        self.decimal = request.choice("decimal", ("dot", "comma")) or table_numbers.decimal_mark(
            marked, dialect.separator
        )

    def write(self, writer: ColumnWriter) -> None:
        columns = self.columns
        for batch in self._batches():
            writer.add_rows("line", np.array([line for line, _ in batch], np.int64))
            if not columns.texts:
                writer.add_rows("numbers", self._numbers(batch, columns.inputs, self.dtype))
            for order, i in enumerate(columns.inputs if columns.texts else ()):
                if i in columns.texts:
                    writer.add_texts(str(order), [cells[i] for _, cells in batch])
                else:
                    writer.add_rows(str(order), self._numbers(batch, [i], self.dtype))
            if columns.label is not None:
                writer.add_rows("label", self._labels(batch, columns.label))

    def _batches(self) -> Iterator[list[Row]]:
        head, width, blank = self.head, self.head.width, self.columns.blank
        header, first = head.header and head.header[1], head.body[0][0]
        longest = max(sum(map(len, cells)) for _, cells in head.body)
        size = max(1, min(_CELLS_A_BATCH // width, _CHARACTERS_A_BATCH // (longest + 1)))
        batch: list[Row] = []
        every = table_rows.rows(self.path, self.dialect)
        for line, cells in progress(every, f"Reading {self.path.name}", unit=" rows"):
            if line < first:
                continue
            if cells == header:
                self.repeated_headers += 1
                continue
            if len(cells) != width:
                cells = self._fitted(line, cells)
            if blank and any(cells[i].strip() for i in blank):
                raise UsageError(
                    f"{self.path}, line {line:,} has a value in a column that is otherwise empty "
                    "and has no name. Move or remove it."
                )
            batch.append(last := (line, cells))
            if len(batch) == size:
                yield batch
                batch = []
        if batch:
            yield batch
        self._check_last(*last)

    def _check_last(self, line: int, cells: list[str]) -> None:
        word = next(cell for cell in cells if cell.strip()).strip()
        usual = any(word in row for number, row in self.head.body if number != line)
        if naming.key(word) in _SUMS and self.head.width > 1 and not usual:
            raise UsageError(
                f"{self.path}, line {line:,}: the last row, {word!r}, seems to sum up the others. "
                "Remove it or, if it is an example, move it up."
            )

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        """A row less its padding. Text that a spreadsheet cut at its separators is joined again."""
        width, count = self.head.width, len(cells)
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        if len(cells) == width:
            return cells
        if width < len(cells) <= self.head.padded_width and width - 1 in self.columns.texts:
            self.spilled.append(line)
            return [*cells[: width - 1], self.dialect.separator.join(cells[width - 1 :])]
        if count > width:
            remedy = f"Put quotes around cells that contain {self.dialect.separator!r}."
        else:
            remedy = "Complete or remove the line; a cell with a line break needs quotes."
        raise UsageError(
            f"{self.path}, line {line:,} has {count} cell{'s' * (count != 1)} "
            f"({listed([repr(cell[:24]) for cell in cells], 4)}), and the table has {width} "
            f"columns. {remedy}"
        )

    def _labels(self, batch: list[Row], column: int) -> np.ndarray:
        if self.words is None:
            values = self._numbers(batch, [column], "float64")[:, 0]
            if (huge := (np.abs(values) >= 2**53) & (np.abs(values) < 1e20)).any():
                raise UsageError(
                    f"{self._place(batch[huge.argmax()][0], column)}: the label has more digits "
                    "than a float holds. Shorten it, or start it with a letter."
                )
            return values
        words = self.words
        cells = (unicodedata.normalize("NFC", row[column].strip()) for _, row in batch)
        codes = np.array([words.setdefault(cell, len(words)) for cell in cells])
        if "" in words:
            place = self._place(batch[(codes == words[""]).argmax()][0], column)
            raise UsageError(f"{place}: the label is empty. Fill it in or remove the row.")
        if len(words) > MAX_CLASSES:
            raise UsageError(
                f"{self._place(batch[-1][0], column)}: the labels have over {MAX_CLASSES:,} "
                "classes, the limit. Name the right column with --label_column."
            )
        return codes

    def _numbers(self, batch: list[Row], columns: list[int], dtype: str) -> np.ndarray:
        pick = itemgetter(*columns)
        with np.errstate(over="ignore"):
            try:
                if self.decimal != "comma":
                    values = np.array([pick(cells) for _, cells in batch], np.float64).astype(dtype)
                    if np.isfinite(values).all():
                        return values.reshape(len(batch), len(columns))
            except ValueError:
                pass
        most = float(np.finfo(dtype).max)
        rows = [[self._number(line, cells[i], i, most) for i in columns] for line, cells in batch]
        return np.array(rows, dtype)

    def _number(self, line: int, cell: str, column: int, most: float) -> float:
        value = table_numbers.parse(cell, self.decimal or "dot")
        doubtful = self.decimal is None and "," in cell
        if value is not None and abs(value) <= most and not doubtful:
            return value
        place, shown = self._place(line, column), repr(cell.strip()[:40])
        if doubtful and table_numbers.is_number(cell):
            raise table_numbers.ambiguous(place, cell)
        if table_numbers.is_missing(cell):
            raise UsageError(
                f"{place}: the value is missing ({shown}). Fill it in or remove the row."
            )
        if value is not None:
            raise UsageError(
                f"{place}: {shown} is too large for its type. Scale the column down, or add "
                "--dataset_args=dtype=float64."
            )
        if table_numbers.is_number(cell):
            raise UsageError(
                f"{place}: {shown} does not have the decimal {self.decimal} of the numbers before "
                "it. Write them all in one way."
            )
        other = "labels=classes" if column == self.columns.label else "inputs=text"
        raise UsageError(
            f"{place}: {shown} is not a finite number. Correct it or, if the column is words, add "
            f"--dataset_args={other}."
        )

    def _place(self, line: int, column: int) -> str:
        return f"{self.path}, line {line:,}, column {self.columns.names[column]}"
