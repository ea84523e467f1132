"""A built-in model's TABLE_RECIPE: it takes a table as features, with flags that suit its size."""

from collections.abc import Mapping
from typing import Any

from trainer.config import layers, rules
from trainer.config.schema import Config


def of(config: Config) -> Mapping[str, Any]:
    """It is empty if the model has none."""
    reference = layers.model_reference(config.model)
    names = (name for name in layers.BUILT_IN_MODELS if layers.model_reference(name) == reference)
    return layers.recipe_in(name, None, "TABLE_RECIPE") if (name := next(names, None)) else {}


def flags(config: Config, rows: int, has_classes: bool) -> dict[str, float]:
    """Those that the recipe sets for a table of features, and the user did not."""
    if not (recipe := of(config)):
        return {}
    decay = recipe["decay"]["classes" if has_classes else "quantities"]
    decay /= max(rows, recipe["decay"]["fewest_rows"])
    found = {"weight_decay": float(f"{decay:.2g}"), "clip_norm": recipe["clip_norm"]}
    is_short = (config.epochs or 0) * rows < recipe["least_steps"] * config.batch_size
    if is_short and not rules.chosen(config, "epochs"):
        found["steps"] = recipe["least_steps"]
    return {name: value for name, value in found.items() if not rules.chosen(config, name)}
