"""The flags that apply to a model which the caller has built, compiled and feeds."""

import random
from collections.abc import Mapping
from typing import Any

import keras

from trainer.base import keras_internals
from trainer.base.errors import UsageError, suggest
from trainer.config import schema
from trainer.config.schema import FLAGS, Config
from trainer.task import Task

_GROUPS = schema.PLACEMENT, schema.RUNTIME, schema.WORKERS, schema.TRAINING, schema.EXECUTION
_OF_RUN = "run_dir", "keep_checkpoints", "eager", "trace_steps"
_INSTEAD = {
    "precision": "Set Keras's dtype policy before the model is built.",
    "local_workers": "Start each process yourself, with `workers` and `worker_index`.",
    **dict.fromkeys(("batch_size", "epochs", "class_weight"), "The caller gives the batches."),
}
_ANY_BATCH = _ENDLESS = 2**31 - 1


def config_of(task: Task, flags: Mapping[str, Any]) -> Config:
    """With no seed, it draws one from Python's generator, which `set_random_seed` governs."""
    taken = [n for n, f in FLAGS.items() if f.group in _GROUPS or n in _OF_RUN]
    for name in flags:
        if name in _INSTEAD or name not in taken:
            hint = _INSTEAD.get(name) or suggest(name, set(taken) - _INSTEAD.keys(), most=0)
            raise UsageError(f"`{name}` does not apply to a model that is trained in place. {hint}")
    if flags.get("trace_steps") and not flags.get("run_dir"):
        raise UsageError("`trace_steps` writes to a run folder. Give `run_dir` too.")
    if "steps" not in flags and ({"lr_schedule", "warmup_fraction"} & flags.keys()):
        raise UsageError("A schedule needs the length of the run. Give `steps` too.")
    own = {"batch_size": _ANY_BATCH, "steps": _ENDLESS, "precision": _precision(task.model)}
    own |= {"seed": random.getrandbits(31), "eager": getattr(task.model, "run_eagerly", None)}
    return Config(model=lambda spec: task, **own | dict(flags))


def _precision(model: keras.Layer) -> str:
    policies = {layer.dtype_policy.name for layer in keras_internals.layers_in(model)}
    mixed = sorted(policies & {"mixed_float16", "mixed_bfloat16"})
    return next(iter(mixed), "float64" if keras.config.floatx() == "float64" else "float32")
