"""The flags that apply to a model which the caller has built, compiled and feeds."""

import random
from collections.abc import Mapping
from typing import Any

import keras

from trainer.base import keras_internals
from trainer.base.errors import UsageError, suggest
from trainer.config import schema
from trainer.config.schema import FLAGS, Config

_GROUPS = schema.PLACEMENT, schema.RUNTIME, schema.WORKERS, schema.TRAINING, schema.EXECUTION
_OF_RUN = "run_dir", "keep_checkpoints", "eager", "trace_steps"
_INSTEAD = {
    "precision": "Set Keras's dtype policy before the model is built.",
    "local_workers": "Start each process yourself, with `workers` and `worker_index`.",
    "ema": "Compile the model with an optimizer that has use_ema=True.",
    "lr_decay_epochs": "There are no epochs to count here. Give `lr_decay_steps`.",
    **dict.fromkeys(("batch_size", "epochs", "class_weight"), "The caller gives the batches."),
}
_ANY_BATCH = 2**24 - 3  # the largest prime that --batch_size takes
_ENDLESS = 2**31 - 1


def config_of(model: keras.Layer | None, flags: Mapping[str, Any]) -> Config:
    """With no seed, it takes one from Python's generator, which `set_random_seed` governs."""
    taken = [n for n, f in FLAGS.items() if f.group in _GROUPS or n in _OF_RUN]
    for name in flags:
        if name in _INSTEAD or name not in taken:
            hint = _INSTEAD.get(name) or suggest(name, set(taken) - _INSTEAD.keys(), most=0)
            raise UsageError(f"`{name}` does not apply to a model that is trained in place. {hint}")
    for name in {"trace_steps", "keep_checkpoints"} & flags.keys():
        if not flags.get("run_dir"):
            raise UsageError(f"`{name}` is for a run folder. Give `run_dir` too.")
    if ("steps" in flags) != bool({"lr_schedule", "warmup_fraction"} & flags.keys()):
        raise UsageError(
            "Here `steps` is only the length of a task's `lr_schedule` or `warmup_fraction`. Give "
            "it with one of those, and not without."
        )
    generator = random.Random()
    generator.setstate(random.getstate())  # a copy, as layers that are built later draw from it too
    own = {"batch_size": _ANY_BATCH, "steps": _ENDLESS, "precision": _precision(model)}
    own |= {"seed": generator.getrandbits(31), "eager": getattr(model, "run_eagerly", None)}
    return Config(model=lambda spec: model, **own | dict(flags))


def _precision(model: keras.Layer | None) -> str:
    layers = keras_internals.layers_in(model) if model else ()
    policies = {layer.dtype_policy.name for layer in layers}
    mixed = sorted(policies & {"mixed_float16", "mixed_bfloat16"})
    return next(iter(mixed), "float64" if keras.config.floatx() == "float64" else "float32")
