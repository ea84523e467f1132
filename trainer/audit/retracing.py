"""Finds the user's `tf.function`s that are traced again and again."""

import collections
import contextlib
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.assembly.experiment import Experiment
from trainer.audit.program import Program
from trainer.base import scopes
from trainer.data import Generated

TOO_MANY = 5  # where TensorFlow's own warning starts
_TRACED_NAME = re.compile(r"__(?:inference|forward)_(.*)_\d+")
_LIBRARIES = ("keras", "tensorflow", "builtins")


class Retraced(NamedTuple):
    function: str
    layer: str | None
    traces: int
    while_training: bool  # else while the step was built


def in_graph(program: Program) -> list[Retraced]:
    """Functions that one layer calls in many versions, though the tensors' types are the same."""
    versions = collections.defaultdict(set)
    loaded = tuple(call.name for call in program.calls if "restored_function_body" in call.function)
    for call in program.calls:
        # A SavedModel gives the functions of all its layers one name.
        if (match := _TRACED_NAME.fullmatch(call.function)) and not call.name.startswith(loaded):
            origin = scopes.origin(call.name)
            if origin.phase:  # the engine's own calls are outside the phases
                versions[match[1], origin.layer, origin.tower, call.specs].add(call.function)
    most: dict[tuple[str, str | None], int] = {}
    for (name, layer, *_), functions in versions.items():
        most[name, layer] = max(most.get((name, layer), 0), len(functions))
    return [Retraced(*key, count, False) for key, count in most.items() if count >= TOO_MANY]


class Watch:
    """Counts the traces made while steps run, as by a Python callback or a generator."""

    def __init__(self, experiment: Experiment) -> None:
        owners = [(layer, path) for path, layer in experiment.network.layers.items()]
        self._of_model = {
            function: name
            for owner, name in [(experiment.task, None), *owners]
            for function in _of_object(owner)
        }
        self._in_steps: collections.Counter[Any] = collections.Counter()
        train = experiment.data.dataset.train
        # A generator runs between the calls too, so all of its traces count.
        found = _in_reach_of(train.batches) if isinstance(train, Generated) else ()
        self._of_generator = {function: _traces(function) for function in found}

    @contextlib.contextmanager
    def steps(self) -> Iterator[None]:
        before = {function: _traces(function) for function in self._of_model}
        yield
        self._in_steps.update({f: _traces(f) - count for f, count in before.items()})

    def retraced(self) -> list[Retraced]:
        counts = dict(self._in_steps)
        counts |= {f: _traces(f) - count for f, count in self._of_generator.items()}
        return [
            Retraced(getattr(f, "__name__", "function"), self._of_model.get(f), count, True)
            for f, count in counts.items()
            if count >= TOO_MANY
        ]


def _traces(function: Any) -> int:
    return function.experimental_get_tracing_count()


def _is_traced(value: Any) -> bool:
    return isinstance(value, tf.types.experimental.PolymorphicFunction)


def _of_object(owner: Any) -> Iterator[Any]:
    """Its attributes and methods that are `tf.function`s, and those in its methods' reach."""
    yield from filter(_is_traced, vars(owner).values())
    own = (kind for kind in type(owner).__mro__ if kind.__module__.split(".")[0] not in _LIBRARIES)
    for kind in own:
        for name, member in vars(kind).items():
            yield from [getattr(owner, name)] if _is_traced(member) else _in_reach_of(member)


def _in_reach_of(function: Any) -> Iterator[Any]:
    """The `tf.function`s in a Python function's module and in its closure."""
    function = getattr(function, "func", function)
    if not isinstance(function, types.FunctionType):
        return
    yield from filter(_is_traced, list(function.__globals__.values()))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield from filter(_is_traced, [cell.cell_contents])
