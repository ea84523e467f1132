"""Refuses flags that contradict each other or would have no effect, before TensorFlow loads."""

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainer.base.errors import UsageError
from trainer.config import values
from trainer.config.flag import Flag, alternatives

if TYPE_CHECKING:
    from trainer.config.schema import Config

COMPILED = "compiled"  # the value of --optimizer that stands for the one given to compile()
_REDUCTIONS = {
    "towers": ("add_n",),
    "replicated": ("add_n", "ring", "nccl"),
    "mirrored": ("add_n", "nccl", "hierarchical"),
    "multi_worker": ("ring", "nccl"),
    "sharded": ("ring", "nccl"),  # between workers
}
_BY_THE_MESH = "--mesh and --layout say where everything runs"
_OF_TENSORFLOW = "it is for TensorFlow's runtime, and JAX's runs the step"
_NOT_ON_A_MESH = {
    **dict.fromkeys(("towers", "devices", "pipeline", "pipeline_cuts", "place"), _BY_THE_MESH),
    **dict.fromkeys(("gpu_memory_growth", "gpu_memory_mb", "gpu_memory_fraction"), _OF_TENSORFLOW),
    **dict.fromkeys(("intra_op_threads", "inter_op_threads"), _OF_TENSORFLOW),
    "reduce": "XLA chooses how sums are taken",
    "resident_split": "its order is that of replicas, and there are none",
    "eager": "it runs only a compiled step",
}


class Unsuited(UsageError):
    """A flag that would be sound if another flag had another value."""


def given(config: "Config", name: str) -> bool:
    """Whether the caller set this flag, as against a preset, a recipe or the default."""
    return name in config._given


def chosen(config: "Config", name: str) -> bool:
    """Whether the caller or `--config` set this flag."""
    return name in config._chosen


def stated(config: "Config", name: str) -> bool:
    """Whether the caller, `--config` or the recipe set this flag, as against the default."""
    return chosen(config, name) or name in config._recipe


def origin(config: "Config", name: str) -> str:
    """Where this flag's value came from, in words."""
    if chosen(config, name):
        return f"from --{name}" if given(config, name) else "from the run's flagfile or preset"
    return "from the model's RECIPE" if stated(config, name) else "by default"


def leaves_optimizer_open(config: "Config") -> bool:
    """Whether the optimizer of a compiled model would be used."""
    return config.optimizer == COMPILED or not stated(config, "optimizer")


def as_if_from_flagfile(config: "Config", name: str) -> "Config":
    """The same values, with this flag counted as a flagfile's. Do not `replace` anything in it."""
    return with_values(config, _chosen=config._chosen | {name})


def with_values(config: "Config", **values: Any) -> "Config":
    """The same config with some values changed, and nothing resolved or checked anew."""
    other = copy.copy(config)
    vars(other).update(values)
    return other


def as_in_recipe(config: "Config", name: str, key: str = "") -> bool:
    """Whether this flag, or this key of it, has the recipe's value, as it does in flags.cfg too."""
    recipe, own = config._recipe, {name: getattr(config, name)}
    if key:
        recipe, own, name = recipe.get(name, {}), own[name], key
    return name in recipe and recipe[name] == own[name]


def passed_object(config: "Config", name: str) -> Any:
    """The function or data set that Python code passed in place of a name."""
    value = config._given.get(name)
    return None if isinstance(value, str | os.PathLike) else value


def refuse_if_given(config: "Config", name: str, reason: str) -> None:
    if given(config, name) and getattr(config, name) is not False and getattr(config, name) != ():
        spelled = values.spell(getattr(config, name))
        raise Unsuited(
            f"--{name}={spelled} would have no effect: {reason}. Change that, or drop the flag."
        )


def towers(config: "Config") -> int:
    """The replicas of one process."""
    return config.towers or len(config.devices) // config.pipeline or 1


def check(config: "Config", declared: Mapping[str, Flag]) -> None:
    if config.strategy == "spmd":
        _fit_to_mesh(config, declared)
    for group in alternatives(declared):
        both = [f"--{name}" for name in group if getattr(config, name)]
        if len(both) > 1 and group != ("towers", "devices"):
            raise UsageError(f"{' and '.join(both)} exclude each other. Give one of them.")
    _check_pipeline(config)
    if config.towers and config.devices and config.towers * config.pipeline != len(config.devices):
        raise UsageError(
            f"--towers={config.towers}, but --devices names {len(config.devices)}. "
            "Name one device a tower (a device may repeat), or drop --towers."
        )
    if config.strategy == "mirrored" and len(set(config.devices)) < len(config.devices):
        raise UsageError(
            "--strategy=mirrored cannot use a device twice. "
            "Name each once, or use --strategy=replicated."
        )
    valid = _REDUCTIONS.get(config.strategy, ())
    if config.reduce not in ("auto", "ordered", *valid):
        others = [name for name, has in _REDUCTIONS.items() if config.reduce in has]
        raise Unsuited(
            f"--strategy={config.strategy} has no --reduce={config.reduce}. "
            f"Use --reduce={'|'.join(valid)}, or --strategy={'|'.join(others)}."
        )
    if (config.reduce, config.reduce_dtype) == ("nccl", "bfloat16"):
        raise UsageError("TensorFlow's NCCL op has no bfloat16. Use float16, or --reduce=ring.")
    if config.reduce == "ordered" and (config.reduce_dtype or config.resident_split):
        other = "reduce_dtype" if config.reduce_dtype else "resident_split"
        raise UsageError(
            f"--{other} makes the result depend on the replicas, which --reduce=ordered is meant "
            "to prevent. Drop one of them."
        )
    per_worker = towers(config) * config.grad_accum
    workers = 1 if config.strategy == "spmd" else len(config.workers) or config.local_workers or 1
    check_micro_batches(config.batch_size, per_worker * workers)
    if config.validation_split + config.test_split >= 1:
        raise UsageError(
            "--validation_split and --test_split leave nothing to train on. Lower them."
        )
    if bool(config.workers) != (config.worker_index is not None):
        raise UsageError("--workers and --worker_index go together. Give both.")
    if config.workers and (config.worker_index or 0) >= len(config.workers):
        raise UsageError(
            f"--worker_index={config.worker_index}: it counts from 0, so the last is "
            f"{len(config.workers) - 1}."
        )
    if len(set(config.workers)) < len(config.workers):
        raise UsageError("--workers names an address twice. Give each worker its own port.")
    if config.eager and (config.trace_steps or (config.xla == "on" and given(config, "xla"))):
        other = "--trace_steps" if config.trace_steps else "--xla=on"
        raise UsageError(f"{other} needs a traced step, and --eager traces none. Drop one of them.")
    if config.patience and config.eval_every == 0:
        raise UsageError(
            "--patience counts evaluations, and --eval_every=0 makes none. Set an interval."
        )


def _fit_to_mesh(config: "Config", declared: Mapping[str, Flag]) -> None:
    """Refuses what was typed and has no meaning under `spmd`, and drops a preset's values."""
    for name, why in _NOT_ON_A_MESH.items():
        if getattr(config, name) not in (declared[name].default, 1 if name == "towers" else None):
            refuse_if_given(config, name, f"under --strategy=spmd, {why}")
            vars(config)[name] = declared[name].default
    if config.xla == "off":
        refuse_if_given(config, "xla", "--strategy=spmd runs only a compiled step")
        vars(config)["xla"] = "auto"
    if config.optimizer == "lazy_adam":
        raise Unsuited(
            "--optimizer=lazy_adam needs the op Unique, whose size XLA's partitioner cannot know. "
            "Use --optimizer=adam, or another strategy."
        )


def _check_pipeline(config: "Config") -> None:
    stages, named = config.pipeline, len(config.devices)
    if named and stages > 1 and named != stages * towers(config):
        raise UsageError(
            f"--pipeline={stages} needs {stages} devices for each tower, and --devices names "
            f"{named}. Name {stages * towers(config)}, with one tower's stages after another's."
        )
    if config.pipeline_cuts and len(config.pipeline_cuts) != stages - 1:
        raise UsageError(
            f"--pipeline={stages} takes {stages - 1} of --pipeline_cuts, and there are "
            f"{len(config.pipeline_cuts)}. Name the first layer of every stage but the first."
        )


def check_micro_batches(batch_size: int, micro_batches: int) -> None:
    if batch_size < micro_batches:
        raise UsageError(
            f"--batch_size={batch_size} cannot be cut into {micro_batches} micro-batches (replicas "
            f"x grad_accum). Use --batch_size={micro_batches} or more, or fewer micro-batches."
        )
