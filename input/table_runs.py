"""What a run's flags, its model and its saved weights decide about the reading of a table."""

import dataclasses

from trainer.config import rules, table_recipe
from trainer.config.schema import Config
from trainer.data import Dataset, Split

from . import table_fitting
from .earlier_run import Earlier
from .sources.assemble import layout_of
from .sources.request import Layout, Request, notify


def with_inputs_chosen(request: Request, config: Config, before: Earlier) -> Request:
    """Saved weights go on with the kind of inputs and labels that they were trained on."""
    wants_features = before.layout.get("as_features") if before.exists else table_recipe.of(config)
    if request.table_inputs == "auto" and wants_features:
        return dataclasses.replace(request, table_inputs="features")
    return request


def prepared(
    config: Config, dataset: Dataset, request: Request, before: Earlier
) -> tuple[Config, Dataset]:
    """The data with its features, and the config with what its model needs to learn from them."""
    if config.table_inputs != "auto" and layout_of(dataset).get("format") != "table":
        rules.refuse_if_given(config, "table_inputs", f"{config.dataset} is not a table")
    made = table_fitting.with_features(dataset, request, before.layout)
    if made is dataset:
        return config, made
    assert isinstance(made.train, Split)
    has_classes = bool(made.class_names or label_classes(layout_of(made)))
    if flags := table_recipe.flags(config, len(made.train), has_classes):
        shown = " ".join(f"--{name}={value:g}" for name, value in flags.items())
        notify(f"for this table, {config.model} has {shown}.")
    return config.replace(**flags), made


def label_classes(layout: Layout) -> dict[str, tuple[str, ...]] | None:
    """As `DataSpec` has them."""
    if "label_columns" not in layout:
        return None
    columns = layout["label_columns"].items()
    return {name: tuple(one["class_names"]) for name, one in columns if "class_names" in one}
