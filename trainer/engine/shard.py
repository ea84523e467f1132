"""A shard of a step: a pure function from weights and rows to gradients, state and metrics."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer import hashing, internals
from trainer.config.schema import Config
from trainer.data import DataSpec
from trainer.engine import passes, scopes
from trainer.engine.gradients import Gradient, dense
from trainer.engine.network import Network
from trainer.engine.passes import Rows
from trainer.engine.randomness import LayerDraws
from trainer.errors import UsageError

# Passing a table of this size by value, and summing its dense gradient, costs more than a step.
LARGE_TABLE_BYTES = 4 << 20
METRICS = "loop/metrics"
_STATEFUL_RANDOM = re.compile(
    r"Random|Multinomial|(Parameterized)?TruncatedNormal|Rng|Stateful(?!Part)"
)


class Inputs(NamedTuple):
    weights: dict[str, tf.Tensor]  # all but those read in place
    rows: Rows
    row_state: dict[str, tf.Tensor]
    step: tf.Tensor
    number: tf.Tensor  # the shard's
    loss_scale: tf.Tensor | None


class Sums(NamedTuple):
    """What a shard adds to the step. Each key is that of the variable that takes the total."""

    gradients: dict[str, Gradient]
    state: dict[str, tf.Tensor]


class ShardFunction:
    """Traces the shard once for each number of rows, however many shards there are."""

    def __init__(
        self,
        network: Network,
        spec: DataSpec,
        config: Config,
        lazy: Collection[str],
        cudnn: Sequence[keras.Layer],
    ) -> None:
        self._cudnn = cudnn
        self._network, self._spec, self._config = network, spec, config
        self._lazy = lazy  # variables whose gradient must stay sparse
        self._traced: dict[int, Any] = {}
        self.compiled = tf.function(self._for_xla, jit_compile=True, autograph=False)
        self.in_place = {
            path
            for path in network.tables()
            if config.xla != "on"
            and (
                path in network.variable_pins
                or size_of(network.variables[path]) >= LARGE_TABLE_BYTES
            )
        }
        self.foreign: set[str] = set()  # variables that a SavedModel's functions read themselves
        self.metric_names: list[str] = []
        self.depends_on_shards = False  # through batch statistics or random layers
        self.unseeded: list[str] = []  # ops that draw from a generator with state
        self.operations: list[tuple[str, str]] = []  # each op's name and type
        self.traces = 0

    def trace(self, like: Rows, row_state: dict[str, tf.TensorSpec]) -> Any:
        """The concrete function for rows of this spec."""
        count = like.ids.shape[0]
        if count not in self._traced:
            scalar = tf.TensorSpec((), tf.int64)
            weights = {
                p: tf.TensorSpec(v.shape, v.dtype)
                for p, v in self._network.variables.items()
                if p not in self.in_place
            }
            scale = tf.TensorSpec(()) if self._config.precision == "mixed_float16" else None
            function = tf.function(self._shard, autograph=False)
            self._traced[count] = function.get_concrete_function(
                Inputs(weights, like, row_state, scalar, scalar, scale)
            )
            self.operations = list(_operations(self._traced[count].graph))
            self.unseeded = [name for name, kind in self.operations if _STATEFUL_RANDOM.match(kind)]
        return self._traced[count]

    def __call__(self, inputs: Inputs, xla_level: str) -> Sums:
        if self._network.layer_pins or self.in_place:
            # A function's outputs pass through its caller's device, which would undo a pin.
            return self._shard(inputs)
        if xla_level == "off":
            return self._traced[inputs.rows.ids.shape[0]](inputs)
        return (self.compiled if xla_level == "shard" else self._for_xla)(inputs)

    def _for_xla(self, inputs: Inputs) -> Sums:
        # A loop's gradient gets the fixed sizes that XLA needs only if it is traced under XLA.
        has_loops = any(kind.endswith("While") for _, kind in self.operations)
        return (self._shard if has_loops else self._traced[inputs.rows.ids.shape[0]])(inputs)

    def _shard(self, inputs: Inputs) -> Sums:
        self.traces += 1
        network, config = self._network, self._config
        share = inputs.rows.ids.shape[0] / config.batch_size
        draws = LayerDraws(lambda: _key(config.seed, inputs.step, inputs.number))
        with tf.name_scope("forward"):
            # Some gradients colocate with their op's input, which must not be a remote variable.
            pins = network.variable_pins
            weights = {p: w if p in pins else _local(p, w) for p, w in inputs.weights.items()}
        with network.tracing(weights, draws, self._cudnn) as scope:
            before = {path: scope.get_current_value(v) for path, v in network.variables.items()}
            with tf.name_scope("input"):
                batch = passes.to_batch(
                    network.task, inputs.rows, config.seed, True, config.augment, inputs.row_state
                )
            with tf.name_scope("forward"):
                values = passes.measure(network.task, self._spec, batch)
                floatx = keras.config.floatx()
                sums = {
                    name: tf.reduce_sum(tf.cast(v, floatx)) / config.batch_size
                    for name, v in values.items()
                }
                # By its share of the rows each shard adds a part, and all add a regulariser once.
                for regulariser in network.task.model.losses:
                    sums["loss"] += tf.reduce_sum(tf.cast(regulariser, floatx)) * share
                loss = (
                    sums["loss"] if inputs.loss_scale is None else sums["loss"] * inputs.loss_scale
                )
            after = {path: scope.get_current_value(v) for path, v in network.variables.items()}
        self.metric_names = list(sums)
        self.depends_on_shards = draws.calls > 0 or any(after[p] is not before[p] for p in after)
        self._find_foreign()
        gradients = self._gradients(loss, before)

        with tf.name_scope("aggregate"):
            state = {METRICS: tf.cast(tf.stack(list(sums.values())), tf.float64)}
            for path, value in after.items():
                if value is not before[path]:
                    state[f"weights/{path}"] = self._share_of(path, value, share, inputs.number)
            state |= {f"rows/{name}": batch.state[name] for name in inputs.row_state}
        return Sums(gradients, state)

    def _gradients(self, loss: tf.Tensor, sources: dict[str, Any]) -> dict[str, Gradient]:
        network = self._network
        wanted = [
            network.variables[p].value if p in self.in_place else sources[p]
            for p in network.trainable
        ]
        # Colocation sends a pinned layer's backward ops after its forward ones.
        colocate = bool(network.layer_pins or self.in_place)
        found = tf.compat.v1.gradients(
            loss, wanted, name="backward", colocate_gradients_with_ops=colocate
        )
        if missing := [path for path, g in zip(network.trainable, found, strict=True) if g is None]:
            raise UsageError(
                f"No gradient reaches {', '.join(missing)}: the loss does not depend on it. "
                "Use it in the forward pass, or make it non-trainable."
            )
        gradients = {}
        for path, gradient in zip(network.trainable, found, strict=True):
            if path not in self.in_place and path not in self._lazy:
                with tf.name_scope("backward"):
                    gradient = dense(gradient, network.variables[path].shape)
            gradients[f"weights/{path}"] = gradient
        return gradients

    def _share_of(self, path: str, value: tf.Tensor, share: float, number: tf.Tensor) -> tf.Tensor:
        """Summed over shards, floats are averaged by rows, and counters are the first shard's."""
        if path in self._network.trainable:
            raise UsageError(
                f"The forward pass assigns to {path}, which is trainable. "
                "Make it non-trainable, or use a constraint."
            )
        if not value.dtype.is_floating and not value.dtype.is_integer:
            raise UsageError(
                f"The forward pass assigns to {path}, which is {value.dtype.name} and cannot be "
                "averaged. Keep it as a number."
            )
        with tf.device(value.device):
            return value * (share if value.dtype.is_floating else tf.cast(number == 0, value.dtype))

    def _find_foreign(self) -> None:
        """Notes the model's variables that were read around the scope, and refuses others."""
        if self._traced:
            return
        graph = tf.compat.v1.get_default_graph()
        ours = {id(variable.value): path for path, variable in self._network.variables.items()}
        for variable in internals.variables_read(graph):
            path = ours.get(id(variable))
            if path is None and variable.trainable:
                raise UsageError(
                    f"The model reads the tf.Variable {variable.name!r}, which Keras does not "
                    "track, so it would not be trained or saved. "
                    "Make it with `add_weight`, in a layer of the task's model."
                )
            if path is not None and path not in self.in_place:
                self.foreign.add(path)
        self.in_place |= self.foreign


def _local(path: str, weight: tf.Tensor) -> tf.Tensor:
    with tf.name_scope(scopes.variable(path)):
        return tf.identity(weight)


def _operations(graph: tf.Graph) -> Iterator[tuple[str, str]]:
    """The name and type of every op in a graph and in the functions that it calls."""
    definition = graph.as_graph_def()
    for nodes in (
        definition.node,
        *(function.node_def for function in definition.library.function),
    ):
        for node in nodes:
            yield node.name, node.op


def size_of(variable: Any) -> int:
    return tf.TensorShape(variable.shape).num_elements() * tf.as_dtype(variable.dtype).size


def _key(seed: int, step: tf.Tensor, shard: tf.Tensor) -> tf.Tensor:
    """63 bits that differ for every step of a shard, up to 2**32 steps."""
    return hashing.combine(hashing.SHARD, seed, shard) // 2 * 2**32 + step % 2**32
