"""A task's variables and layers by name, and the scope in which they are traced."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer import internals
from trainer.devices import names
from trainer.engine import recurrent, scopes
from trainer.engine.randomness import LayerDraws
from trainer.errors import UsageError, suggest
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
        self.layers = dict(_walk(task.model))
        self.layer_pins = self._match(place)
        self.variable_pins = {
            self._paths[id(variable)]: device
            for name, device in self.layer_pins.items()  # outer layers first, so inner ones win
            for variable in self.layers[name].weights
        }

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

        def devices(path: str) -> Sequence[str]:
            pins = [d for name, d in self.layer_pins.items() if f"{path}/".startswith(f"{name}/")]
            return pins[-1:] or towers

        return [layer for path, layer in self.layers.items() if set(devices(path)) <= set(gpus)]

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
                stack.enter_context(_calling(layer, call, self.layer_pins.get(name)))
            stack.enter_context(draws.installed())
            stack.enter_context(recurrent.cudnn_only_for(cudnn))
            yield stack.enter_context(scope)

    def _match(self, place: Sequence[str]) -> dict[str, str]:
        """The device of each pinned layer. A pattern matches a layer's name or its path."""
        pins: dict[str, str] = {}
        for pattern, device in map(names.rule, place):
            matched = [
                path
                for path, layer in self.layers.items()
                if any(
                    fnmatch.fnmatchcase(name, pattern)
                    for name in (layer.name, path, path.partition("/")[2])
                )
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
def _calling(layer: keras.Layer, call: Callable[..., Any], device: str | None) -> Iterator[None]:
    """Gives a layer's ops its name, and its device if it is pinned."""

    @functools.wraps(layer.call)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        pinned = tf.device(device) if device else contextlib.nullcontext()
        with tf.name_scope(scopes.layer(layer.name)), pinned:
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
