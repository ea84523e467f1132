"""Columns that are kept in the names of folders, as in `year=2024/part-0.parquet`."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from trainer.base.errors import UsageError

from . import naming
from .request import Request

_NULL = "__HIVE_DEFAULT_PARTITION__"


def added(source: Iterable[Any], path: Path, request: Request) -> Iterator[Any]:
    """The batches of the file at `path`, with a column for each of its folders."""
    for batch in source:
        for name, value in _columns(path, batch.schema.names, request).items():
            batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
        yield batch


def refuse(path: Path, names: list[str], request: Request) -> None:
    """For a file with the columns `names`, whose reader cannot add others."""
    if columns := _columns(path, names, request):
        raise UsageError(
            f"{path}: its folder holds the column {next(iter(columns))}, which is read only for "
            "a plain table in Parquet or JSON Lines. Save it as one, put the column in the file, "
            "or do without it by --dataset_args=partitions=none."
        )


def _columns(path: Path, names: list[str], request: Request) -> dict[str, str | None]:
    """A folder that the user typed, or that names a split, is no column."""
    if request.choice("partitions", ("columns", "none")) == "none":
        return {}
    typed, found = Path(request.dataset).parts, {}
    for folder in takewhile(lambda name: "=" in name and name not in typed, path.parts[-2::-1]):
        name, _, value = map(unquote, folder.partition("="))
        if name not in names and not (request.splits_by_name and value.lower() in naming.SPLITS):
            found[name] = None if value == _NULL else value
    return dict(reversed(found.items()))
