"""What a data source gives the engine. Nothing here needs TensorFlow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# One array, or a flat dict of them, with a row an example. Text is an object array of `str`.
Arrays = Any


def map_arrays(function: Callable[[Any], Any], arrays: Arrays) -> Arrays:
    """Applies a function to one array, or to each of a dict's. None stays None."""
    if isinstance(arrays, dict):
        return {name: function(array) for name, array in arrays.items()}
    return None if arrays is None else function(arrays)


def join_arrays(join: Callable[[Any], Any], parts: Sequence[Arrays]) -> Arrays:
    """Joins arrays, or dicts of them name by name, with a function such as `np.stack`."""
    if isinstance(parts[0], dict):
        return {name: join([part[name] for part in parts]) for name in parts[0]}
    return None if parts[0] is None else join(parts)


class _Pair(NamedTuple):
    inputs: Arrays
    labels: Arrays = None


class Examples(_Pair):
    """Some rows of a data set, in NumPy arrays that each have one row an example.

    It is the named tuple `(inputs, labels)` or, if it has weights, `(inputs, labels, weights)`.

    Attributes:
        inputs: An array, or a flat dict of arrays by name. Text is an object array of `str`.
        labels: int64 class numbers of shape (rows,), integers with more axes such as tags or pixel
            masks, or float targets; or a flat dict of arrays by the name of the model's output.
            None if there are none.
        weights: Sample weights, as floats of shape (rows,) or with more axes, such as one for each
            token; or a flat dict of them by the name of the output. None if there are none.
    """

    __slots__ = ()

    def __new__(cls, inputs: Arrays, labels: Arrays = None, weights: Arrays = None) -> "Examples":
        if weights is None and cls is not _WeightedExamples:
            return tuple.__new__(cls, (inputs, labels))
        return tuple.__new__(_WeightedExamples, (inputs, labels, weights))

    @property
    def weights(self) -> Arrays:
        return self._asdict().get("weights")

    def map(self, function: Callable[[Any], Any]) -> "Examples":
        """Returns new examples, with `function` applied to each of their arrays."""
        return Examples(*(map_arrays(function, field) for field in self))

    def bytes_per_example(self) -> float:
        """Returns the memory that one of these examples takes, on average."""

        def size(array: np.ndarray) -> int:
            is_text = array.dtype == object
            return sum(len(item) + 24 for item in array.flat) if is_text else array.nbytes

        return sum(map(size, self.arrays())) / len(self.arrays()[0])

    def arrays(self) -> list[Any]:
        """Returns every array: the inputs, any labels, any weights. A dict's go by name."""
        found = []
        for field in self:
            if isinstance(field, dict):
                found += [field[name] for name in sorted(field)]
            elif field is not None:
                found.append(field)
        return found

    def _replace(self, **fields: Arrays) -> "Examples":
        return Examples(**(self._asdict() | fields))


class _WeightedExamples(Examples):
    """A type of its own, as `tf.nest` takes a named tuple's length from its type's `_fields`."""

    __slots__ = ()
    _fields = ("inputs", "labels", "weights")  # type: ignore[assignment]

    @classmethod
    def _make(cls, fields: Iterable[Arrays]) -> Examples:  # type: ignore[override]
        return cls(*fields)

    def __repr__(self) -> str:
        return "Examples(inputs={!r}, labels={!r}, weights={!r})".format(*self)


class Split(ABC):
    """The training, validation or test examples of a data set, which can be read in any order.

    Subclass it, with `__len__` and `take`, for data that does not fit in memory or has a format of
    its own. The trainer shuffles and batches by choosing the rows to take, so a split does neither.
    """

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of examples."""

    @abstractmethod
    def take(self, rows: np.ndarray) -> Examples:
        """Reads some examples. It may be called from several threads at once.

        A row must give the same example every time. Random changes belong in `Task.augment`.

        Args:
            rows: A one-dimensional integer array of positions, from 0. They may repeat.

        Returns:
            The examples at `rows`, in that order, with the same shapes and types at every call.
        """

    def all_labels(self) -> Arrays:
        """Returns the labels of all examples in order, or None if the split has no labels.

        By default it reads the whole split. Override it if the labels can be had more cheaply.
        """
        return join_arrays(np.concatenate, [chunk.labels for chunk in self.chunks()])

    def chunks(self, rows: int = 4096) -> Iterator[Examples]:
        """Yields all examples in order, `rows` at a time. The last chunk may be smaller."""
        for start in range(0, len(self), rows):
            yield self.take(np.arange(start, min(start + rows, len(self))))


class ArraySplit(Split):
    """A split held in arrays."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples.arrays()[0])

    def take(self, rows: np.ndarray) -> Examples:
        return self.examples.map(lambda array: np.asarray(array[rows]))

    def all_labels(self) -> Arrays:
        return self.examples.labels


@dataclass(frozen=True)
class Generated:
    """Training data that a generator function makes on the fly, for use as `Dataset.train`.

    It has no epochs, so the run needs --steps. A generator that ends early is a `RunError`.

    Attributes:
        batches: A generator function that yields `(inputs, labels)`, `(inputs, labels, weights)`
            or `inputs`, one global batch of exactly --batch_size rows at a time. It is called with
            those of the keywords `batch_size`, `seed` and `steps` that it names. `steps` iterates
            over the numbers of the steps, from 1, to make batches for. A function that takes it
            should make each batch from the seed and that number alone; it then resumes at once and
            can run in several processes (--feed_workers). Any other is run again from its start on
            a resume.
    """

    batches: Callable[..., Iterator[Any]]


@dataclass(frozen=True)
class Dataset:
    """The splits of a data set. Return one from a data function, or pass it as `dataset`.

    Attributes:
        train: The examples to train on, as a `Split`, `Generated` batches or a `tf.data.Dataset`.
        test: Examples to evaluate on, in any of those forms that ends, or None. Their results are
            recorded as `eval`.
        validation: More examples to evaluate on, or None. If there are some, --best_metric and
            --patience judge by them and not by `test`.
        class_names: The name of each class, in the order of the labels' numbers. Their count is
            `DataSpec.num_classes`. It is empty unless the labels are classes.
        name: What messages and the run folder call the data. By default, the value of --dataset.
    """

    train: Split | Generated
    test: Split | None = None
    validation: Split | None = None
    class_names: tuple[str, ...] = ()
    name: str = ""


@dataclass(frozen=True)
class DataSpec:
    """What a model's function is told about the data, as its first argument.

    It describes the raw examples, before `Task.encode` and `Task.prepare`. Shapes leave out the
    batch axis, so `keras.Input(spec.input_shape)` suits a model of one array. With
    --length_buckets, the length of a sequence is None.

    Attributes:
        input_shape: The shape of one example, or a dict of shapes if the inputs are a dict.
        num_classes: The number of classes, or None if the labels are not classes.
        input_dtype: The name of the inputs' type, such as "uint8", "float32" or "string", or a
            dict of names if the inputs are a dict.
        label_shape: The shape of one label, which is () for a class, or a dict of shapes if the
            labels are a dict. None if there are no labels.
        class_names: The name of each class, in the order of the labels' numbers, or ().
        label_dtype: The name of the labels' type, or a dict of names if the labels are a dict.
            None if there are no labels.
        labels_given_as: How class labels looked before they became class numbers: "one_hot" for
            rows of 0 and 1, "column" for the shape (N, 1), and "value" for numbers that were
            replaced by their positions, so that class `i` was `float(class_names[i])`. "float"
            is added if they were floats.
        float_targets: Whether the labels are arrays of several integers an example that nothing
            declared to be classes. A task's own `loss` gets those as floats.
        label_classes: For a table with several label columns, the names of the classes of each
            column that has classes. Otherwise None.
    """

    input_shape: Any
    num_classes: int | None
    input_dtype: Any = "float32"
    label_shape: Any = ()
    class_names: tuple[str, ...] = ()
    label_dtype: Any = None
    labels_given_as: tuple[str, ...] = ()
    float_targets: bool = False
    label_classes: dict[str, tuple[str, ...]] | None = None
