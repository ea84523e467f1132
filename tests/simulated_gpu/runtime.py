"""The simulator as a process that has it sees it."""

import collections
import ctypes
import functools
import os
from typing import Any, NamedTuple


class Counts(NamedTuple):
    """The host is called `host`, and a compiled program's type is `XLA`."""

    copies: collections.Counter[tuple[str, str]]  # by source and destination
    bytes: collections.Counter[tuple[str, str]]  # of those copies
    launches: collections.Counter[tuple[str, str]]  # by device and type of op
    waits: collections.Counter[str]  # the copies to the host, empty ones too, by their edges' names


def is_installed() -> bool:
    return "SIMULATED_GPUS" in os.environ


def install() -> None:
    """It comes after `import tensorflow`, and before any device is listed."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    from trainer.devices import nvml

    cards, megabytes = int(os.environ["SIMULATED_GPUS"]), int(os.environ["SIMULATED_GPU_MB"])
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cards = sum(name.isdigit() and int(name) < cards for name in visible.split(","))
    _library().install(cards, megabytes)
    nvml.card = lambda index: nvml.Card(megabytes, megabytes, None) if index < cards else None
    # Fusing makes ops that only a real card can run. It moves nothing between devices.
    tf.config.optimizer.set_experimental_options({"remapping": False})

    # NCCL between workers needs real cards. A ring gives the same sums, by way of the host.
    for name in ("CollectiveReduceV2", "CollectiveGatherV2"):
        setattr(tf.raw_ops, name, functools.partial(_by_ring, getattr(tf.raw_ops, name)))

    compiler_ir = context.Context.get_compiler_ir

    def ir_for_host(*args: Any, **kwargs: Any) -> Any:
        _library().pose_as_cpu(True)
        try:
            return compiler_ir(*args, **kwargs)
        finally:
            _library().pose_as_cpu(False)

    context.Context.get_compiler_ir = ir_for_host


def take() -> Counts:
    """What the cards have done since the last call."""
    counts = Counts(*(collections.Counter() for _ in Counts._fields))
    for line in _library().take_counts().decode().splitlines():
        kind, what, name, count, size = line.split("\t")
        source, _, destination = what.partition(">")
        if destination == "host":
            counts.waits[name] += int(count)
        if kind == "launch":
            counts.launches[what, name] += int(count)
        elif kind == "copy":
            counts.copies[source, destination] += int(count)
            counts.bytes[source, destination] += int(size)
    return counts


def _by_ring(collective: Any, **arguments: Any) -> Any:
    return collective(**arguments | {"communication_hint": "ring"})


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"])
    library.take_counts.restype = ctypes.c_char_p
    return library
