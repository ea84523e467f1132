"""An audit as a few short tables."""

import collections
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.audit import fit, on_mesh
from trainer.audit.compiler import report
from trainer.base.console import plural, size, table
from trainer.engine.graph.xla import in_words

_MOST_ROWS = 12
_WIDTH = 100


def describe(audit: Mapping[str, Any]) -> str:
    if "mesh" in audit:
        return on_mesh.describe(audit)
    how = "PREDICTED for" if audit["predicted"] else "as TensorFlow placed it on"
    xla = in_words(audit["xla"], audit["xla_reason"])
    opening = [
        f"{audit['model']}, {how} {', '.join(audit.get('stages') or audit['towers'])}",
        f"strategy {audit['strategy']}; input {audit['input']}; XLA: {xla}",
        *_length(audit),
        *(f"note: {note}" for note in audit["notes"]),
    ]
    parts = [
        "\n".join(opening),
        _devices(audit["devices"]),
        fit.describe(audit["memory"]) if "memory" in audit else "",
        report.describe(audit["compiled"]) if audit.get("compiled") else "",
        _phases(audit.get("phases", ())),
        _moved(audit["moved"]),
        _meetings(audit.get("meetings", ())),
        _expected(audit),
        _unexpected([t for t in audit["transfers"] if not t["expected"]]),
        _host(audit),
        _findings(audit["findings"], audit["predicted"]),
    ]
    return "\n\n".join(filter(None, parts))


def _length(audit: Mapping[str, Any]) -> list[str]:
    lengths = ", ".join(str(bucket["length"]) for bucket in audit.get("length_buckets", ()))
    return [f"a step of length {audit['length']}, of the buckets {lengths}"] if lengths else []


def _host(audit: Mapping[str, Any]) -> str:
    line = f"From the host: {size(audit['host_bytes_per_step'])} a step."
    if any(device["name"].startswith("GPU") for device in audit["devices"]):
        waits = audit["host_waits_per_step"]
        line += f" The host waits for a GPU {plural(waits, 'time')} a step."
    return line


def _devices(devices: Sequence[Mapping[str, Any]]) -> str:
    rows: list[Sequence[str]] = [("device", "ops", "variables", "of which weights", "data")]
    for device in devices:
        roles = device["variable_bytes_by_role"]
        weights = roles.get("weights", 0) + roles.get("state", 0)
        sizes = map(size, (device["variable_bytes"], weights, roles.get("data", 0)))
        rows.append((device["name"], f"{device['ops']:,}", *sizes))
    return table(rows)


def _phases(phases: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (p["name"], p["variables"], p["every"], p["repeats"], size(p["bytes_per_run"]))
        for p in phases
    ]
    heading = "phase", "variables", "every", "repeats", "traffic a run"
    return _titled("Phases, each counted once below", heading, rows)


def _meetings(meetings: Sequence[Mapping[str, Any]]) -> str:
    rows = [(m["kind"], m["op"], m["layer"] or "-", size(m["bytes"])) for m in meetings]
    return _titled("Where micro-batches meet", ("kind", "for", "layer", "from each"), rows)


def _moved(moved: Sequence[Mapping[str, Any]]) -> str:
    groups = collections.Counter((m["layer"] or "-", m["asked"], m["ran"], m["why"]) for m in moved)
    rows = [(count, *group) for group, count in groups.most_common()]
    return _titled("Ops elsewhere than asked", ("ops", "layer", "asked", "ran", "why"), rows)


def _expected(audit: Mapping[str, Any]) -> str:
    groups = collections.defaultdict(list)
    for t in audit["transfers"]:
        if t["expected"]:
            groups[t["source"], t["destination"], t["kind"]].append(t)
    for collective in audit["collectives"]:
        groups[collective["device"], "all", collective["op"]].append(collective)
    rows = [
        (*key, len(group), _copies(group), _bytes(group))
        for key, group in sorted(groups.items(), key=lambda g: -sum(t["bytes"] for t in g[1]))
    ]
    if not rows and not audit["transfers"]:
        return "No tensor crosses devices."
    return _titled("Expected traffic", ("from", "to", "kind", "tensors", "copies", "a step"), rows)


def _unexpected(transfers: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (t["source"], t["destination"], t["kind"], t["layer"] or "-", _bytes([t]), t["tensor"])
        for t in transfers
    ]
    return _titled("Other traffic", ("from", "to", "kind", "layer", "a step", "tensor"), rows)


def _copies(transfers: Sequence[Mapping[str, Any]]) -> int:
    """The members of a bucket share one."""
    numbers = [transfer.get("copy") for transfer in transfers]
    return len(set(numbers) - {None}) + numbers.count(None)


def _bytes(transfers: Sequence[Mapping[str, Any]]) -> str:
    known = sum(t["bytes"] for t in transfers)
    if any(t.get("shape", ()) is None or t.get("dtype") == "string" for t in transfers):
        return f"over {size(known)}" if known else "varies"
    return size(known)


def _titled(title: str, heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    lines = table([heading, *rows[:_MOST_ROWS]]).splitlines()
    if rows[_MOST_ROWS:]:
        lines.append(f"and {len(rows) - _MOST_ROWS} more, in the JSON file")
    return "\n  ".join([f"{title}:", *lines])


def _findings(findings: Sequence[Mapping[str, Any]], predicted: bool) -> str:
    noun = "predicted finding" if predicted else "finding"
    lines = [f"{plural(len(findings), noun)}:" if findings else f"No {noun}s."]
    for rank, finding in enumerate(findings, 1):
        cost = f" ({size(finding['cost_bytes'])})" if finding["cost_bytes"] else ""
        lines.append(f"{rank:>2}. {headline(finding)}{cost}")
        for text in (finding["message"], f"Remedy: {finding['remedy']}"):
            lines += textwrap.wrap(
                text,
                _WIDTH,
                initial_indent="    ",
                subsequent_indent="    ",
                break_on_hyphens=False,
            )
    return "\n".join(lines)


def headline(finding: Mapping[str, Any]) -> str:
    return finding["kind"] + (f" in layer {finding['layer']}" if finding["layer"] else "")
