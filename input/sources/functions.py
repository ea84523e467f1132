"""`--dataset=FILE.py:NAME`: data from the user's own function."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import user_code
from trainer.base.errors import UsageError, suggest
from trainer.data import Arrays, Dataset, Examples, Generated, Split

from . import arrays, labels, ragged, sample_weights
from .assemble import describe
from .columns import Column, whole
from .given_arrays import arrays_of, check_named_labels, count_rows
from .parts import Part, RawDataset, is_integer, several_integers
from .request import Layout, Request

_GIVEN_BY_THE_RUN = ("batch_size", "seed", "steps")
_RETURNS = (
    "Return (x, y), (x, y, weights), ((x_train, y_train), (x_test, y_test)), a dict with x_train "
    "and y_train, or a trainer.Dataset; or yield batches. Several inputs or outputs go in a dict."
)


class BoundGenerator:
    """A generator function with its arguments. It pickles by reference, for worker processes."""

    def __init__(self, reference: str, arguments: Mapping[str, Any]) -> None:
        self.reference, self.arguments = reference, dict(arguments)
        self.__name__ = reference.rpartition(":")[2]
        signature = inspect.signature(user_code.load(reference, "dataset"))
        self.__signature__ = inspect.Signature(
            [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                for name in signature.parameters
                if name in _GIVEN_BY_THE_RUN
            ]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundGenerator, (self.reference, self.arguments)

    def __call__(self, **given: Any) -> Iterator[Any]:
        function = user_code.load(self.reference, "dataset")
        return user_code.call(function, "dataset_args", keywords={**self.arguments, **given})


def read(request: Request, flag: str) -> RawDataset | Dataset:
    reference = request.dataset
    request.accept("a function", args=None)
    function = user_code.load(reference, flag.lstrip("-"))
    if inspect.isgeneratorfunction(function):
        result: Any = Dataset(Generated(_bound(request)))
    else:
        result = user_code.call(function, "dataset_args", keywords=request.dataset_args)
    return adopt(result, request)


def adopt(result: Any, request: Request) -> RawDataset | Dataset:
    """Checks data that came from a user's code."""
    reference = request.dataset
    if isinstance(result, Split | Generated):
        result = Dataset(result)
    if not isinstance(result, Dataset):
        length = max(request.length_buckets, default=0)
        raw = _raw_dataset(result, reference, length)
        raw = ragged.alike(raw, length) if length else raw
        return replace(raw, layout=raw.layout | _labels(raw))
    if request.unlabelled:
        raise UsageError(
            f"--label_column=none does not apply to {reference}: give no labels there."
        )
    for name in ("train", "validation", "test"):
        _check_split(getattr(result, name), name, result, reference)
    return replace(result, name=result.name or reference, class_names=tuple(result.class_names))


def part_of(split: Split | Generated, reference: str) -> Part:
    """A user's split as columns, for reading it like another source."""
    if isinstance(split, Generated):
        raise UsageError(f"{reference} is a generator, which can only be trained on. {_RETURNS}")
    names = np.array(split.names(), object) if hasattr(split, "names") else None
    return Part(
        _columns(split, "inputs"),
        split.all_labels(),
        lambda row: f"{reference}, row {row}",
        names=names,
        weights=_columns(split, "weights"),
    )


def _columns(split: Split, field: str) -> Arrays:
    first = getattr(split.take(np.arange(1)), field)
    if isinstance(first, dict):
        return {name: _SplitColumn(split, field, name) for name in first}
    return None if first is None else _SplitColumn(split, field, None)


class _SplitColumn:
    def __init__(self, split: Split, field: str, name: str | None) -> None:
        self._split, self._field, self._name = split, field, name
        first = self[np.arange(1)]
        self.shape, self.dtype = (len(split), *first.shape[1:]), first.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):  # A user's `take` need not expect this.
            return np.empty((0, *self.shape[1:]), self.dtype)
        found = getattr(self._split.take(rows), self._field)
        return found if self._name is None else found[self._name]


def _bound(request: Request) -> BoundGenerator:
    if taken := [name for name in request.dataset_args if name in _GIVEN_BY_THE_RUN]:
        raise UsageError(
            f"--dataset_args: a generator gets {taken[0]} from --{taken[0]}. Use that."
        )
    place, _, name = request.dataset.rpartition(":")
    if place.endswith(".py"):
        place = str(Path(place).expanduser().resolve())
    bound = BoundGenerator(f"{place}:{name}", request.dataset_args)
    # Making a generator runs none of its code, so this only checks the arguments.
    bound(**dict.fromkeys(bound.__signature__.parameters))
    return bound


def _raw_dataset(result: Any, reference: str, length: int) -> RawDataset:
    """Rows of different lengths are padded to `length`, or refused if that is 0."""
    if isinstance(result, Mapping) and any(str(key).lower().startswith("x_") for key in result):
        return _from_dict(result, reference, length)
    if isinstance(result, tuple | list) and len(result) == 2 and all(map(_is_set, result)):
        pairs = {"train": result[0], "test": result[1]}
    elif _is_set(result) or isinstance(result, Examples):
        pairs = {"train": result}
    elif hasattr(result, "__array__") or isinstance(result, list):
        pairs = {"train": (result, None)}
    elif isinstance(result, Mapping):
        return _from_dict(result, reference, length)
    else:
        size = f" of {len(result)}" if isinstance(result, tuple) else ""
        raise UsageError(f"{reference} returned a {type(result).__name__}{size}. {_RETURNS}")
    return RawDataset(
        {split: _part(split, reference, length, *given) for split, given in pairs.items()}
    )


def _is_set(value: Any) -> bool:
    """Whether it is (x, y) or (x, y, weights). A list of three is rows, not a set."""
    if isinstance(value, tuple) and len(value) == 3:
        return _is_pair(value[:2]) and not isinstance(value[0], tuple)
    return _is_pair(value)


def _is_pair(value: Any) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    inputs = value[0]
    nested = isinstance(inputs, list) and isinstance(value, tuple)
    return nested or isinstance(inputs, Mapping | tuple) or len(getattr(inputs, "shape", ())) > 0


def _from_dict(result: Mapping[Any, Any], reference: str, length: int) -> RawDataset:
    endings = {"train": "train", "test": "test"}
    endings |= dict.fromkeys(("validation", "val", "valid"), "validation")
    valid = [*(f"{role}_{ending}" for ending in endings for role in "xyw"), "class_names"]
    given = {str(key).lower(): value for key, value in result.items() if value is not None}
    for key in given:
        if key not in valid:
            raise UsageError(f"{reference} returned a dict with {key!r}. {suggest(key, valid)}")
        if key.startswith(("y_", "w_")) and f"x{key[1:]}" not in given:
            raise UsageError(f"{reference} returned {key} but no x{key[1:]}. Add it.")
    parts = {
        split: _part(ending, reference, length, *(given.get(f"{role}_{ending}") for role in "xyw"))
        for ending, split in endings.items()
        if f"x_{ending}" in given
    }
    if not parts:
        raise UsageError(f"{reference} returned no x_train. {_RETURNS}")
    return RawDataset(parts, class_names=tuple(map(str, given.get("class_names", ()))))


def _part(
    split: str, reference: str, length: int, inputs: Any, targets: Any, weights: Any = None
) -> Part:
    name, label_name, weights_name = (f"{reference}: {role}_{split}" for role in "xyw")
    if inputs is None:
        raise UsageError(f"{name} is None, not an array with a row an example.")
    if length:
        inputs = ragged.padded(inputs, name, length)
        targets = ragged.padded(targets, label_name, length)
        weights = ragged.padded(weights, weights_name, length)
    # Where both are lists of arrays, or the labels alone are, it is the labels that are refused.
    is_list = isinstance(targets, list | tuple) and targets and np.ndim(targets[0])
    inputs = arrays_of(inputs, name, None if is_list else count_rows(targets))
    targets = arrays_of(targets, label_name, count_rows(inputs))
    check_named_labels(targets, label_name)
    weights = arrays_of(weights, weights_name, count_rows(inputs))
    return arrays.make_part(inputs, targets, name, label_name, (), weights, weights_name)


def _labels(raw: RawDataset) -> Layout:
    """In code, the type says what labels are: floats are quantities, and integers are classes."""
    part = raw.parts.get("train")
    if part is None or part.labels is None or raw.class_names:
        return {}
    if isinstance(part.labels, dict):
        return labels.named(part.labels)
    targets: Column = part.labels
    if targets.dtype.kind == "O":
        return {}
    if several_integers(targets):
        return {"labels": "integers"}
    if targets.dtype.kind == "f":
        return {"labels": "regression"}
    values = whole(targets).reshape(-1)
    wrong = (values < 0) | (values.astype(np.int64) >= labels.MAX_CLASSES)
    if wrong.any():
        raise UsageError(
            f"{part.where(int(wrong.argmax()))}: the label {values[wrong][0]} is out of range. "
            "Number classes from 0, or return floats for a regression."
        )
    every = [whole(one.labels) for one in raw.parts.values() if is_integer(one.labels)]
    highest = max(int(one.max()) for one in every)
    return labels.numbered(min(highest + 1, labels.MAX_CLASSES))


def _check_split(split: Any, name: str, dataset: Dataset, reference: str) -> None:
    if isinstance(split, Generated) if name == "train" else split is None:
        return
    if not isinstance(split, Split) or not len(split):
        raise UsageError(
            f"{reference}: `{name}` must be a trainer.Split with at least one example."
        )
    first = split.take(np.arange(1))
    if not isinstance(first, Examples) or not all(
        isinstance(a, np.ndarray) for a in first.arrays()
    ):
        raise UsageError(
            f"{reference}: {name}.take must return trainer.Examples of NumPy arrays. Give several "
            "inputs, labels or weights as a dict of arrays."
        )
    check_named_labels(first.labels, f"{reference}: {name}'s labels")
    sample_weights.check(first.weights, first.labels, 1, f"{reference}: {name}'s weights")
    if isinstance(dataset.train, Split):
        train = dataset.train.take(np.arange(1))
        own, trained = describe(first.inputs), describe(train.inputs)
        if own != trained:
            raise UsageError(f"{reference}: {name} has inputs {own}, and train has {trained}.")
        if isinstance(train.labels, dict) or isinstance(first.labels, dict):
            part = Part(first.inputs, first.labels, lambda _: f"{reference}: {name}")
            is_named = isinstance(train.labels, dict)
            labels.convert(part, labels.named(train.labels) if is_named else {"labels": "index"})
    if isinstance(first.labels, dict):
        if dataset.class_names:
            raise labels.named_with_classes(reference)
        return
    one_each = first.labels is not None and not several_integers(first.labels)
    if one_each and first.labels.dtype.kind in "iu" and not dataset.class_names:
        raise UsageError(
            f"{reference}: the labels are integers, so give the Dataset its class_names. For a "
            "regression, make them floats."
        )
