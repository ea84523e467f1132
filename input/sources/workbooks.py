"""Has calamine read a sheet of an Excel workbook, and gives it as CSV, like any other table."""

import csv
import datetime
import io
import itertools
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import python_calamine as calamine

from trainer.base.errors import UsageError

from . import naming, packed
from .request import Request, listed

_MOST_ROWS = 1 << 20  # Excel's own limit.
_MOST_GROWTH, _SMALL_BYTES = 100, 16 << 20  # Real sheets unpack to about ten times their size.
_ROWS_A_BLOCK = 4096
_PLACE = re.compile(rb"""\br=["']([A-Za-z]*)(\d+)["']""")
# A formula that is followed by no value, unless that is an empty text.
_UNCALCULATED = re.compile(
    rb'<(?:\w+:)?c\b(?![^>]*t="str")([^>]*)><(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)'
    rb"(?!<(?:\w+:)?v>[^<])"
)
_ERROR = re.compile(rb'<(?:\w+:)?c\b([^>]*t="e"[^>]*)(?<!/)>.*?<(?:\w+:)?v>([^<]*)')


class _Survey(NamedTuple):
    """The cells of a sheet that calamine would give as empty."""

    uncalculated: list[str]  # The places of formulas that have no value.
    errors: dict[int, dict[int, str]]  # Such as #DIV/0!, by row and column from 1.


def sheet_as_csv(path: Path, request: Request) -> tuple[str, Iterator[bytes]]:
    """The sheet's name, and blocks of its lines in UTF-8."""
    try:
        with packed.reporting_damage(path), zipfile.ZipFile(path) as archive:
            _check_size(path, archive)
            surveys = {n: _survey(path, archive, m) for n, m in _members(archive).items()}
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        wanted = str(request.dataset_args.get("sheet") or _only_table(path, book))
        name = naming.find(wanted, book.sheet_names, "--dataset_args=sheet", path)
        sheet, survey = book.get_sheet_by_name(name, load_merged_cells=False), surveys[name]
    except (KeyError, SyntaxError, calamine.CalamineError) as error:
        raise UsageError(f"{path} is a damaged workbook ({error}). Save it again.") from None
    if survey.uncalculated:
        raise UsageError(
            f"{path}, sheet {name}, cell {survey.uncalculated[0]}: its formula was never "
            "calculated, so the file has no value for it. Open the workbook in a spreadsheet, and "
            "save it."
        )
    return name, _blocks(sheet, survey.errors)


def _blocks(sheet: Any, errors: dict[int, dict[int, str]]) -> Iterator[bytes]:
    def cells(number: int, row: list[Any]) -> list[Any]:
        found = [""] * (sheet.end[1] + 1 - len(row)) + [*map(_written, row)]
        for column, error in errors.get(number, {}).items():
            found[column - 1] = error
        return found

    rows = itertools.starmap(cells, enumerate(sheet.iter_rows() if sheet.height else (), 1))
    while some := list(itertools.islice(rows, _ROWS_A_BLOCK)):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(some)
        yield text.getvalue().encode()


def _written(value: Any) -> Any:
    """calamine has only floats, and leaves out a time of midnight."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    return f"{value} 00:00:00" if type(value) is datetime.date else value


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > _SMALL_BYTES + _MOST_GROWTH * path.stat().st_size:
        raise UsageError(
            f"{path} unpacks to {size / 1e6:,.0f} MB, and the limit is {_MOST_GROWTH} times its "
            "size. Remove any huge cell, or save the table as CSV."
        )


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Each sheet's file in the archive."""
    book, links = (
        ElementTree.fromstring(archive.read(f"xl/{name}"))
        for name in ("workbook.xml", "_rels/workbook.xml.rels")
    )
    files = {link.attrib["Id"]: link.attrib["Target"].removeprefix("/xl/") for link in links}
    return {
        sheet.attrib["name"]: archive.getinfo(f"xl/{files[value]}")
        for sheet in book.iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id")
    }


def _survey(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> _Survey:
    """It refuses a sheet with far-off cells, as calamine takes memory for the whole rectangle."""
    rows, columns, rest, found = 0, 0, b"", _Survey([], defaultdict(dict))
    with archive.open(member) as file:
        while text := rest + (more := file.read(1 << 20)):
            end = text.rfind(b"row>") + 1 if more else len(text)
            text, rest = text[:end], text[end:]
            letters, numbers = map(set, zip((b"", b"0"), *_PLACE.findall(text), strict=True))
            rows, columns = max(rows, *map(int, numbers)), max(columns, *map(_column, letters))
            if cell := _UNCALCULATED.search(text):
                found.uncalculated.append(b"".join(*_PLACE.findall(cell[1]) or [[b"?"]]).decode())
            for attributes, error in _ERROR.findall(text):
                for column, row in _PLACE.findall(attributes):
                    found.errors[int(row)][_column(column)] = error.decode()
    if rows > _MOST_ROWS:
        raise UsageError(
            f"{path} has a cell below row {_MOST_ROWS:,}, which is Excel's limit. Remove it, or "
            "save the table as CSV."
        )
    if rows * columns > _SMALL_BYTES + member.file_size:
        raise UsageError(
            f"{path} has a sheet of {rows:,} rows and {columns:,} columns that is nearly empty. "
            "Remove the cells that lie far from the table, or save it as CSV."
        )
    return found


def _column(letters: bytes) -> int:
    return sum((code - 64) * 26**place for place, code in enumerate(letters.upper()[::-1]))


def _only_table(path: Path, book: Any) -> str:
    """Passes over hidden sheets, and those with only some notes."""

    def is_table(name: str) -> bool:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=50)
        return sum(len(row) - row.count("") > 1 for row in rows) > 1

    usual = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    shown = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == usual]
    if len(found := shown if len(shown) == 1 else [*filter(is_table, shown)] or shown[:1]) != 1:
        raise UsageError(
            f"{path} has tables in the sheets {listed(found)}. Choose one with "
            "--dataset_args=sheet=NAME."
        )
    return found[0]
