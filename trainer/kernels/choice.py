"""Which kernels a trace may use, by the devices that will run it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import keras
import tensorflow as tf

if TYPE_CHECKING:
    from trainer.kernels.cudnn_attention import FusedAttention

TOWERS = ""  # the device of an op that asks for none
Result = TypeVar("Result")


@dataclass(frozen=True)
class Kernels:
    """The default allows only what every device can run, with XLA or without."""

    cudnn_layers: Sequence[keras.Layer] = ()  # those that may use cuDNN's recurrent op
    xla_gpus: frozenset[str] = frozenset()  # the devices that are GPUs for which XLA compiles
    fused: "FusedAttention | None" = None  # if those have cuDNN's attention
    is_partitioned: bool = False  # whether XLA will split the trace, which merged axes would hinder
    for_onednn: bool = False  # whether the ops may take the forms that are fastest on a CPU

    def without_xla(self) -> "Kernels":
        return dataclasses.replace(self, xla_gpus=frozenset(), fused=None)

    def on_xla_gpu(self) -> bool:
        """Whether that is where an op would run that is made now."""
        if not self.xla_gpus or tf.executing_eagerly():
            return False
        return _device_asked() in self.xla_gpus

    def checked(self, trace: Callable[[], Result]) -> Result:
        """What `trace` gives. It is called again if it used a fused kernel that fails its check."""
        result = trace()
        return trace() if self.fused and not self.fused.check() else result

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


PORTABLE = Kernels()
_CURRENT = contextvars.ContextVar("kernels", default=PORTABLE)


def current() -> Kernels:
    return _CURRENT.get()


def _device_asked() -> str:
    """By the scopes that are open now. A loop's body runs on the device of the loop."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        with graph.as_default():
            spec = tf.DeviceSpec.from_string(tf.constant(0).device)
        if spec.device_type:
            return f"{spec.device_type}:{spec.device_index or 0}"
        graph = graph.outer_graph
    return TOWERS
