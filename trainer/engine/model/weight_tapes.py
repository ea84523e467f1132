"""Takes over `tape.gradient` by the model's weights, in a model's own `train_step`.

That is where the micro-batches' gradients are summed, so the code after it sees those of the global
batch. A gradient by anything else, such as the inputs, is left to the tape.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import graph_internals, internals, patches
from trainer.engine.model.weight_scope import WeightScope

_OPEN = contextvars.ContextVar[Sequence[tf.GradientTape]]("open_tapes", default=())


class Request(NamedTuple):
    """The gradients that a tape was asked for, in terms of its graph."""

    target: tf.Tensor  # a scalar
    sources: dict[str, list[tf.Tensor]]  # the values that each weight has had, by its path
    stops: list[tf.Tensor]  # what the recorded ops read from ops that the tape did not record


Differentiate = Callable[[Request], Mapping[str, tf.Tensor]]


@dataclass
class _Log:
    tape: tf.GradientTape  # held, so that no other has its `id`
    watches_all: bool
    watched: set[int] = field(default_factory=set)  # the `id` of variables
    edges: list[int] = field(default_factory=list)  # the ops so far, at each start and each stop


def open_tapes() -> list[tf.GradientTape]:
    """Those of `train_step` that are recording."""
    return list(_OPEN.get())


class WeightTapes:
    def __init__(
        self,
        scope: WeightScope,
        variables: Mapping[str, keras.Variable],
        differentiate: Differentiate,
    ) -> None:
        """`differentiate` serves a pass that is traced."""
        self._scope, self._variables, self._differentiate = scope, variables, differentiate
        self._versions = {id(v): [scope.get_current_value(v)] for v in variables.values()}
        self._logs: dict[int, _Log] = {}
        self._open: list[tf.GradientTape] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        stand_ins: dict[str, Callable[..., Any]] = {
            "__init__": self._init,
            "_push_tape": self._push,
            "_pop_tape": self._pop,
            "watch": self._watch,
            "gradient": self._gradient,
        }
        self._scope.versions, self._scope.on_version = self._versions, self._watch_version
        with contextlib.ExitStack() as stack:
            stack.callback(_OPEN.reset, _OPEN.set(self._open))
            for name, stand_in in stand_ins.items():
                stack.enter_context(patches.TAPE[name].wrapped(stand_in))
            yield

    def _watch_version(self, value: tf.Tensor) -> None:
        """Op by op, a tape that is open must be told of a weight's new value."""
        for tape in self._open if tf.executing_eagerly() and value.dtype.is_floating else ():
            tape.watch(value)

    def _init(
        self, stock: Any, tape: Any, persistent: bool = False, watch_accessed_variables: bool = True
    ) -> None:
        stock(tape, persistent, watch_accessed_variables)
        self._logs[id(tape)] = _Log(tape, watch_accessed_variables)

    def _push(self, stock: Any, tape: tf.GradientTape) -> None:
        stock(tape)
        if log := self._logs.get(id(tape)):
            log.edges.append(tf.compat.v1.get_default_graph().version)
            self._open.append(tape)

    def _pop(self, stock: Any, tape: tf.GradientTape) -> None:
        stock(tape)
        if log := self._logs.get(id(tape)):
            log.edges.append(tf.compat.v1.get_default_graph().version)
            self._open.remove(tape)

    def _watch(self, stock: Any, tape: tf.GradientTape, tensor: Any) -> None:
        stock(tape, tensor)
        if log := self._logs.get(id(tape)):
            paths = filter(None, self._paths_of(tf.nest.flatten(tensor)))
            log.watched.update(id(self._variables[path]) for path in paths)

    def _gradient(
        self,
        stock: Any,
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        flat, log = tf.nest.flatten(sources), self._logs.get(id(tape))
        paths = self._paths_of(flat)
        if log is None or not any(paths) or self._scope.in_loop_or_branch():
            return stock(tape, target, sources, output_gradients, unconnected_gradients)
        weights = {path: self._variables[path] for path in filter(None, paths)}
        versions = {
            path: list(self._versions[id(v)])
            for path, v in weights.items()
            if id(v) in log.watched or (log.watches_all and v.trainable)
        }
        others = [each for each, path in zip(flat, paths, strict=True) if not path]
        if tf.executing_eagerly():
            by_version, of_others = stock(tape, target, [versions, others], output_gradients)
            found = {path: _sum(own) for path, own in by_version.items()}
        else:
            request = _request(log, target, output_gradients, versions)
            of_others = stock(tape, target, others, output_gradients) if others else []
            found = dict(self._differentiate(request)) if request.sources else {}
        rest = iter(of_others)
        gradients = [found.get(path) if path else next(rest) for path in paths]
        if tf.UnconnectedGradients(unconnected_gradients) is tf.UnconnectedGradients.ZERO:
            pairs = zip(gradients, flat, strict=True)
            gradients = [tf.zeros_like(source) if g is None else g for g, source in pairs]
        return tf.nest.pack_sequence_as(sources, gradients)

    def _paths_of(self, sources: Sequence[Any]) -> list[str | None]:
        """A weight may be given as a Keras variable, as its storage, or as its `value`."""
        known = {
            id(form): path
            for path, v in self._variables.items()
            for form in (v, internals.storage_of(v), *self._versions[id(v)])
        }
        return [known.get(id(source)) for source in sources]


def _sum(gradients: Sequence[Any]) -> tf.Tensor | None:
    dense = [tf.convert_to_tensor(each) for each in gradients if each is not None]
    return tf.add_n(dense) if dense else None


def _request(
    log: _Log, target: Any, factors: Any, versions: Mapping[str, list[tf.Tensor]]
) -> Request:
    """It leaves out the values that no gradient reaches."""
    ops, edges = tf.compat.v1.get_default_graph().get_operations(), [*log.edges, None]
    recorded = {op for n in range(0, len(log.edges), 2) for op in ops[edges[n] : edges[n + 1]]}
    targets = [tf.convert_to_tensor(each) for each in tf.nest.flatten(target)]
    wanted = {value.name for own in versions.values() for value in own}
    seen, stops, waiting = set[str](), [], list(targets)
    while waiting:
        tensor = waiting.pop()
        has_gradient = (
            tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == "variant"
        )
        if tensor.name in seen or not has_gradient:
            continue
        seen.add(tensor.name)
        if tensor.name in wanted or tensor.op not in recorded:
            stops.append(tensor)
        elif graph_internals.is_differentiable(tensor.op):
            waiting += tensor.op.inputs
    reached = {path: [v for v in own if v.name in seen] for path, own in versions.items()}
    if factors is not None:
        pairs = zip(targets, tf.nest.flatten(factors), strict=True)
        targets = [t if f is None else t * tf.stop_gradient(tf.cast(f, t.dtype)) for t, f in pairs]
    scalars = [tf.reduce_sum(each) if each.shape.rank != 0 else each for each in targets]
    total = sum((tf.cast(each, scalars[0].dtype) for each in scalars[1:]), scalars[0])
    return Request(total, {path: own for path, own in reached.items() if own}, stops)
