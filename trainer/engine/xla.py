"""Decides how much of the step XLA compiles."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.config.schema import Config
from trainer.devices import names
from trainer.engine.network import Network
from trainer.engine.shard import ShardFunction
from trainer.errors import UsageError


class Choice(NamedTuple):
    level: str  # loop, step, shard or off: the largest part that is one XLA program
    reason: str = ""


def in_words(level: str, reason: str) -> str:
    part = {"loop": "the whole loop", "step": "the whole step", "shard": "each shard"}
    return part.get(level, level) + (f" ({reason})" if reason else "")


def cudnn_layers(
    network: Network, config: Config, towers: Sequence[str], stands_for: Mapping[str, str]
) -> list[keras.Layer]:
    """The layers that may use cuDNN's recurrent op, which needs a GPU and which XLA lacks."""
    used = {*towers, *network.layer_pins.values()}
    gpus = {device for device in used if names.kind(stands_for.get(device, device)) == "GPU"}
    return [] if config.xla == "on" else network.layers_on(gpus, towers)


def choose(
    config: Config, shards: ShardFunction, traced: Any, devices: Collection[str], alone: bool
) -> Choice:
    """`traced` is the shard, `devices` all that the step uses, `alone` false in a cluster."""
    if config.xla == "off":
        return Choice("off", "as asked")
    if config.place:
        return Choice("off", "XLA would ignore --place")
    if in_place := shards.in_place:
        if config.xla == "on":
            raise UsageError(
                f"--xla=on: a SavedModel reads {min(in_place)} in place, which a compiled shard "
                "cannot. Use --xla=auto."
            )
        return Choice("off", f"{min(in_place)} is read in place")

    on_cpu = all(names.kind(device) == "CPU" for device in devices)
    convolves = any("Conv" in kind and "Convert" not in kind for _, kind in shards.operations)
    if on_cpu and convolves and config.xla == "auto":
        return Choice("off", "convolutions on a CPU are faster without it")
    if problem := _cannot_compile(shards, traced):
        if config.xla == "on":
            raise UsageError(
                f"--xla=on: XLA cannot compile this model. Use --xla=auto or off. {problem}"
            )
        return Choice("off", "it cannot compile this model")

    # Merging sparse rows gives a shape that is not known in advance.
    sparse = any(
        isinstance(g, tf.IndexedSlices) for g in traced.structured_outputs.gradients.values()
    )
    if len(set(devices)) > 1 or not alone or sparse:
        return Choice("shard")
    # XLA's own loop is the fastest on a CPU, except that convolutions crawl inside it.
    return Choice("loop" if on_cpu and not convolves else "step")


def _cannot_compile(shards: ShardFunction, traced: Any) -> str:
    (inputs,), _ = traced.structured_input_signature
    zeros = tf.nest.map_structure(lambda spec: spec and tf.zeros(spec.shape, spec.dtype), inputs)
    return why_not(shards.compiled, zeros)


def why_not(compiled: Any, *arguments: Any) -> str:
    """Why XLA cannot compile this function for these arguments; empty if it can."""
    try:
        compiled.experimental_get_compiler_ir(*arguments)(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        return str(error).strip().splitlines()[0][:400]
    return ""
