"""The private parts of TensorFlow's eager mode. tests/engine/debug/test_eager.py pins each one."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import backprop, context, core, execute
from tensorflow.python.eager import record as tapes
from tensorflow.python.framework import op_callbacks, op_def_registry

from trainer.base import patches

_CONTROL_FLOW = (
    "tensorflow.python.ops.while_loop",
    "tensorflow.python.ops.cond",
    "tensorflow.python.ops.control_flow_switch_case",
    "tensorflow.python.eager.polymorphic_function.polymorphic_function",
)


class Op(NamedTuple):
    """An op that has just run."""

    type: str
    inputs: list[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    identity: Any  # its attributes, which `being_differentiated` gives during its gradient


@contextlib.contextmanager
def ops_seen(see: Callable[[Op], None]) -> Iterator[None]:
    """Inside, `see` follows each op that this thread runs, and must run none itself.

    `tf.identity` and copies between devices are no ops here.
    """

    def callback(
        kind: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, graph: Any = None, **__: Any
    ) -> None:
        if graph is None:
            tensors = [each for each in inputs if isinstance(each, tf.Tensor)]
            see(Op(tf.compat.as_str(kind), tensors, outputs or (), attributes))

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def repeater_of(op: Op) -> Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]:
    """Runs the op on other inputs. One with state, such as a draw, gives the same outputs."""
    kind, attributes, count = op.type, op.identity, len(op.outputs)
    device = op.outputs[0].device if count else ""
    kept = op.outputs if op_def_registry.get(kind).is_stateful else None

    def repeat(inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        with tf.device(device):
            if kept is None:
                given = _without_defaults(attributes)
                outputs = execute.quick_execute(
                    kind.encode(), count, inputs, given, context.context()
                )
            else:
                outputs = list(map(tf.identity, kept))
        backprop.record_gradient(kind, inputs, attributes, outputs)
        return outputs

    return repeat


def _without_defaults(attributes: Sequence[Any] | None) -> tuple[Any, ...]:
    """Names and values alternate, and None stands for an attribute's default."""
    pairs = zip((attributes or ())[::2], (attributes or ())[1::2], strict=True)
    return tuple(item for pair in pairs if pair[1] is not None for item in pair)


def record(inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], backward: Any) -> None:
    """Tells the tapes that `backward` turns the outputs' gradients into the inputs'."""
    tapes.record_operation("Recorded", outputs, inputs, backward)


def recordings_seen(
    see: Callable[[Sequence[tf.Tensor], Sequence[tf.Tensor], Any], None],
) -> contextlib.AbstractContextManager[None]:
    """Inside, `see` gets the arguments of `record` for all that tapes are told of and is no op."""

    def seen(stock: Any, kind: str, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        see(list(inputs), list(outputs), args[0] if args else kwargs["backward_function"])
        stock(kind, outputs, inputs, *args, **kwargs)

    return patches.RECORD_OPERATION.wrapped(seen)


@contextlib.contextmanager
def variables_seen(see: Callable[[tf.Variable], None]) -> Iterator[None]:
    """Inside, `see` is told of each variable that is read, trainable or not, as a trace is."""

    def declined(*_: Any) -> None:  # the fast way to run an op reads variables unseen
        raise core._FallbackException

    graph = tf.compat.v1.get_default_graph()
    graph.watch_variable = see
    try:
        with patches.EAGER_FAST_PATH.replaced(declined):
            yield
    finally:
        del graph.watch_variable


def being_differentiated() -> tuple[str, object] | None:
    """The type and the identity of the op whose gradient a tape is computing."""
    for frame in frames():
        if frame.f_code is backprop._gradient_function.__code__:
            return frame.f_locals["op_name"], frame.f_locals["attr_tuple"]
    return None


def control_flow_depth() -> int:
    """It is greater inside a loop, a branch or a tf.function than outside."""
    return sum(frame.f_globals.get("__name__") in _CONTROL_FLOW for frame in frames())


def frames() -> Iterator[FrameType]:
    """The innermost first."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
