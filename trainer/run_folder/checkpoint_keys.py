"""The flat keys under which a checkpoint holds a run's state. No other module spells them.

    weights/PATH, average/PATH   the live weights, and their moving average
    weights/task.ATTRIBUTE/PATH  layers that the task keeps beside its model
    optimizer/PATH/N             a weight's optimizer state: 0 is the count of updates, and then
                                 come the velocity, Adam's mean and square, or a Keras optimizer's
                                 variables in its own order
    optimizer/PHASE/PATH/N       the same for one phase of a task
    optimizer/optimizer.M/N      the variables of each optimizer that a model's `train_step` uses
    loop/NAME, loop/PHASE/NAME   the step, the rate, the sums of the metrics and the loss scale
    rows/NAME                    a task's state for each row of the batch
    base/PATH                    under --lora, a frozen weight's CRC-32, in place of that weight
    adapted/NAME                 vocabularies and the like, which are no weights
    loose/NAME                   variables that are no weights, once a hook has changed them
    task/NAME                    the attributes that the task's `on_record` has changed
    input/place, input/state     a tf.data iterator's checkpoint from some step up to this one
    callbacks/NAME               the arrays among the callbacks' attributes
    replaced/PATH                the last step's weights, if a callback put others in their place

checkpoints.py adds `progress`, which is JSON with the times and the best result so far. Any other
order, and all randomness, follow from the seed and the step.

TensorFlow's own loaders take `[...]` in a path for a pattern. Give them such a folder by a link.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")

_WEIGHTS, _OPTIMIZER, _AVERAGE, _ROWS, _LOOP = "weights", "optimizer", "average", "rows", "loop"
_ADAPTED, _CALLBACKS, _REPLACED = "adapted", "callbacks", "replaced"
_LOOSE, _TASK, _INPUT, _BASE = "loose", "task", "input", "base"
BESIDE_MODEL = "task."  # begins the path of a weight in a layer that the task keeps
OF_OPTIMIZER = "optimizer."  # begins that of a variable of an optimizer in a `train_step`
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
    parts = {_OPTIMIZER: numbered, _AVERAGE: average, _ROWS: rows, _LOOP: counters}
    return {_key_of(path): value for path, value in weights.items()} | {
        f"{part}/{name}": v for part, values in parts.items() for name, v in values.items()
    }


def weights_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    """By variable path."""
    return _part(_WEIGHTS, flat)


def average_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    """The moving average of the weights, by variable path. Empty if the run kept none."""
    return _part(_AVERAGE, flat)


def of_adapted(adapted: Mapping[str, Value]) -> dict[str, Value]:
    """The keys for state that is no variable, such as a vocabulary."""
    return {f"{_ADAPTED}/{name}": value for name, value in adapted.items()}


def adapted_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    return _part(_ADAPTED, flat)


def of_loose(variables: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{_LOOSE}/{name}": value for name, value in variables.items()}


def loose_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    return _part(_LOOSE, flat)


def of_base(checksums: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{_BASE}/{path}": value for path, value in checksums.items()}


def base_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    """By path, the checksum of each frozen weight that the checkpoint itself leaves out."""
    return _part(_BASE, flat)


def without_base(flat: Mapping[str, Value], base: Collection[str]) -> dict[str, Value]:
    keys = set(map(_key_of, base))
    return {key: value for key, value in flat.items() if key not in keys}


def of_weights(weights: Mapping[str, Value]) -> dict[str, Value]:
    return flatten(weights, {}, {}, {}, {})


def of_input(arrays: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{_INPUT}/{name}": value for name, value in arrays.items()}


def input_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    return _part(_INPUT, flat)


def of_task(arrays: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{_TASK}/{name}": value for name, value in arrays.items()}


def task_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    return _part(_TASK, flat)


def of_callbacks(arrays: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{_CALLBACKS}/{name}": value for name, value in arrays.items()}


def callbacks_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    return _part(_CALLBACKS, flat)


def of_replaced(weights: Mapping[str, Value]) -> dict[str, Value]:
    """The keys for the last step's weights, if a callback put others in their place at the end."""
    return {f"{_REPLACED}/{path}": value for path, value in weights.items()}


def as_trained(flat: Mapping[str, Value]) -> dict[str, Value]:
    """With the weights that the last step left."""
    return {**flat, **{_key_of(path): v for path, v in _part(_REPLACED, flat).items()}}


def variables_in(flat: Mapping[str, Value]) -> dict[str, Value]:
    """All that the step reads or writes."""
    others = _ADAPTED, _CALLBACKS, _REPLACED, _LOOSE, _TASK, _INPUT, _BASE
    return {key: v for key, v in as_trained(flat).items() if key.partition("/")[0] not in others}


def renamed(flat: Mapping[str, Value], paths: Mapping[str, str]) -> dict[str, Value]:
    """With other paths for the weights, in their own keys and in those of their state."""

    def new(key: str) -> str:
        part, _, rest = key.partition("/")
        path, _, number = rest.rpartition("/") if part == _OPTIMIZER else (rest, "", "")
        phase, _, inner = path.partition("/")
        if part not in (_WEIGHTS, _AVERAGE, _OPTIMIZER) or paths.keys().isdisjoint((path, inner)):
            return key
        path = paths[path] if path in paths else f"{phase}/{paths[inner]}"
        return "/".join(filter(None, (part, path, number)))

    return {new(key): value for key, value in flat.items()}


def is_of_optimizer(key: str) -> bool:
    return key.startswith(f"{_OPTIMIZER}/")


def is_optional(key: str) -> bool:
    """A layer that the task keeps beside its model stays as it is built, if it was not saved."""
    return key.startswith(f"{_WEIGHTS}/{BESIDE_MODEL}")


def _key_of(path: str) -> str:
    return f"{_OPTIMIZER if path.startswith(OF_OPTIMIZER) else _WEIGHTS}/{path}"


def _part(name: str, flat: Mapping[str, Value]) -> dict[str, Value]:
    return {key.partition("/")[2]: v for key, v in flat.items() if key.partition("/")[0] == name}
