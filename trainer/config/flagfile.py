"""Writes a config back as flags."""

import glob
import re
from pathlib import Path
from typing import Any

from trainer.config import values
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
        if Trait.ONE_START in flag.traits or unset or (flag.only and not flag.only.holds(config)):
            continue
        found[name] = absolute(name, value) if Trait.PATH in flag.traits else value
    return found


def text(config: Config) -> str:
    lines = []
    for name, value in applicable(config).items():
        spelled = values.spell(value)
        if not name.endswith("_args") and re.search(r"\s(--|#|$)|^[\s'\"]", spelled):
            spelled = f'"{spelled}"'  # or it would read as two flags, or as a comment
        lines.append(f"--{name}={spelled}\n")
    return "".join(lines)


def absolute(name: str, value: str) -> str:
    place, colon, function = value.rpartition(":")
    if colon and place.endswith(".py"):
        return f"{Path(place).expanduser().absolute()}:{function}"
    path = Path(value).expanduser()
    if Trait.CODE not in FLAGS[name].traits and (path.exists() or glob.glob(str(path))):
        return str(path.absolute())
    return value
