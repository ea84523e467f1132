"""Gathers the runs that differ only in their seed, and finds what tells the groups apart."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.config import values
from trainer.config.schema import FLAGS
from trainer.input import fingerprint
from trainer.sweeps.results import Run

DATA, MODEL_FILE = "data", "model file"  # columns that are not flags
UNSET = "-"


@dataclass
class Group:
    runs: list[Run]
    differing: dict[str, str]  # every group has the same keys

    @property
    def label(self) -> str:
        said = [f"{name}={value}" for name, value in self.differing.items() if value != UNSET]
        return " ".join(said) or ("default" if self.differing else "all runs")


def group(runs: Sequence[Run]) -> list[Group]:
    """Runs on other data or another model file are never pooled, though their flags agree."""
    datasets: list[list[dict[str, Any]]] = []
    found: list[Group] = []
    by_flags: dict[str, list[Group]] = {}
    for run in sorted(runs, key=lambda run: not run.description):
        flags, traits = _flags(run), _traits(run, datasets)
        alike = by_flags.setdefault(repr(sorted(flags.items())), [])
        home = next((g for g in alike if traits.items() <= g.differing.items()), None)
        if home is None:
            home = Group([], flags | traits)
            alike.append(home)
            found.append(home)
        home.runs.append(run)
    columns = _columns([g.differing for g in found])
    short = {name: _shared_folder([g.differing.get(name) for g in found]) for name in columns}
    for each in found:
        each.differing = {
            name: each.differing.get(name, UNSET).removeprefix(short[name]) for name in columns
        }
    return found


def _flags(run: Run) -> dict[str, str]:
    """Less the seed, and with each key of --model_args and --dataset_args on its own."""
    found = {}
    for name, value in run.flags.items():
        if name in FLAGS and FLAGS[name].parse is values.keywords:
            for key, item in values.keywords(value).items():
                found[f"{name}.{key}"] = values.spell({key: item}).partition("=")[2]
        elif name != "seed":
            found[name] = value
    return found


def _traits(run: Run, datasets: list[list[dict[str, Any]]]) -> dict[str, str]:
    if not run.description:
        return {}
    own = run.description["data"]["fingerprint"]
    # Against every member: one that hashed only a sample agrees with two that differ elsewhere.
    for number, members in enumerate([*datasets, []]):
        if all(fingerprint.same(own, other) for other in members):
            if not members:
                datasets.append(members)
            members.append(own)
            source = run.description.get("model_sha256") or "unknown"
            return {DATA: f"#{number + 1}", MODEL_FILE: source[:8]}
    raise AssertionError


def _columns(rows: Sequence[dict[str, str]]) -> list[str]:
    def differs(name: str) -> bool:
        seen = {row.get(name) for row in rows}
        if name == MODEL_FILE:  # other models have other files; that is no news
            pairs = {(row.get("model"), row[name]) for row in rows if name in row}
            return len(pairs) > len(dict(pairs))
        if name == DATA:
            return len(seen - {None}) > 1
        if name in FLAGS and FLAGS[name].only:  # at its default, it only echoes its condition
            return len(seen) > 1 and bool(seen - {None, values.spell(FLAGS[name].default)})
        return len(seen) > 1

    order = {name: place for place, name in enumerate(FLAGS)}
    names = dict.fromkeys(name for row in rows for name in row)
    return sorted(filter(differs, names), key=lambda n: order.get(n.partition(".")[0], len(order)))


def _shared_folder(cells: Sequence[str | None]) -> str:
    """The folder that holds all the paths of a column, which the table leaves out."""
    folders = [os.path.dirname(cell) for cell in cells if cell and cell.startswith("/")]
    shared = os.path.commonpath(folders) if folders else "/"
    return "" if shared == "/" else f"{shared}/"
