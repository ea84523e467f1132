"""A step's summary, for the terminal."""

from collections.abc import Mapping
from typing import Any

from trainer.base import console

_SHOWN_OPS = 3


def milliseconds(ms: float) -> str:
    return f"{console.rounded(ms)} ms" if ms >= 0.001 else f"{ms:.3f} ms"


def describe(summary: Mapping[str, Any]) -> str:
    """Indented lines, to go under a heading."""
    step_ms = summary["step_ms"]
    parts = (f"{part} {ms / step_ms:.0%}" for part, ms in summary["parts_ms"].items())
    rows = [
        ["time", f"{milliseconds(step_ms)}: {', '.join(parts)}"],
        ["busy", ", ".join(f"{device} {share:.0%}" for device, share in summary["busy"].items())],
    ]
    if "length" in summary:
        rows.insert(0, ["bucket", f"length {summary['length']}"])
    for index, op in enumerate(summary["slowest_ops"][:_SHOWN_OPS]):
        about = f"{milliseconds(op['ms'])}  {op['name']} on {op['device']}"
        rows.append(["" if index else "slowest", about])
    lines = [*console.table(rows).splitlines(), summary["bottleneck"]["sentence"]]
    if "pipeline" in summary:
        lines.append(summary["pipeline"]["sentence"])
    return "\n".join(f"  {line}" for line in lines + summary["notes"])
