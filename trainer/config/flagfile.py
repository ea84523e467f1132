"""Writes a config back as flags."""

import re
from typing import Any

from trainer.config import layers, values
from trainer.config.flag import Trait
from trainer.config.schema import FLAGS, Config


def applicable(config: Config) -> dict[str, Any]:
    """The resolved flags that have an effect, with paths that hold from any folder."""
    found = {}
    for name, flag in FLAGS.items():
        value = getattr(config, name)
        unset = value is None or (
            not value and value == flag.default and not isinstance(value, int | float)
        )
        if unset or not _kept(config, name):
            continue
        found[name] = layers.absolute(flag, value) if Trait.PATH in flag.traits else value
    return found


def text(config: Config) -> str:
    """A flagfile that resolves to this config again, whatever the model's recipe says."""
    # An empty list is written too, or the recipe's list would take its place.
    empty = {name: () for name, flag in FLAGS.items() if flag.default == () and _kept(config, name)}
    flags, lines = empty | applicable(config), []
    for name in filter(flags.__contains__, FLAGS):
        value = flags[name]
        spelled = values.spell(value)
        if not name.endswith("_args") and re.search(r"\s(--|#|$)|^[\s'\"]", spelled):
            spelled = f'"{spelled}"'  # or it would read as two flags, or as a comment
        lines.append(f"--{name}={spelled}\n")
    return "".join(lines)


def _kept(config: Config, name: str) -> bool:
    flag = FLAGS[name]
    return Trait.ONE_START not in flag.traits and (not flag.only or flag.only.holds(config))
