"""Parses --mesh, the shape of the devices, and --layout, the way in which weights are split."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from trainer.base.errors import suggest
from trainer.config import values

# From the outermost, so that a worker's devices differ in the last ones, which talk the most.
AXES = DATA, FSDP, SEQUENCE, MODEL = "data", "fsdp", "sequence", "model"
Axes: TypeAlias = tuple[tuple[str, ...], ...]  # for each axis of an array, the mesh's that split it
_WHOLE = "-"


def shape(value: Any) -> Mapping[str, int]:
    """`data=2,model=2`, or a dict."""
    given = values.keywords(value)
    for name, size in given.items():
        _check_axis(name)
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a whole number of devices, from 1.")
    return values.keywords({name: given[name] for name in AXES if name in given})


class Rule(NamedTuple):
    """One rule of --layout."""

    pattern: str
    axes: Axes


def rules(value: Any) -> tuple[str, ...]:
    """`PATTERN=AXES,...`, or a dict of the same."""
    if isinstance(value, Mapping):
        value = [f"{pattern}={axes}" for pattern, axes in value.items()]
    parts = value.split(",") if isinstance(value, str) else value
    return tuple(f"{own.pattern}={spelled(own.axes)}" for own in map(rule, filter(None, parts)))


def rule(text: str) -> Rule:
    if not (found := re.fullmatch(r"(.+)=([\w:+-]+)", text.strip())):
        raise ValueError(
            f"{text!r} is not of the form PATTERN=AXES, as in up/kernel=fsdp:model. A colon parts "
            f"the weight's axes, and {_WHOLE} leaves one whole."
        )
    axes = tuple(() if each == _WHOLE else tuple(each.split("+")) for each in found[2].split(":"))
    names = [name for own in axes for name in own]
    for name in names:
        _check_axis(name)
    if len(set(names)) < len(names):
        raise ValueError(f"{text!r} names an axis of the mesh twice.")
    return Rule(found[1].strip(), axes)


def spelled(axes: Axes) -> str:
    return ":".join("+".join(names) or _WHOLE for names in axes) or _WHOLE


def _check_axis(name: str) -> None:
    if name not in AXES:
        raise ValueError(f"a mesh has no axis {name!r}. {suggest(name, AXES)}")
