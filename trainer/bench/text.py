"""The results of `bench` as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.base.console import rounded, size, table

Rows = Sequence[Mapping[str, Any]]
_UNITS = {"gflops": "GFLOP/s", "gb_per_second": "GB/s"}


def ops(rows: Rows) -> str:
    sides = dict.fromkeys(row["size"] for row in rows)
    lines: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        lines.setdefault((row["device"], row["op"], row["dtype"]), []).append(_rate(row))
    heading = ["device", "op", "type", *(f"{side} x {side}" for side in sides)]
    return table([heading, *([*key, *cells] for key, cells in lines.items())])


def copies(rows: Rows) -> str:
    lines = [[r["source"], r["destination"], size(r["bytes"]), _rate(r)] for r in rows]
    return table([["copy from", "to", "size", "speed"], *lines])


def models(rows: Rows) -> str:
    columns = {
        "step_ms": "ms a step",
        "examples_per_second": "examples/s",
        "speedup": "speed-up",
        "epoch_seconds": "s an epoch",
        "epoch_cost": "cost an epoch",
    }
    shown = [key for key in columns if rows[0][key] is not None]
    lines = [
        ["+".join(row["devices"]), row["input"], row["xla"], *(rounded(row[key]) for key in shown)]
        for row in rows
    ]
    text = table([["devices", "input", "XLA", *(columns[key] for key in shown)], *lines])
    if any(sum(device.startswith("CPU") for device in row["devices"]) > 1 for row in rows):
        text += "\nLogical CPUs share the same cores, so expect little from adding one."
    return text


def _rate(row: Mapping[str, Any]) -> str:
    if "skipped" in row:
        return row["skipped"]
    key = next(key for key in _UNITS if key in row)
    return f"{rounded(row[key])} {_UNITS[key]} ({rounded(row['ms'])} ms)"
