"""The flat keys under which a checkpoint holds a run's state. No other module spells them."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")

_WEIGHTS, _OPTIMIZER, _AVERAGE, _ROWS, _LOOP = "weights", "optimizer", "average", "rows", "loop"
STEP, METRICS = f"{_LOOP}/step", f"{_LOOP}/metrics"


def flatten(
    weights: Mapping[str, Value],
    slots: Mapping[str, Sequence[Value]],
    average: Mapping[str, Value],
    rows: Mapping[str, Value],
    counters: Mapping[str, Value],
) -> dict[str, Value]:
    """`slots` has each weight's optimizer state in order, with the count of its updates first."""
    numbered = {f"{path}/{n}": slot for path, own in slots.items() for n, slot in enumerate(own)}
    parts = {
        _WEIGHTS: weights,
        _OPTIMIZER: numbered,
        _AVERAGE: average,
        _ROWS: rows,
        _LOOP: counters,
    }
    return {f"{part}/{name}": v for part, values in parts.items() for name, v in values.items()}


def weights_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    """By variable path."""
    return _part(_WEIGHTS, flat)


def average_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    """The moving average of the weights, by variable path. Empty if the run kept none."""
    return _part(_AVERAGE, flat)


def _part(name: str, flat: Mapping[str, Value]) -> dict[str, Value]:
    return {key.partition("/")[2]: v for key, v in flat.items() if key.partition("/")[0] == name}
