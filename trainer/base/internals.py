"""The private parts of TensorFlow and Keras that we use. tests/base/test_internals.py pins each."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.autocast_scope import AutocastScope, get_autocast_scope
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver
from tensorflow.python.eager import context
from tensorflow.python.framework import config, kernels
from tensorflow.python.framework import ops as framework_ops
from tensorflow.python.grappler import cluster, tf_optimizer
from tensorflow.python.ops import summary_ops_v2
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from trainer.base import patches


def runtime_started() -> bool:
    return context.context()._initialized


@contextlib.contextmanager
def before_runtime_starts(prepare: Callable[[], object]) -> Iterator[None]:
    """Calls `prepare` at the last moment, if something inside is about to start the runtime."""
    own = context.context()

    def start() -> None:
        del own.ensure_initialized
        with tf.init_scope():
            prepare()
        own.ensure_initialized()

    if not runtime_started():
        own.ensure_initialized = start
    try:
        yield
    finally:
        vars(own).pop("ensure_initialized", None)


def has_global_seed() -> bool:
    return context.global_seed() is not None


@contextlib.contextmanager
def placed_graphs() -> Iterator[list[Any]]:
    """Collects a `RunMetadata.FunctionGraphs` for each function that is first called inside."""
    graphs: list[Any] = []
    context.enable_run_metadata()
    try:
        yield graphs
        graphs.extend(context.export_run_metadata().function_graphs)
    finally:
        context.disable_graph_collection()  # `disable_run_metadata` leaves it on


@contextlib.contextmanager
def global_seed_kept() -> Iterator[None]:
    """TensorFlow has a public way to set its seed, and none to read it."""
    seed = context.global_seed()
    try:
        yield
    finally:
        tf.random.set_seed(seed)


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """TensorFlow has a public way to turn them on, and none to turn them off again."""
    before = config.is_op_determinism_enabled()
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        if not before:
            config.disable_op_determinism()


def optimized_for_cpu(definition: Any, kept: Collection[str], as_written: bool = False) -> Any:
    """A `GraphDef` after one round of Grappler. The nodes in `kept` keep their names.

    `as_written` keeps it from regrouping sums, which it would do differently in a smaller graph.
    """
    graph = tf.compat.v1.MetaGraphDef(graph_def=definition)
    graph.collection_def["train_op"].node_list.value.extend(kept)
    for node in graph.graph_def.node:
        node.device = "/job:localhost/replica:0/task:0/device:CPU:0"
    options = tf.compat.v1.ConfigProto()
    passes = options.graph_options.rewrite_options
    passes.meta_optimizer_iterations, passes.memory_optimization = passes.ONE, passes.NO_MEM_OPT
    # The first would lower loops, which a function cannot hold. The second is for GPUs.
    passes.function_optimization = passes.layout_optimizer = passes.OFF
    passes.disable_tfg_optimizer = True  # whose copies of a branch's functions cannot be imported
    passes.arithmetic_optimization = passes.OFF if as_written else passes.DEFAULT
    cpu = device_properties_pb2.NamedDevice(name=node.device, properties={"type": "CPU"})
    optimized = tf_optimizer.OptimizeGraph(options, graph, cluster=cluster.Cluster(devices=[cpu]))
    for node in optimized.node:
        node.ClearField("device")
    return optimized


def registered_kernels(op_type: str) -> list[Any]:
    """The `KernelDef`s of an op, for every kind of device that this build knows."""
    return list(kernels.get_registered_kernels_for_op(op_type).kernel)


def parse_profile(raw: bytes) -> Any:
    """The `XSpace` in a profiler's .xplane.pb file."""
    return xplane_pb2.XSpace.FromString(raw)


def parse_hlo(raw: bytes) -> Any:
    """The module of an `HloProto`, as a profile carries it."""
    return hlo_pb2.HloProto.FromString(raw).hlo_module


def check_peer(task: str, seconds: float) -> None:
    """Raises an `OpError` unless this worker of the cluster answers in time."""
    context.context().check_collective_ops_peer_health(task, timeout_in_ms=int(seconds * 1000))


def slurm_nodes(hosts: str, tasks: str) -> list[tuple[str, int]]:
    """Pairs Slurm's `gpu[8-10]` with its `2(x2),1`. The public resolver sorts the names as text."""
    expanded = slurm_cluster_resolver.expand_hostlist(hosts)
    return list(zip(expanded, slurm_cluster_resolver.expand_tasks_per_node(tasks), strict=True))


def rehome(variable: keras.Variable, storage: tf.Variable) -> None:
    """Makes a Keras variable keep its value in `storage`. Optimizers and tapes still know it."""
    storage._unique_id, storage._trainable = variable._value._unique_id, variable._value._trainable
    vars(getattr(storage, "handle", storage)).pop("_distributed_container", None)  # if mirrored
    variable._value = storage


def overwrite(storage: tf.Variable, value: tf.Tensor) -> None:
    """Assigns a value of any shape."""
    tf.raw_ops.AssignVariableOp(resource=storage.handle, value=value)


def twin(variable: keras.Variable, storage: tf.Variable) -> keras.Variable:
    """A Keras variable with the same path and constraint, whose value is in `storage`."""
    other = copy.copy(variable)
    rehome(other, storage)
    other._shape = storage.shape  # which may be some of the rows
    return other


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly inside `layer`."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def with_mask_of(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Gives `target` the Keras mask of `source`, and the logits that a softmax left on it."""
    for name in ("_keras_mask", "_keras_logits"):
        if (carried := getattr(source, name, None)) is not None:
            setattr(target, name, carried)
    return target


def is_keras_own(attribute: str) -> bool:
    """Whether Keras keeps this private attribute on layers, for its bookkeeping."""
    return attribute.startswith(("_self_", "_build_")) or attribute in _layer_attributes()


@functools.cache
def _layer_attributes() -> frozenset[str]:
    layer = keras.layers.Identity(name="any")
    return frozenset({*vars(layer), "_parent_path", "_tracked"})


def storage_of(variable: keras.Variable) -> tf.Variable:
    """Where a Keras variable keeps its value, whatever scope is open."""
    return variable._value


def view(variable: tf.Variable) -> np.ndarray:
    """Its present value, read-only. TensorFlow copies a buffer that is in use before it writes."""
    return view_of(variable.read_value())


def view_of(tensor: tf.Tensor) -> np.ndarray:
    array = np.asarray(tensor._numpy())
    array.flags.writeable = False
    return array


def borrowed(value: Any) -> tf.Tensor:
    """A tensor that shares an array's memory where it can, unlike those of `tf.constant`."""
    if not isinstance(value, np.ndarray):
        return tf.convert_to_tensor(value)
    context.ensure_initialized()
    return framework_ops.EagerTensor(value, context.context().device_name)


def autocast_as_now() -> contextlib.AbstractContextManager[Any]:
    """A scope in which Keras variables are cast as they are at this call."""
    now = get_autocast_scope()
    return AutocastScope(now and now.dtype)


@contextlib.contextmanager
def keras_random_replaced(
    functions: Mapping[str, Callable[..., Any]], next_seed: Callable[[Any], tf.Tensor]
) -> Iterator[None]:
    """Routes `keras.random`, and so every random Keras layer, through `functions`.

    `next_seed` is given the `SeedGenerator` that was asked.
    """
    with contextlib.ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(patches.KERAS_RANDOM[name].replaced(function))
        stack.enter_context(patches.NEXT_SEED.replaced(lambda own, ordered=True: next_seed(own)))
        yield


@contextlib.contextmanager
def scatters_replaced(scatter: Callable[[str, tf.Variable, Any], bool]) -> Iterator[None]:
    """Inside, `scatter(kind, variable, rows)` stands in for a variable's method if it gives True.

    The kinds are update, add and sub.
    """

    def method(kind: str, stock: Any, own: tf.Variable, rows: Any, *args: Any, **kw: Any) -> Any:
        return own if scatter(kind, own, rows) else stock(own, rows, *args, **kw)

    with contextlib.ExitStack() as stack:
        for kind, patch in patches.SCATTER.items():
            stack.enter_context(patch.wrapped(functools.partial(method, kind)))
        yield


def keras_sees_gpu() -> contextlib.AbstractContextManager[None]:
    """Inside, Keras's recurrent layers are traced as on a machine with a GPU."""
    return patches.RNN_SEES_GPU.replaced(lambda: True)


def gradients_beside_their_ops(loss: tf.Tensor, sources: list[Any], **options: Any) -> list[Any]:
    """As `tf.gradients`, with each backward op on the device that its forward op asks for.

    TensorFlow would tie them by name, which joins the loops of all towers that call one function.
    """
    graph = loss.graph
    graph._colocate_with_for_gradient = lambda op, **_: graph.device(op.device or None)
    try:
        return tf.compat.v1.gradients(loss, sources, colocate_gradients_with_ops=True, **options)
    finally:
        del graph._colocate_with_for_gradient


def summary_defaults() -> tuple[Any, Any]:
    """The writer and the step that `tf.summary` would use now. Either may be None."""
    return summary_ops_v2._summary_state.writer, summary_ops_v2._summary_state.step


def note_read(variable: tf.Variable) -> None:
    """Lists a variable among those of the function being traced, which has only its handle."""
    tf.compat.v1.get_default_graph().watch_variable(variable)


def variables_read(graph: tf.Graph) -> list[tf.Variable]:
    """The variables that a function has touched so far in its tracing."""
    return list(graph._watched_variables)


@contextlib.contextmanager
def no_cluster_supervision() -> Iterator[None]:
    """A strategy made inside neither waits for its peers nor aborts the process on losing one.

    TensorFlow's coordination service and health check do both, on clocks of their own.
    """
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    context.context().configure_coordination_service(service_type="")
    checked, extended._enable_check_health = extended._enable_check_health, False
    try:
        yield
    finally:
        extended._enable_check_health = checked
