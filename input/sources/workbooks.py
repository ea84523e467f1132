"""Writes a sheet of an Excel workbook as CSV, so that it is read like any other table."""

import csv
import warnings
import zipfile
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from trainer.base.errors import UsageError

from . import naming
from .request import Request, listed
from .table_rows import SAMPLE_ROWS

_MOST_ROWS = 1 << 20  # Excel's own limit.
_MOST_GROWTH, _SMALL_BYTES = 100, 16 << 20  # Real sheets unpack to about ten times their size.


def sheet_as_csv(path: Path, request: Request, target: Path) -> str:
    """Gives the sheet's name."""
    with path.open("rb") as file, target.open("w", encoding="utf-8", newline="") as out:
        try:
            _check_size(path, file)
            sheets = _sheets(path, file)
            wanted = str(request.dataset_args.get("sheet") or _only_table(path, sheets))
            sheet = sheets[naming.find(wanted, sheets, "--dataset_args=sheet", path)]
            rows, writer, has_blanks = sheet.iter_rows(), csv.writer(out), False
            first = list(islice(rows, SAMPLE_ROWS))
            width = max(map(len, first), default=0)
            for row in islice(chain(first, rows), _MOST_ROWS):
                values = [cell.value for cell in row]
                has_blanks = has_blanks or (None in values and any(map(_is_blank, row)))
                writer.writerow(values and values + [None] * (width - len(values)))
            if next(rows, None) is not None:
                raise UsageError(
                    f"{path} has a cell below row {_MOST_ROWS:,}, which is Excel's limit. Remove "
                    "it, or save the table as CSV."
                )
            if has_blanks:
                _check_formulas(path, sheet, _sheets(path, file, formulas=True)[sheet.title])
        except (KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is a damaged workbook ({error}). Save it again.") from None
    return sheet.title


def _check_size(path: Path, file: BinaryIO) -> None:
    size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    if size > _SMALL_BYTES + _MOST_GROWTH * path.stat().st_size:
        raise UsageError(
            f"{path} unpacks to {size / 1e6:,.0f} MB, and the limit is {_MOST_GROWTH} times its "
            "size. Remove any huge cell, or save the table as CSV."
        )


def _sheets(path: Path, file: BinaryIO, formulas: bool = False) -> dict[str, Any]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # They are of styles and the like.
        book = openpyxl.load_workbook(file, read_only=True, data_only=not formulas)
    if not book.worksheets:
        raise UsageError(
            f"{path} has no sheet that can be read, as when it is saved as Strict Open XML. Save "
            "it as an ordinary Excel workbook, or as CSV."
        )
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some writers state them wrongly.
    return {sheet.title: sheet for sheet in book.worksheets}


def _is_blank(cell: Any) -> bool:
    """Whether the file has this cell, and no value for it. An empty text has another type."""
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")


def _check_formulas(path: Path, values: Any, formulas: Any) -> None:
    cells = (chain.from_iterable(sheet.iter_rows()) for sheet in (values, formulas))
    for cell, written in zip(*cells, strict=True):
        if written.data_type == "f" and _is_blank(cell):
            raise UsageError(
                f"{path}, sheet {values.title}, cell {cell.coordinate}: its formula was never "
                "calculated. Open the workbook in a spreadsheet program, and save it."
            )


def _only_table(path: Path, sheets: dict[str, Any]) -> str:
    """Passes over hidden sheets, and those with only some notes."""

    def is_table(sheet: Any) -> bool:
        rows = islice(sheet.iter_rows(values_only=True), 50)
        return sum(len(row) - row.count(None) > 1 for row in rows) > 1

    shown = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
    if len(found := [name for name in shown if is_table(sheets[name])] or shown[:1]) != 1:
        raise UsageError(
            f"{path} has tables in the sheets {listed(found)}. Choose one with "
            "--dataset_args=sheet=NAME."
        )
    return found[0]
