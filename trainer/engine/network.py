"""A task's variables and layers by name, and the scope in which they are traced."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import device_names, internals, patterns, scopes
from trainer.base.errors import UsageError, suggest
from trainer.engine import recurrent
from trainer.randomness import LayerDraws
from trainer.task import Task


class Network:
    """Wraps a task whose model is built."""

    def __init__(self, task: Task, place: Sequence[str] = ()) -> None:
        self.task = task
        self.variables: dict[str, keras.Variable] = {}
        for variable in task.model.weights:
            path, repeat = variable.path, 1
            while path in self.variables:  # layers of one name in different sub-models
                repeat += 1
                path = f"{variable.path}_{repeat}"
            self.variables[path] = variable
        self._paths = {id(variable): path for path, variable in self.variables.items()}
        trainable = {id(variable) for variable in task.model.trainable_weights}
        self.trainable = [path for path, v in self.variables.items() if id(v) in trainable]
        # By path, such as `block2/attention/query`. The model's own is its name.
        self._rooted = dict(_walk(task.model))
        self.layers = {_short(path): layer for path, layer in self._rooted.items()}
        if len(self.layers) < len(self._rooted):  # a layer has the name of its model
            self.layers = dict(self._rooted)
        self._owners = {
            self._paths[id(variable)]: path
            for path, layer in self.layers.items()  # outer layers first, so inner ones win
            for variable in layer.weights
            if id(variable) in self._paths
        }
        self.layer_pins = self._match(place)
        self.variable_pins = {
            self._paths[id(variable)]: device
            for name, device in self.layer_pins.items()  # outer layers first, so inner ones win
            for variable in self.layers[name].weights
        }

    def layer_of(self, path: str) -> str | None:
        """The path of the layer that has the variable with this path."""
        return self._owners.get(path)

    def scope_of(self, path: str) -> str:
        """The name scope of ops that serve this variable."""
        owner = self.layer_of(path)
        return f"{scopes.layer(owner)}/{scopes.variable(path)}" if owner else scopes.variable(path)

    def specs(self, but: Collection[str] = ()) -> dict[str, tf.TensorSpec]:
        return {
            p: tf.TensorSpec(v.shape, v.dtype) for p, v in self.variables.items() if p not in but
        }

    def where_used(self, weights: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Loops, and some gradients, go to their input's device, which may be a remote one's."""
        placed = {}
        for path, weight in weights.items():
            with tf.device(self.variable_pins.get(path, "")), tf.name_scope(self.scope_of(path)):
                placed[path] = tf.identity(weight)
        return placed

    def tables(self) -> dict[str, keras.Layer]:
        """The plain embedding layers, by the path of their table."""
        return {
            self._paths[id(layer.embeddings)]: layer
            for layer in self.layers.values()
            if type(layer).call is keras.layers.Embedding.call
            and layer.built
            and id(layer.embeddings) in self._paths
        }

    def layers_on(self, gpus: Collection[str], towers: Sequence[str]) -> list[keras.Layer]:
        """The layers that run on these devices alone, as pinned or else on every tower."""

        pins = {
            id(inner): device
            for path, device in self.layer_pins.items()  # outer layers first, so inner ones win
            for _, inner in _walk(self.layers[path])
        }
        return [
            layer
            for layer in self.layers.values()
            if set([pins[id(layer)]] if id(layer) in pins else towers) <= set(gpus)
        ]

    def values(self) -> dict[str, np.ndarray]:
        return {path: variable.numpy() for path, variable in self.variables.items()}

    def assign(self, values: Mapping[str, Any]) -> None:
        for path, value in values.items():
            self.variables[path].assign(value)
        for layer in self.layers.values():
            # It computes with a copy of its statistics, which only this call refreshes.
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()

    @contextlib.contextmanager
    def tracing(
        self, values: Mapping[str, tf.Tensor], draws: LayerDraws, cudnn: Sequence[keras.Layer] = ()
    ) -> Iterator[keras.StatelessScope]:
        """Inside, the model reads `values`, and its other variables in place, and writes none.

        `cudnn` has the layers that may use cuDNN's recurrent op.
        """
        scope = keras.StatelessScope(collect_losses=True, initialize_variables=False)
        for path, variable in self.variables.items():
            scope.add_update((variable, values.get(path, variable.value)))
        tables = {id(layer) for layer in self.tables().values()}
        with contextlib.ExitStack() as stack:
            for name, layer in self.layers.items():
                call = (
                    functools.partial(_look_up, layer, scope) if id(layer) in tables else layer.call
                )
                stack.enter_context(_calling(layer, name, call, self.layer_pins.get(name)))
            stack.enter_context(draws.installed())
            stack.enter_context(recurrent.cudnn_only_for(cudnn))
            yield stack.enter_context(scope)

    def _match(self, place: Sequence[str]) -> dict[str, str]:
        """The device of each pinned layer. A pattern matches a layer's name or its path."""
        pins: dict[str, str] = {}
        for pattern, device in map(device_names.rule, place):
            matched = [
                path
                for (path, layer), rooted in zip(self.layers.items(), self._rooted, strict=True)
                if patterns.matches(pattern, layer.name, rooted, _short(rooted))
            ]
            if not matched:
                listed = dict.fromkeys(layer.name for layer in self.layers.values())
                raise UsageError(
                    f"--place: {pattern!r} matches no layer. {suggest(pattern, listed, most=200)}"
                )
            if all(path in pins for path in matched):
                raise UsageError(
                    f"--place: earlier rules already pin all that {pattern!r} matches, and the "
                    "first match wins. Put this rule first, or drop it."
                )
            pins = dict.fromkeys(matched, device) | pins
        return {path: pins[path] for path in self.layers if path in pins}


def _short(rooted: str) -> str:
    return rooted.partition("/")[2] or rooted


def _walk(
    layer: keras.Layer, parent: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, keras.Layer]]:
    seen = set() if seen is None else seen
    seen.add(id(layer))
    yield parent + layer.name, layer
    used: set[str] = set()
    for child in internals.sublayers(layer):
        if id(child) not in seen and not isinstance(child, keras.layers.InputLayer):
            twin = f"{len(seen)}/" if child.name in used else ""
            used.add(child.name)
            yield from _walk(child, f"{parent}{layer.name}/{twin}", seen)


@contextlib.contextmanager
def _calling(
    layer: keras.Layer, path: str, call: Callable[..., Any], device: str | None
) -> Iterator[None]:
    """Gives a layer's ops its path, and its device if it is pinned."""

    @functools.wraps(layer.call)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        pinned = tf.device(device) if device else contextlib.nullcontext()
        with tf.name_scope(scopes.layer(path)), pinned:
            return call(*args, **kwargs)

    before = vars(layer).get("call")
    vars(layer)["call"] = scoped
    try:
        yield
    finally:
        del vars(layer)["call"]
        if before:
            vars(layer)["call"] = before


def _look_up(layer: keras.Layer, scope: keras.StatelessScope, inputs: tf.Tensor) -> tf.Tensor:
    """An embedding that gathers and then casts. Keras's reads, and may cast, the whole table."""
    table = scope.get_current_value(layer.embeddings)
    in_place = (
        tf.device(table.device) if isinstance(table, tf.Variable) else contextlib.nullcontext()
    )
    ids = tf.cast(inputs, tf.int64)
    ids = tf.where(ids < 0, ids + layer.input_dim, ids)
    with in_place:
        rows = tf.gather(table, ids)
    return tf.cast(rows, layer.compute_dtype)
