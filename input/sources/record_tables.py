"""TFRecords of single values as a table, in which a feature that a record lacks is a gap."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError

from . import naming, tables
from .cache import cached
from .parts import RawDataset
from .record_files import examples
from .request import Layout, Request, listed, notify

_TYPES = {"bytes_list": "binary", "float_list": "float32", "int64_list": "int64"}
_ROWS_A_BATCH = 4096


def survey(files: Sequence[Path]) -> dict[str, Any]:
    """Each feature's kind, those that some records lack, and why any cannot be a column."""

    def build(_: Path) -> dict[str, Any]:
        kinds: dict[str, str] = {}
        flaws: dict[str, str] = {}
        counts: Counter[str | None] = Counter()
        for example, where in examples(files):
            filled = {name: feature for name, feature in example.items() if feature[1]}
            counts.update([None, *filled])
            for name, (kind, values) in filled.items():
                if kinds.setdefault(name, kind) != kind or len(values) > 1:
                    own = f"{where}: {name} is a {kind} of {len(values):,}"
                    flaws.setdefault(name, f"{own}, not a {kinds[name]} of 1")
        optional = [name for name in kinds if counts[name] < counts[None]]
        return {"kinds": kinds, "optional": optional, "flaws": flaws}

    return cached("features", files, None, build)[1]


def read(groups: Mapping[str, Sequence[Path]], request: Request, like: Layout | None) -> RawDataset:
    """The features of the training records are the columns of every split."""
    trained = (like or {}).get("columns", [])
    columns = {*survey(groups["train"])["kinds"]}
    if (absent := sorted({*trained} - columns)) and len(absent) < len(trained):
        notify(f"no record of {request.dataset} has {listed(absent)}.")
        columns.update(absent)
    label = request.label_column or naming.obvious(columns, naming.LABEL_NAMES) or ""
    needed = {naming.key(name) for name in (*(request.input_columns or trained or columns), label)}
    batches = {}
    for split, files in groups.items():
        found = survey(files)
        for name, flaw in found["flaws"].items():
            if naming.key(name) in needed:
                raise UsageError(f"{flaw}. Write it again, or name others with --input_columns.")
        names = sorted(columns - {*found["flaws"]})
        batches[split] = _batches(files, {n: found["kinds"].get(n, "bytes_list") for n in names})
    return tables.from_arrow(batches, request.dataset, request, like)


def _batches(files: Sequence[Path], kinds: dict[str, str]) -> Iterator[Any]:
    import pyarrow as pa

    schema = pa.schema({name: _TYPES[kind] for name, kind in kinds.items()})
    rows = (
        {name: values[0] for name, (_, values) in example.items() if values}
        for example, _ in examples(files)
    )
    while some := list(itertools.islice(rows, _ROWS_A_BATCH)):
        yield pa.RecordBatch.from_pylist(some, schema)
