"""A task's variables and layers by name, and the scope in which they are traced."""

import contextlib
import copy
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import console, device_names, internals, patches, patterns, scopes
from trainer.base.errors import UsageError, suggest
from trainer.engine.model import (
    custom_gradients,
    embeddings,
    per_example,
    recomputation,
    recurrent,
    summaries,
    tapes,
)
from trainer.engine.model.live_optimizer import LiveOptimizer
from trainer.engine.model.weight_scope import WeightScope
from trainer.kernels import batch_norm, conv_products, gelu, keras_attention, lora, matmul, max_pool
from trainer.kernels.choice import PORTABLE, Kernels
from trainer.randomness import LayerDraws
from trainer.run_folder.bundles import Stored
from trainer.run_folder.checkpoint_keys import BESIDE_MODEL, OF_OPTIMIZER
from trainer.task import Task


class Network:
    """Wraps a task whose model is built.

    Layers that the task keeps beside its model, such as a teacher, are placed and saved like the
    model's, under `task.ATTRIBUTE/`, and are never trained.
    """

    def __init__(
        self,
        task: Task,
        place: Sequence[str] = (),
        remat: Sequence[str] = (),
        trains: bool = True,
    ) -> None:
        """Unless it `trains`, a model is not refused for what training would get wrong."""
        self.task, self._trains = task, trains
        self.variables: dict[str, keras.Variable] = {}
        self._paths: dict[int, str] = {}
        self._warned: set[str] = set()
        self._noted: set[str] = set()  # which its views share
        kept = {f"{BESIDE_MODEL}{name}/": layer for name, layer in _attributes(task, keras.Layer)}
        kept = {prefix: layer for prefix, layer in kept.items() if layer is not task.model}
        self._roots = {"": task.model} | kept
        for prefix, root in self._roots.items():
            for variable in (v for v in root.weights if id(v) not in self._paths):
                path, repeat = prefix + variable.path, 1
                while path in self.variables:  # layers of one name in different sub-models
                    repeat += 1
                    path = f"{prefix}{variable.path}_{repeat}"
                self.variables[path], self._paths[id(variable)] = variable, path
        own = set(map(id, task.model.weights))
        self.beside_model = [path for path, v in self.variables.items() if id(v) not in own]
        self.trainable = self.trainable_now()
        self._differentiable = [self.variables[path] for path in self.trainable]  # in any phase
        # By path, such as `block2/attention/query`. The model's own is its name.
        seen: set[int] = set()
        self._rooted = dict(_walk(task.model, "", seen))
        inside = set(seen)
        for prefix, root in kept.items():
            if id(root) not in seen:
                self._rooted |= _walk(root, f"task/{prefix}", seen)
        self.layers = {_short(path): layer for path, layer in self._rooted.items()}
        if len(self.layers) < len(self._rooted):  # a layer has the name of its model
            self.layers = dict(self._rooted)
        self._owners = {
            self._paths[id(variable)]: path
            for path, layer in self.layers.items()  # outer layers first, so inner ones win
            for variable in layer.weights
            if id(variable) in self._paths and (id(layer) in inside or id(variable) not in own)
        }
        self.layer_pins = self._match(place)
        self.variable_pins = {
            self._paths[id(variable)]: device
            for name, device in self.layer_pins.items()  # outer layers first, so inner ones win
            for variable in self.layers[name].weights
        }
        # Where a pass that runs op by op puts the layers of a pipeline, and their weights.
        self._stage_of_layer: dict[str, str] = {}
        self._stage_of_weight: dict[str, str] = {}
        self.recomputed = self._to_recompute(remat)
        self.is_in_use = False  # whether the caller reads and sets the variables between steps
        self.optimizers: Sequence[keras.Optimizer] = ()
        self.live_optimizer: LiveOptimizer | None = None  # unless the model's own step uses it

    def keep_state_of(self, optimizers: Sequence[keras.Optimizer]) -> None:
        """Those of a model's own `train_step`. Their variables are then placed as weights are."""
        self.optimizers = optimizers
        self.live_optimizer = None if optimizers else LiveOptimizer(self.task.model)
        for number, optimizer in enumerate(optimizers):
            for index, variable in enumerate(optimizer.variables):
                if id(variable) not in self._paths:
                    path = self._paths[id(variable)] = f"{OF_OPTIMIZER}{number}/{index}"
                    self.variables[path] = variable

    @property
    def weights(self) -> dict[str, keras.Variable]:
        """The variables, without those of optimizers."""
        return {p: v for p, v in self.variables.items() if not p.startswith(OF_OPTIMIZER)}

    @property
    def has_summaries(self) -> bool:
        """Whether a trace has called `tf.summary`, with a writer or without."""
        return "summary" in self._noted

    def trainable_now(self) -> list[str]:
        """The paths of the model's trainable weights, which the user's code may have changed."""
        trainable = {id(variable) for variable in self.task.model.trainable_weights}
        return [path for path, v in self.variables.items() if id(v) in trainable]

    def path_of(self, variable: Any) -> str | None:
        return self._paths.get(id(variable))

    def served_by_optimizers(self) -> dict[str, str]:
        """The weight that each slot of an optimizer is for. Keras names a slot after it."""
        paths = {v.path.replace("/", "_"): p for p, v in self.weights.items() if v.trainable}
        found = {}
        for path in self.variables.keys() - self.weights.keys():
            words = self.variables[path].name.split("_")
            starts = ("_".join(words[:count]) for count in range(len(words), 0, -1))
            if weight := next(filter(None, map(paths.get, starts)), None):
                found[path] = weight
        return found

    def matching(self, pattern: str, flag: str) -> list[str]:
        """The paths of the layers whose name or path matches. It refuses to find none."""
        matched = [
            path
            for (path, layer), rooted in zip(self.layers.items(), self._rooted, strict=True)
            if patterns.matches(pattern, layer.name, rooted, _short(rooted))
        ]
        if not matched:
            listed = dict.fromkeys(layer.name for layer in self.layers.values())
            raise UsageError(
                f"--{flag}: {pattern!r} matches no layer. {suggest(pattern, listed, most=200)}"
            )
        return matched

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
            device = self.variable_pins.get(path) or self._stage_of_weight.get(path, "")
            with tf.device(device), tf.name_scope(self.scope_of(path)):
                placed[path] = tf.identity(weight)
        return placed

    def run_on(self, layers: Mapping[str, str], weights: Mapping[str, str]) -> None:
        """Gives devices to layers, by their paths in op names, and to weights. Pins come first."""
        pinned = {id(inner) for path in self.layer_pins for _, inner in _walk(self.layers[path])}
        for path, layer in self.layers.items():
            if id(layer) not in pinned and (device := layers.get(scopes.as_read_back(path))):
                self._stage_of_layer[path] = device
        self._stage_of_weight.update(weights)

    def tables(self) -> dict[str, keras.Layer]:
        """The plain embedding layers, by the path of their table."""
        return {
            self._paths[id(layer.embeddings)]: layer
            for layer in self.layers.values()
            if embeddings.is_plain(layer) and id(layer.embeddings) in self._paths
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

    def for_phase(self, task: Task, trainable: Collection[str]) -> "Network":
        """The same variables and layers, of which this task trains only some."""
        view = copy.copy(self)
        view.task, view.trainable = task, [path for path in self.trainable if path in trainable]
        return view

    def in_shards(
        self, names: Mapping[str, Sequence[str]], held: Mapping[str, Sequence[tf.Variable]]
    ) -> "Network":
        """A view with a variable for each of a weight's names. `held` has this worker's storage."""
        view = copy.copy(self)
        view.trainable = [name for path in self.trainable for name in names[path]]
        view.variables = {}
        for path, variable in self.variables.items():
            for name in names[path]:
                is_part = name != path and name in held
                view.variables[name] = (
                    internals.twin(variable, held[name][0]) if is_part else variable
                )
                if path in self._owners:
                    self._owners[name] = self._owners[path]
        return view

    def train_only(self, reached: Collection[str]) -> None:
        """As Keras does, it leaves the other trainable weights alone, with a warning."""
        if idle := [path for path in self.trainable if path not in reached]:
            more = f" and {len(idle) - 8} more" if len(idle) > 8 else ""
            self.warn(
                f"No gradient reaches {', '.join(idle[:8])}{more}, so training leaves "
                f"{'them' if idle[1:] else 'it'} unchanged. Look for an unused output or an op "
                "with no gradient. If that is meant, set trainable=False there."
            )
        self.trainable = [path for path in self.trainable if path in reached]

    def warn(self, text: str) -> None:
        """Once, however often the model is traced."""
        if text not in self._warned:
            self._warned.add(text)
            console.warn(text)

    def task_variables(self) -> dict[str, tf.Variable]:
        """Those that the task keeps and that are no weights, by their attributes."""
        found = {
            BESIDE_MODEL + name: internals.storage_of(v) if isinstance(v, keras.Variable) else v
            for name, v in _attributes(self.task, (keras.Variable, tf.Variable))
        }
        weights = {id(internals.storage_of(variable)) for variable in self.variables.values()}
        return {name: variable for name, variable in found.items() if id(variable) not in weights}

    def values(self) -> dict[str, np.ndarray]:
        return {path: variable.numpy() for path, variable in self.weights.items()}

    def view(self, path: str) -> np.ndarray:
        """A variable's present value, read-only, and with no copy if it is on the host."""
        return internals.view(internals.storage_of(self.variables[path]))

    def assign(self, values: Mapping[str, Any]) -> None:
        for path, value in values.items():
            variable = self.variables[path]  # Keras's would read all of a value that is on the disk
            (internals.storage_of(variable) if isinstance(value, Stored) else variable).assign(
                value
            )
        for layer in self.layers.values():
            # It computes with a copy of its statistics, which only this call refreshes.
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()

    @contextlib.contextmanager
    def tracing(
        self,
        values: Mapping[str, tf.Tensor],
        draws: LayerDraws,
        kernels: Kernels = PORTABLE,
        differentiated: bool = False,
    ) -> Iterator[WeightScope]:
        """Inside, the model reads `values`, and its other variables in place, and writes none.

        A pass that will be `differentiated` marks what to recompute, and has the forms of ops
        whose gradients cost least.
        """
        scope = WeightScope(
            [(v, values.get(path, v.value)) for path, v in self.variables.items()],
            [self.variables[path] for path in self.trainable],
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(kernels.installed())
            stack.enter_context(keras_attention.installed(self.layers.values()))
            stack.enter_context(lora.installed())
            for cheaper in (batch_norm, max_pool, gelu, conv_products) if differentiated else ():
                stack.enter_context(cheaper.installed())
            if differentiated or kernels.is_partitioned:
                stack.enter_context(matmul.installed())
            stack.enter_context(embeddings.checked(scope, self.tables().values()))
            for name, layer in self.layers.items():
                again = differentiated and name in self.recomputed
                device = self.layer_pins.get(name) or self._stage_of_layer.get(name)
                stack.enter_context(_calling(layer, name, device, again, scope))
            stack.enter_context(draws.installed())
            stack.enter_context(summaries.tagged_as_in_keras(lambda: self._noted.add("summary")))
            stack.enter_context(patches.CTC_LOSS.wrapped(per_example.ctc_loss))
            stack.enter_context(custom_gradients.installed(scope, draws, self._trains))
            stack.enter_context(tapes.seeing(scope, self._differentiable))
            stack.enter_context(recurrent.cudnn_only_for(kernels.cudnn_layers))
            yield stack.enter_context(scope)
        if self._trains:
            self._refuse_lost_state(scope)

    def _refuse_lost_state(self, scope: WeightScope) -> None:
        for prefix, root in self._roots.items():
            if late := [v for v in root.weights if id(v) not in self._paths]:
                raise UsageError(
                    f"{prefix}{late[0].path} was made after the model was built, so it would be "
                    "neither trained nor saved. Build its layer in the model's function, with "
                    "`build(shape)` or a first call."
                )
        if not scope.strays:
            return
        holders = [self.task, *self.layers.values()]
        held = {id(v) for holder in holders for _, v in _attributes(holder, keras.Variable)}
        for variable in (v for v in scope.strays if id(v) in held):
            raise UsageError(
                f"The forward pass assigns to {variable.path}, which is not among the model's "
                "weights, so the value would be lost. Make it with "
                "`add_weight(trainable=False)` in a layer, or keep it in `Task.row_state`."
            )

    def _match(self, place: Sequence[str]) -> dict[str, str]:
        """The device of each pinned layer."""
        pins: dict[str, str] = {}
        for pattern, device in map(device_names.rule, place):
            matched = self.matching(pattern, "place")
            if all(path in pins for path in matched):
                raise UsageError(
                    f"--place: earlier rules already pin all that {pattern!r} matches, and the "
                    "first match wins. Put this rule first, or drop it."
                )
            pins = dict.fromkeys(matched, device) | pins
        return {path: pins[path] for path in self.layers if path in pins}

    def _to_recompute(self, remat: Sequence[str]) -> list[str]:
        """The outermost layers that match, but never the whole model, which would save nothing."""
        matched: set[str] = set()
        for pattern in remat:
            own = [
                p for p in self.matching(pattern, "remat") if self.layers[p] is not self.task.model
            ]
            if not own:
                raise UsageError(
                    f"--remat: {pattern!r} is the whole model, whose activations would all be in "
                    "memory again in the backward pass. Name its blocks, or use --remat='*'."
                )
            matched.update(own)
        inner = {id(each) for path in matched for _, each in list(_walk(self.layers[path]))[1:]}
        return [p for p, layer in self.layers.items() if p in matched and id(layer) not in inner]


def _short(rooted: str) -> str:
    return rooted.partition("/")[2] or rooted


def _attributes(holder: Any, kind: type | tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """The attributes of this kind by name, with those in lists, tuples and dicts."""

    def within(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, kind):
            yield name, value
        elif depth and isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                if not isinstance(item, str | bytes | int | float):
                    yield from within(f"{name}.{key}", item, depth - 1)

    for name, value in vars(holder).items():
        yield from within(name, value, depth=2)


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
    layer: keras.Layer, path: str, device: str | None, recomputed: bool, scope: WeightScope
) -> Iterator[None]:
    """Gives a layer's ops its path, and its device if it is pinned."""
    call = per_example.call_of(layer, scope)
    call = functools.partial(recomputation.call_layer, layer, call) if recomputed else call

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
