"""Gives TensorFlow the devices, threads and memory options that a run needs."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import tensorflow as tf

from trainer.base import device_names, internals
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.config.schema import Config
from trainer.devices import cards, driver, nvml
from trainer.devices import layout as layouts
from trainer.devices.layout import Layout

# Logical devices cannot be added once the runtime has started, and idle ones cost nothing. Spare
# ones let a later run in the same process have more towers, and an audit stand in for 8 cards.
_SPARE_CPUS = 9
_TOO_LATE = (
    "TensorFlow's runtime had already started in this process. Call trainer.train before any "
    "other TensorFlow op, or use a new process. Pass a tf.data pipeline as a function that "
    "makes it."
)


def take_share_of_gpus(config: Config, place: int, sharers: int) -> None:
    """Leaves one of several workers that see the same cards its own, numbered from GPU:0."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus or sharers == 1 or internals.runtime_started():
        return
    own = layouts.share(config, len(gpus), place, sharers)
    tf.config.set_visible_devices([gpus[index] for index in own], "GPU")
    if len(own) * sharers > len(gpus):  # or the first worker would take all of a shared card
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def hide_unused_gpus(config: Config, layout: Layout) -> Layout:
    """For a process with one run, which would take every card's memory. GPU:n keeps its number."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus or internals.runtime_started():
        return layout
    used = [*layout.devices, *layouts.named_devices(config)]
    indices = (device_names.index(d) for d in used if device_names.kind(d) == "GPU")
    count = 1 + max(indices, default=-1)
    tf.config.set_visible_devices(gpus[:count], "GPU")
    return dataclasses.replace(layout, gpu_limits=layout.gpu_limits[:count])


def pool_host_memory(config: Config, layout: Layout) -> None:
    """Has TensorFlow keep freed tensors in a pool, in a process that has one run on CPUs.

    The system's allocator unmaps each large tensor that is freed, so every step would fault its
    pages in again. TensorFlow has a pool of its own only where oneDNN is on. A pool never gives
    memory back, so a program that calls `trainer.train` is spared.
    """
    on_cpus = all(device_names.kind(device) == "CPU" for device in layout.devices)
    if on_cpus and config.strategy != "spmd" and not internals.runtime_started():
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(1 << 30))  # or it ends at 64 GB


def check_tf32(config: Config, layout: Layout) -> None:
    """Refuses a `--tf32=on` that would change nothing in this training run."""
    if config.tf32 != "on":
        return
    if config.precision == "float64":
        rules.refuse_if_given(config, "tf32", "--precision=float64 multiplies no float32")
    on_mesh = config.strategy == "spmd" and driver.cards()
    if not on_mesh and "GPU" not in map(device_names.kind, layout.devices):
        rules.refuse_if_given(config, "tf32", "only a GPU has it, and no tower is on one")


def plan(config: Config) -> Layout:
    """The layout that a run would get. It starts no runtime."""
    if config.strategy == "spmd":  # whose devices are JAX's
        return Layout((device_names.HOST,), 1, (), "")
    found = [nvml.card(ordinal) for ordinal in cards.visible()]
    return layouts.plan(config, [card.total_mb if card else None for card in found])


@contextlib.contextmanager
def tf32_as(asked: str) -> Iterator[None]:
    """`auto` leaves TensorFlow's setting, which is on unless the caller has turned it off."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(
        before if asked == "auto" else asked == "on"
    )
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def configure(config: Config, layout: Layout | None = None) -> Layout:
    """Has TensorFlow make the devices. `layout` is given if they are planned already."""
    gpus, layout = tf.config.get_visible_devices("GPU"), layout or plan(config)
    if config.strategy == "spmd":
        gpus = []
        if not internals.runtime_started():  # or TensorFlow would take the memory that JAX needs
            tf.config.set_visible_devices([], "GPU")
    tf.config.set_soft_device_placement(config.soft_placement)
    tf.debugging.set_log_device_placement(config.log_device_placement)
    try:
        if config.intra_op_threads:
            tf.config.threading.set_intra_op_parallelism_threads(config.intra_op_threads)
        if config.inter_op_threads:
            tf.config.threading.set_inter_op_parallelism_threads(config.inter_op_threads)
        for gpu, limits in zip(gpus, layout.gpu_limits, strict=True):
            if limits:
                parts = [tf.config.LogicalDeviceConfiguration(memory_limit=mb) for mb in limits]
                tf.config.set_logical_device_configuration(gpu, parts)
            elif config.gpu_memory_growth:
                tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError:
        raise UsageError(f"Thread counts and GPU memory cannot be set: {_TOO_LATE}") from None

    if not internals.runtime_started():
        if tf.config.threading.get_intra_op_parallelism_threads() == 1:
            # A thread for each device. XLA's programs would all queue for the one that is shared.
            os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
        cpu = tf.config.list_physical_devices("CPU")[0]
        count = max(
            layout.cpus, _SPARE_CPUS, len(tf.config.get_logical_device_configuration(cpu) or ())
        )
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
        return layout
    have = len(tf.config.list_logical_devices("CPU"))
    if layout.cpus <= have:
        return layout
    if layouts.named_devices(config) or config.strategy == "mirrored":
        raise UsageError(
            f"CPU:{layout.cpus - 1} cannot be made: {_TOO_LATE} For a model that is built first, "
            "make the CPUs with tf.config.set_logical_device_configuration before that."
        )
    shared = tuple(f"CPU:{device_names.index(device) % have}" for device in layout.devices)
    return dataclasses.replace(
        layout, devices=shared, note="shared, as TensorFlow had already started"
    )
