"""What a run's flags, its model and its saved weights decide about the reading of a table."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from trainer.base import stores
from trainer.config import layers, rules
from trainer.config.schema import Config
from trainer.data import Dataset, Split
from trainer.run_folder import folder

from . import table_fitting
from .sources.assemble import layout_of
from .sources.request import Layout, Request, notify

# mlp's recipe is made for 60,000 pictures. Its five epochs of a small table are a few steps.
_LEAST_STEPS = 1000
_DECAY_FOR_CLASSES, _DECAY_FOR_QUANTITIES = 5.0, 20.0  # Over the number of rows, as a prior is.
_FEWEST_ROWS = 300
_CLIP_NORM = 2.0


class Earlier(NamedTuple):
    """The run whose weights this one takes up: itself at an earlier start, or --init_from's."""

    layout: Layout
    exists: bool = True
    reading: Mapping[str, Any] = MappingProxyType({})  # see `run_folder.folder`


def earlier(config: Config) -> Earlier:
    own = stores.local(config.run_dir or "")
    has_checkpoint = config.run_dir and any((own / folder.CHECKPOINTS).glob("step_*"))
    if has_checkpoint and (own / folder.DESCRIPTION).is_file():
        data = folder.read_description(own)["data"]
        return Earlier(data["layout"], True, data["reading"])
    if config.fork_from:
        data = folder.read_description(layers.checkpoint_in(config.fork_from)[0])["data"]
        return Earlier(data["layout"], True, data["reading"])
    other = stores.local(config.init_from or "")
    other = other.parent if other.name == folder.WEIGHTS else other
    if config.init_from and (other / folder.DESCRIPTION).is_file():
        layout = folder.read_description(other)["data"]["layout"]
        return Earlier(layout, layout.get("format") == "table")
    return Earlier({}, False)


def with_inputs_chosen(request: Request, config: Config, before: Earlier) -> Request:
    """Saved weights go on with the kind of inputs and labels that they were trained on."""
    wants_features = before.layout.get("as_features") if before.exists else _is_mlp(config)
    if request.table_inputs == "auto" and wants_features:
        request = dataclasses.replace(request, table_inputs="features")
    return dataclasses.replace(request, earlier=before.layout)


def prepared(
    config: Config, dataset: Dataset, request: Request, before: Earlier
) -> tuple[Config, Dataset]:
    """The data with its features, and the config with what mlp needs to learn from them."""
    if config.table_inputs != "auto" and layout_of(dataset).get("format") != "table":
        rules.refuse_if_given(config, "table_inputs", f"{config.dataset} is not a table")
    made = table_fitting.with_features(dataset, request, before.layout)
    if made is dataset or not _is_mlp(config):
        return config, made
    assert isinstance(made.train, Split)
    rows = len(made.train)
    has_classes = made.class_names or label_classes(layout_of(made))
    decay = _DECAY_FOR_CLASSES if has_classes else _DECAY_FOR_QUANTITIES
    decay /= max(rows, _FEWEST_ROWS)
    own = {"weight_decay": float(f"{decay:.2g}"), "clip_norm": _CLIP_NORM}
    is_short = (config.epochs or 0) * rows < _LEAST_STEPS * config.batch_size
    if is_short and not rules.chosen(config, "epochs"):
        own["steps"] = _LEAST_STEPS
    if own := {name: value for name, value in own.items() if not rules.chosen(config, name)}:
        notify(f"for this table, mlp has {' '.join(f'--{k}={v:g}' for k, v in own.items())}.")
    return config.replace(**own), made


def label_classes(layout: Layout) -> dict[str, tuple[str, ...]] | None:
    """As `DataSpec` has them."""
    if "label_columns" not in layout:
        return None
    columns = layout["label_columns"].items()
    return {name: tuple(one["class_names"]) for name, one in columns if "class_names" in one}


def _is_mlp(config: Config) -> bool:
    return layers.model_reference(config.model) == layers.model_reference("mlp")
