"""Finds the training, validation and test sets in what a user's code gives."""

from collections.abc import Mapping
from typing import Any

from trainer.base.errors import UsageError, suggest
from trainer.data import Dataset, Examples

from .tf_data import is_pipeline

SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "val", "valid"), "validation"
)
_RETURNS = (
    "Return (x, y), (x, y, weights), ((x_train, y_train), (x_test, y_test)), a dict with x_train "
    "and y_train, a tf.data.Dataset or PyDataset, a dict of those under train, validation and "
    "test, or a trainer.Dataset; or yield batches. Several inputs or outputs go in a list or a "
    "dict."
)


def sets_in(result: Any, reference: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Each set under its split's name as the user spelt it, and the names of the classes."""
    names: Any = ()
    if isinstance(result, Dataset):
        sets = {split: getattr(result, split) for split in ("train", "validation", "test")}
        sets = {key: value for key, value in sets.items() if value is not None or key == "train"}
        names = result.class_names
    elif isinstance(result, Mapping):
        sets, names = _from_dict(result, reference)
    elif isinstance(result, tuple | list) and len(result) == 2 and all(map(_is_set, result)):
        sets = {"train": result[0], "test": result[1]}
    elif _is_set(result) or isinstance(result, Examples):
        sets = {"train": result}
    elif hasattr(result, "__array__") or isinstance(result, list):
        sets = {"train": (result, None)}
    else:
        size = f" of {len(result)}" if isinstance(result, tuple) else ""
        raise UsageError(f"{reference} returned a {type(result).__name__}{size}. {_RETURNS}")
    for pipeline in filter(is_pipeline, [sets.get("train")]):
        names = names if len(names) else getattr(pipeline, "class_names", ())  # Keras's have them
    return sets, tuple(map(str, names))


def _is_set(value: Any) -> bool:
    """Whether it is a pipeline, (x, y) or (x, y, weights). A list of three is rows, not a set."""
    if is_pipeline(value):
        return True
    if isinstance(value, tuple) and len(value) == 3:
        return _is_pair(value[:2]) and not isinstance(value[0], tuple)
    return _is_pair(value)


def _is_pair(value: Any) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    inputs = value[0]
    nested = isinstance(inputs, list) and isinstance(value, tuple)
    return nested or isinstance(inputs, Mapping | tuple) or len(getattr(inputs, "shape", ())) > 0


def _from_dict(result: Mapping[Any, Any], reference: str) -> tuple[dict[str, Any], Any]:
    valid = [*(f"{role}_{ending}" for ending in SPLITS for role in "xyw"), "class_names"]
    given = {str(key).lower(): value for key, value in result.items() if value is not None}
    sets = {key: value for key, value in given.items() if key in SPLITS and _is_set(value)}
    for key in [key for key in given if key not in sets]:
        if key not in valid:
            hint = suggest(key, list(SPLITS) if _is_set(given[key]) else valid)
            raise UsageError(f"{reference} returned a dict with {key!r}. {hint}")
        if key.startswith(("y_", "w_")) and f"x{key[1:]}" not in given:
            raise UsageError(f"{reference} returned {key} but no x{key[1:]}. Add it.")
    for ending in [ending for ending in SPLITS if f"x_{ending}" in given]:
        if ending in sets:
            raise UsageError(f"{reference} returned both {ending} and x_{ending}. Leave one out.")
        sets[ending] = tuple(given.get(f"{role}_{ending}") for role in "xyw")
    if not sets:
        raise UsageError(f"{reference} returned no x_train. {_RETURNS}")
    return sets, given.get("class_names", ())
