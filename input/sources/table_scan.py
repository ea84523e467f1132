"""The one pass over a table's rows, which checks them and writes its columns to the cache."""

import contextlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.base.errors import UsageError

from . import gap_words, labels, naming, table_columns, table_numbers
from .cache import progress
from .column_files import ColumnWriter
from .request import Layout, Request, listed, notify
from .table_formats import Opened, cells_of
from .table_header import Head, is_numeric
from .table_rows import Batch, wrong_width

_SUMS = ("total", "totals", "grand_total", "subtotal", "sum", "average", "mean")
_FLOAT32_WHOLE = 2**24  # Above it, float32 lacks some whole numbers.


def scan(
    sources: Sequence[Any],
    opened: Callable[[Any, Layout | None], Opened],
    request: Request,
    like: Layout | None,
    folder: Path,
) -> dict[str, Any]:
    """Writes the tables of a split end to end. Gives, as JSON, what is needed to open them.

    The columns are `line`, the float64 matrix `numbers`, `text:NAME` and `label:POSITION`.
    """
    entry: dict[str, Any] = {"notes": [], "places": [], "ends": [], "gap": ""}
    codes: dict[int, dict[str, int]] = defaultdict(dict)
    first = None
    with ColumnWriter(folder) as writer:
        for source in sources:
            head, pieces = opened(source, like)
            table = _Scan(head, request, like, codes)
            table.write(progress(pieces, f"Reading {head.name}", unit=" blocks"), writer)
            entry["notes"] += table.notes()
            entry["places"].append(f"{head.name}, {head.unit}")
            entry["ends"].append(writer.written["line"]["shape"][0])
            entry["gap"] = entry["gap"] or table.gap
            first = first or table
            like = first.layout() if like is None else like
            if table.kinds() != first.kinds():
                for note in entry["notes"]:  # They say what differs.
                    notify(note)
                raise UsageError(
                    f"{head.place(head.body[0][0])}: the columns are not of the same kinds as in "
                    f"{first.head.name}. Narrow the pattern, or make the files alike."
                )
    assert first
    names, used = first.columns.names, [] if first.label_gap else first.columns.labels
    entry["words"] = {names[i]: list(first.words[i]) if i in first.words else None for i in used}
    entry["inputs"] = list(first.inputs.values())
    return entry | {"columns": writer.written, "layout": first.layout()}


class _Scan:
    """One table. `codes` numbers the words of each label column, across the tables of a split."""

    def __init__(
        self, head: Head, request: Request, like: Layout | None, codes: dict[int, dict[str, int]]
    ) -> None:
        self.head, self._like = head, like
        self.columns = columns = table_columns.choose(head, request, like)
        trained = (like or {}).get("columns", ())
        if len(trained) != len(columns.inputs):
            trained = [columns.names[i] for i in columns.inputs]
        self.inputs = dict(zip(columns.inputs, trained, strict=True))  # Named as in training.
        self.asked_type = (like or {}).get("number_type")
        self.asked_type = self.asked_type or request.choice("dtype", ("float32", "float64"))
        self._skips = request.choice("unlabelled", ("skip", "refuse")) == "skip"
        self.counts: Counter[str] = Counter()
        self.spilled: list[int] = []
        self.gap = self.label_gap = self.rounded = ""  # The first of each, with its place.
        self.words: dict[int, dict[str, int]] = {}
        self._no_label: dict[int, set[str]] = {}
        for order, column in enumerate(columns.labels):
            cells, own = head.cells(column), labels.of_column(like, columns.names[column])
            declared = request.choice("labels", ("classes", "regression")) == "classes"
            is_words = not all(map(table_numbers.is_number, cells)) and declared
            if is_words or not is_numeric(cells) or own.get("label_words"):
                self.words[column] = codes[order]
            gaps = set() if declared else gap_words.words_for_gaps(cells)
            self._no_label[column] = {"", *gaps} - set(own.get("class_names", ()))
        marked = (
            (self._place(line, i), cells[i])
            for line, cells in head.body
            for i in (*columns.numbers, *(i for i in columns.labels if i not in self.words))
            if "," in cells[i] or "." in cells[i]
        )
        self.decimal = request.choice("decimal", ("dot", "comma")) or table_numbers.decimal_mark(
            marked, head.separator
        )

    def write(self, pieces: Iterable[Batch], writer: ColumnWriter) -> None:
        columns, last, count = self.columns, None, 0
        for last in filter(None, map(self._examples, pieces)):
            lines, cells = last
            targets = {i: self._labels(lines, cells, i) for i in columns.labels}
            if self._skips and targets:
                keep = ~np.isnan([*targets.values()]).any(axis=0)
                self.counts["rows without a label"] += int((~keep).sum())
                targets = {i: values[keep] for i, values in targets.items()}
                lines, cells = lines[keep], [column.filter(keep) for column in cells]
            count += len(lines)
            writer.add_rows("line", lines.astype(np.int64))
            if columns.numbers:
                writer.add_rows("numbers", self._inputs(lines, cells))
            for i in columns.texts:
                if cells[i].null_count and not columns.as_features:
                    place = self._place(lines[pc.index(cells[i].is_null(), True).as_py()], i)
                    raise UsageError(
                        f'{place}: the text is null. Remove the row, or put "" there if an empty '
                        "text is meant. For categories, add --table_inputs=features."
                    )
                writer.add_texts(f"text:{self.inputs[i]}", self._text(cells, i))
            for order, (i, values) in enumerate(targets.items()):
                coded = np.nan_to_num(values).astype(np.int64) if i in self.words else values
                writer.add_rows(f"label:{order}", coded)
        if last is None or not count:
            raise UsageError(f"{self.head.name} has no examples. Check the file.")
        self._check_last(int(last[0][-1]), [str(column[-1].as_py() or "") for column in last[1]])

    def kinds(self) -> Any:
        """What the tables of one split must have in common."""
        columns = self.columns
        are_words = [] if self.label_gap else [i in self.words for i in columns.labels]
        return [self.inputs[i] for i in columns.texts], len(columns.numbers), are_words

    def layout(self) -> Layout:
        columns, names = self.columns, self.columns.names
        targets = {names[i]: {"label_words": i in self.words} for i in columns.labels}
        return {
            "format": "table",
            "header": self.head.header is not None,
            "names": names,
            "columns": [names[i] for i in columns.inputs],
            "texts": [names[i] for i in columns.texts],
            "as_features": columns.as_features,
            "label": list(targets) if len(targets) > 1 else next(iter(targets), None),
            "label_words": bool(self.words),
            "number_type": self.asked_type or ("float64" if self.rounded else "float32"),
        } | ({"label_columns": targets} if len(targets) > 1 else {})

    def notes(self) -> list[str]:
        """What was chosen, left out or changed."""
        head, columns, like, names = self.head, self.columns, self._like, self.columns.names
        notes = [f"{what} are skipped ({count:,})" for what, count in self.counts.items() if count]
        header = f"header on line {head.header[0]}; " if head.header else "no header; "
        chosen = f"{'' if head.types else header}inputs: {listed([names[i] for i in self.inputs])}"
        if like is None:
            unused = [
                n for i, n in enumerate(names) if not (i in self.inputs or i in columns.labels)
            ]
            chosen += f"; label: {', '.join(names[i] for i in columns.labels) or 'none'}"
            if unused:
                chosen += f"; not used: {listed(unused)}"
        if like is None or (head.header and not like.get("header")):
            notes.insert(0, chosen)
        if self.spilled:
            notes.append(
                f"{len(self.spilled):,} rows run on into unnamed columns, and are joined again "
                f"(lines {listed(self.spilled, 3)})"
            )
        notes = [f"{head.name}: {note}." for note in (*notes, *head.notes)]
        if self.rounded and not (columns.as_features or self.gap) and like is None:
            notes.append(
                f"{self.rounded}, so the model gets it rounded unless the run has "
                "--precision=float64 or --table_inputs=features."
            )
        if self.label_gap:
            notes.append(f"{self.label_gap}, so the labels are not used.")
        return notes

    def _examples(self, batch: Batch) -> Batch | None:
        """A delimited file's rows, less titles, padding, empty rows and repeats of the header."""
        head, (lines, cells) = self.head, batch
        if head.types:
            return batch
        if first := int(np.searchsorted(lines, head.body[0][0])):
            lines, cells = lines[first:], [column[first:] for column in cells]
        unnamed = [*(cells[i] for i in self.columns.blank), *cells[head.width :]]
        if cells[head.width - 1].null_count or any(_are_blank(c).false_count for c in unnamed):
            rows = [row for row in cells_of((lines, cells), slice(None)) if "".join(row[1]).strip()]
            fitted = zip(*(self._fit(*row) for row in rows), strict=True)
            lines, cells = np.array([line for line, _ in rows]), [*map(pa.array, fitted)]
        if not len(lines):
            return None
        cells = cells[: head.width]
        header = head.header[1][: head.width] if head.header else []
        repeats = _rows_where(map(pc.equal, cells, header))
        self.counts["repeats of the header"] += len(repeats)
        if dropped := [*repeats, *_rows_where(map(_are_blank, cells))]:
            keep = np.delete(np.arange(len(lines)), dropped)
            lines, cells = lines[keep], [column.take(keep) for column in cells]
        return (lines, cells) if len(lines) else None

    def _fit(self, line: int, cells: list[str]) -> list[str]:
        """A row less its padding. Text that was cut at separators is joined again."""
        head, width, written = self.head, self.head.width, list(cells)
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        if width < len(cells) <= head.padded_width and width - 1 in self.columns.texts:
            self.spilled.append(line)
            cells[width - 1 :] = [head.separator.join(cells[width - 1 :])]
        if len(cells) == width:
            if any(cells[i].strip() for i in self.columns.blank):
                raise UsageError(
                    f"{head.place(line)} has a value in a column that is otherwise empty and has "
                    "no name. Move or remove it."
                )
            return cells
        raise wrong_width(head.place(line), written, head.separator, width)

    def _check_last(self, line: int, cells: list[str]) -> None:
        word = next((cell for cell in cells if cell.strip()), "").strip()
        usual = any(word in row for number, row in self.head.body if number != line)
        if naming.key(word) in _SUMS and self.head.width > 1 and not usual:
            raise UsageError(
                f"{self.head.place(line)}: the last row, {word!r}, seems to sum up "
                "the others. Remove it or, if it is an example, move it up."
            )

    def _inputs(self, lines: np.ndarray, cells: list[Any]) -> np.ndarray:
        columns = self.columns.numbers
        values = self._numbers(lines, cells, columns)

        def first(mask: np.ndarray) -> tuple[str, str]:
            row, column = np.unravel_index(mask.argmax(), mask.shape)
            cell = self._text(cells, columns[column])[row].as_py().strip()
            return self._place(lines[row], columns[column]), cell

        if not self.gap and (gaps := np.isnan(values)).any():
            self.gap = "{}: the value is missing ({!r})".format(*first(gaps))
        sizes = np.abs(values)
        if self.asked_type != "float64" and (sizes > _FLOAT32_WHOLE).any():
            if (huge := sizes > np.finfo(np.float32).max).any():
                raise UsageError(
                    "{}: {!r} is too large for its type. Scale the column down, or add "
                    "--dataset_args=dtype=float64.".format(*first(huge))
                )
            changed = (values % 1 == 0) & (sizes < 2**53) & (values.astype(np.float32) != values)
            if changed.any() and not self.rounded:
                self.rounded = "{}: float32 cannot hold {}".format(*first(changed))
        return values

    def _labels(self, lines: np.ndarray, cells: list[Any], column: int) -> np.ndarray:
        """Numbers, or positions among the column's words. A gap is NaN."""
        if (words := self.words.get(column)) is None:
            values = self._numbers(lines, cells, [column])[:, 0]
            if (huge := (np.abs(values) >= 2**53) & (np.abs(values) < 1e20)).any():
                raise UsageError(
                    f"{self._place(lines[huge.argmax()], column)}: the label has more digits "
                    "than a float holds. Shorten it, or start it with a letter."
                )
        else:
            coded, gaps = self._text(cells, column).dictionary_encode(), self._no_label[column]
            found = (unicodedata.normalize("NFC", w.strip()) for w in coded.dictionary.to_pylist())
            codes = [np.nan if w in gaps else words.setdefault(w, len(words)) for w in found]
            values = np.array(codes, np.float64)[coded.indices.to_numpy()]
            if len(words) > labels.MAX_CLASSES:
                raise UsageError(
                    f"{self._place(lines[-1], column)}: the labels have over {labels.MAX_CLASSES:,}"
                    " classes, the limit. Name the right column with --label_column."
                )
        if np.isnan(values).any() and not (self._skips or self.label_gap):
            row = int(np.isnan(values).argmax())
            cell = self._text(cells, column)[row].as_py().strip()
            self.label_gap = f"{self._place(lines[row], column)}: the value is missing ({cell!r})"
            if self._like is None:
                remedy = "Fill it in, or leave such rows out with --dataset_args=unlabelled=skip."
                if cell and words:
                    remedy += " If it is a class, add --dataset_args=labels=classes."
                raise UsageError(f"{self.label_gap}. {remedy}")
        return values

    def _numbers(self, lines: np.ndarray, cells: list[Any], columns: list[int]) -> np.ndarray:
        """A row for each line, with NaN for a gap. All columns of text are converted at once."""
        values = np.empty((len(columns), len(lines)))
        written = []
        for order, i in enumerate(columns):
            if pa.types.is_integer(cells[i].type) or pa.types.is_floating(cells[i].type):
                values[order] = cells[i].to_numpy(zero_copy_only=False)
            else:
                written.append(order)
        if written:
            texts = pa.concat_arrays([self._text(cells, columns[order]) for order in written])
            values[written] = self._parsed(texts).reshape(len(written), len(lines))
        if (wrong := np.isinf(values.T)).any():
            row, order = divmod(int(wrong.argmax()), len(columns))
            cell = self._text(cells, columns[order])[row].as_py()
            place = self._place(lines[row], columns[order])
            remedy = f"categories={self.columns.names[columns[order]]}"
            remedy = "labels=classes" if columns[order] in self.columns.labels else remedy
            raise table_numbers.not_a_number(place, cell, self.decimal, remedy)
        return values.T

    def _parsed(self, texts: Any) -> np.ndarray:
        """What is no number comes out infinite."""
        if self.decimal != "comma":
            with contextlib.suppress(pa.ArrowInvalid):
                return texts.cast(pa.float64()).to_numpy()
            texts = pc.ascii_trim_whitespace(texts)
            gaps = pc.is_in(pc.ascii_lower(texts), pa.array(table_numbers.MISSING))
            with contextlib.suppress(pa.ArrowInvalid):
                return pc.if_else(gaps, "nan", texts).cast(pa.float64()).to_numpy()
        coded = texts.dictionary_encode()
        values = [table_numbers.value(cell, self.decimal) for cell in coded.dictionary.to_pylist()]
        return np.array(values, np.float64)[coded.indices.to_numpy()]

    def _text(self, cells: list[Any], column: int) -> Any:
        if cells[column].type == pa.string() and not cells[column].null_count:
            return cells[column]
        try:
            return cells[column].cast(pa.string()).fill_null("")
        except pa.ArrowException:
            raise UsageError(
                f"{self.head.name}: the column {self.columns.names[column]} holds "
                f"{cells[column].type}, not one number, date or text a row. Name the others with "
                "--input_columns."
            ) from None

    def _place(self, line: int, column: int) -> str:
        return f"{self.head.place(line)}, column {self.columns.names[column]}"


def _are_blank(column: Any) -> Any:
    return pc.equal(pc.utf8_trim_whitespace(column), "")


def _rows_where(masks: Iterable[Any]) -> list[int]:
    """The rows in which every column's mask holds. The first few columns rule out nearly all."""
    found = None
    for found in accumulate(masks, pc.and_):
        if not found.true_count:
            break
    return [] if found is None else pc.indices_nonzero(found).to_pylist()
