"""Goes on from a checkpoint, perhaps on other devices, without changing the experiment."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import console
from trainer.base.errors import UsageError
from trainer.batching import BatchSplit
from trainer.config import layers, rules, values
from trainer.config.flag import Trait, having, parse_all
from trainer.config.schema import FLAGS, Config
from trainer.run_folder import checkpoint_keys, folder, provenance
from trainer.run_folder.checkpoint_keys import METRICS
from trainer.run_folder.checkpoints import Checkpoint


def own_settings(config: Config, run: Path) -> dict[str, str]:
    """The flags for watching and saving that the last start had, and that were not typed now.

    A flagfile counts as typed, but a shipped preset does not.
    """
    try:
        held = layers.read_flagfile(run / folder.FLAGS)
    except UsageError:  # a run resumes without that file
        return {}
    is_shipped = config.config and layers.preset_path(config.config).parent == layers.PRESETS
    is_typed = rules.given if is_shipped else rules.chosen
    names = [n for n in having(FLAGS, Trait.KEPT) if n in held and not is_typed(config, n)]
    before = parse_all(FLAGS, {name: held[name] for name in names}, f"{run / folder.FLAGS}: ")
    if is_typed(config, "best_metric") and config.best_metric != held.get("best_metric", "loss"):
        before.pop("best_mode", None)
    return {name: values.spell(v) for name, v in before.items() if v != getattr(config, name)}


def keep_settings(config: Config, settings: Mapping[str, str]) -> Config:
    if not settings:
        return config
    flags = " ".join(f"--{name}={value}" for name, value in settings.items())
    console.say(f"resume   with the run's own {flags}")
    return config.replace(**settings)


def keep_micro_batches(config: Config, checkpoint: Checkpoint, replicas: int) -> Config:
    """Makes up for another number of replicas with --grad_accum, unless that flag was given."""
    count = checkpoint.progress["micro_batches"]
    free = not rules.given(config, "grad_accum") and not config.reshard
    if free and replicas * config.grad_accum != count and count % replicas == 0:
        console.say(
            f"resume   with --grad_accum={count // replicas}, which keeps the run's "
            f"{console.plural(count, 'micro-batch')}"
        )
        return config.replace(grad_accum=count // replicas)
    return config


def keep_optimizer(config: Config, before: dict[str, Any], now: dict[str, Any]) -> Config:
    """A run whose flags chose its optimizer keeps that, though its model is compiled with one."""
    if before["experiment"]["optimizer"].startswith(rules.COMPILED) or provenance.edits(
        before, now
    ):
        return config
    return rules.as_if_from_flagfile(config, "optimizer")


def warn_of_other_rounding(config: Config, run: Path) -> None:
    """Compares with flags.cfg, which each start writes anew."""
    try:
        held = layers.read_flagfile(run / folder.FLAGS)
    except UsageError:  # a run resumes without that file
        return
    ordered = "ordered" in (held.get("reduce"), config.reduce)  # no other order is promised to last
    for name in [*having(FLAGS, Trait.ROUNDING), *["reduce"] * ordered]:
        before, now = held.get(name, FLAGS[name].default), getattr(config, name)
        if before != now:
            console.warn(
                f"--{name} was {before or 'not set'} at the last start and is {now or 'not set'} "
                "now. That changes the rounding, so the run may not match an unbroken one. Use "
                "the earlier setting to keep it."
            )


def check_steps(step: int, last: int, stop_after: int | None) -> None:
    if step > last:
        raise UsageError(
            f"The run is at step {step}, past the {last} steps "
            "asked for. Ask for more, or use another --run_dir."
        )
    if stop_after and stop_after < step:
        raise UsageError(
            f"--stop_after={stop_after}: the run is already at step {step}. Raise it, or drop it."
        )


def fitted(checkpoint: Checkpoint, here: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The checkpoint's values, for a state with these shapes."""
    saved = checkpoint_keys.variables_in(checkpoint.values)
    here = {k: v for k, v in here.items() if k in saved or not checkpoint_keys.is_optional(k)}
    here = checkpoint_keys.without_base(
        here, checkpoint_keys.base_in(checkpoint.values).keys() - checkpoint.weights.keys()
    )
    if saved[METRICS].shape != here[METRICS]:  # the task's metrics were edited
        saved[METRICS] = np.zeros(here[METRICS])
    there = {key: value.shape for key, value in saved.items()}
    for key in sorted(here.keys() | there.keys(), reverse=True):
        if here.get(key) != there.get(key):
            raise UsageError(
                f"The model no longer fits the checkpoint: {key} is {there.get(key, 'absent')} "
                f"there and {here.get(key, 'absent')} here. Undo the change to its file or its "
                "--embeddings, or start a new run "
                "with --init_from."
            )
    saved |= checkpoint_keys.of_loose(checkpoint_keys.loose_in(checkpoint.values))
    return saved | checkpoint_keys.of_input(checkpoint_keys.input_in(checkpoint.values))


def check_micro_batches(
    checkpoint: Checkpoint,
    split: BatchSplit,
    resident_split: bool,
    reshard: bool,
    dependence: Callable[[], list[str]],
) -> None:
    before = checkpoint.progress
    if resident_split and split.replicas != before["replicas"]:
        reason = f"--resident_split ties its order to its {before['replicas']} replicas"
    elif split.micro_batches == before["micro_batches"]:
        return
    elif reasons := dependence() + ["--resident_split ties its order to them"] * resident_split:
        reason = f"the result depends on their number, as {', and '.join(reasons)}"
    else:
        console.say(
            f"resume   micro-batches go from {before['micro_batches']} to {split.micro_batches}; "
            "as nothing joins an example to the others of its micro-batch, that changes only "
            "rounding"
        )
        return
    counts = f"{before['micro_batches']} to {split.micro_batches}"
    change = f"The run's micro-batches (replicas x grad_accum) would go from {counts}"
    if not reshard:
        raise UsageError(
            f"{change}; {reason}. Keep that with --towers and --grad_accum, or pass --reshard to "
            "accept a different result."
        )
    console.warn(f"{change}, so it will not match an unbroken run.")
