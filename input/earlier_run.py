"""The run whose weights a run takes up, and how those weights need the data to be read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from trainer.base import stores
from trainer.base.errors import UsageError
from trainer.config import layers
from trainer.config.schema import Config
from trainer.run_folder import folder

from . import vocabulary
from .sources.request import Layout, listed, notify


class Earlier(NamedTuple):
    """This run at an earlier start, or else the one that `flag` names."""

    layout: Layout
    exists: bool = True
    reading: Mapping[str, Any] = MappingProxyType({})  # see `run_folder.folder`
    flag: str = ""
    class_names: Sequence[str] = ()

    def with_reading(self, **facts: Any) -> "Earlier":
        return self._replace(reading={**self.reading, **facts})


def of(config: Config) -> Earlier:
    own = stores.local(config.run_dir or "")
    has_checkpoint = config.run_dir and any((own / folder.CHECKPOINTS).glob("step_*"))
    if has_checkpoint and (own / folder.DESCRIPTION).is_file():
        return _in(own)
    if config.fork_from:
        parent = _in(layers.checkpoint_in(config.fork_from)[0], "fork_from")
        if parent.layout.get("labels") != "regression":
            return parent
        # Whole numbers in the fork's data are quantities too.
        arguments = {**parent.reading.get("dataset_args", {}), "labels": "regression"}
        return parent.with_reading(dataset_args=arguments)
    other = stores.local(config.init_from or "")
    other = other.parent if other.name == folder.WEIGHTS else other
    if config.init_from and (other / folder.DESCRIPTION).is_file():
        source = _in(other, "init_from")
        return source._replace(exists=source.layout.get("format") == "table", reading={})
    return Earlier({}, False)


def _in(run: Path, flag: str = "") -> Earlier:
    data = folder.read_description(run)["data"]
    return Earlier(data["layout"], True, data["reading"], flag, data["spec"]["class_names"])


def in_its_order(earlier: Earlier, config: Config, layout: Layout) -> Earlier:
    """With the order of its table's columns as a fact, if `layout` has them in another."""
    before, now = _columns(earlier.layout), _columns(layout)
    if not earlier.flag or config.input_columns or not _moved(before, now):
        return earlier
    if set(before) == set(now):
        notify(f"the columns are taken in the order of --{earlier.flag}'s run: {listed(before)}.")
        return earlier.with_reading(input_columns=before)
    if len(before) == len(now):
        raise UsageError(
            f"The weights of --{earlier.flag} are for the columns {listed(before)}, and "
            f"{config.dataset} has {listed(now)}. Give the one for each place with --input_columns."
        )
    return earlier


def refuse_renumbered(earlier: Earlier, layout: Layout, class_names: Sequence[str]) -> None:
    """--init_from may give a head other classes, but a token must keep its embedding."""
    before, is_corpus = earlier.class_names, vocabulary.is_corpus(layout)
    is_embedded = is_corpus and len(before) == len(class_names)
    if not (earlier.flag == "fork_from" or (earlier.flag and is_embedded)):
        return
    if moved := _moved(before, class_names):
        name = moved[0]
        remedy = "Give both runs one --tokenizer." if is_corpus else "Use --init_from."
        raise UsageError(
            f"The weights of --{earlier.flag} know {name!r} as number {before.index(name)}, and "
            f"in this data it is number {class_names.index(name)}. {remedy}"
        )


def _columns(layout: Layout) -> list[str]:
    """The inputs of a table with a header, with those that make no feature."""
    if layout.get("format") != "table" or not layout.get("header"):
        return []
    return layout["read_as"][0] if "read_as" in layout else layout["columns"]


def _moved(before: Sequence[str], now: Sequence[str]) -> list[str]:
    known = set(before)
    return [name for i, name in enumerate(now) if name in known and name not in before[i : i + 1]]
