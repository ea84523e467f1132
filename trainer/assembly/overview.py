"""The lines with which a run opens: what was chosen for the experiment."""

from pathlib import Path

from trainer.assembly import lengths
from trainer.assembly.experiment import Experiment
from trainer.base import console, device_names
from trainer.base.console import plural, say
from trainer.engine import compiled
from trainer.engine.objective import Source
from trainer.engine.task_checks import overrides
from trainer.engine.xla import in_words


def show(experiment: Experiment, folder: Path) -> None:
    config, data, strategy = experiment.config, experiment.data, experiment.strategy
    network, split, steps = experiment.network, experiment.split, experiment.schedule.steps
    count = sum(network.variables[path].shape.num_elements() for path in network.trainable)
    sizes = [f"{data.examples:,} train" if data.examples else "generated"]
    sizes += [f"{len(held):,} {name}" for name, held in experiment.held_out.items()]
    workers = f"{strategy.workers} workers, each with " if strategy.workers > 1 else ""
    epochs = f" ({steps * config.batch_size / data.examples:.3g} epochs)" if data.examples else ""
    xla = in_words(experiment.xla.level, experiment.xla.reason)
    say(f"model    {config.model}: {count:,} trainable parameters, {config.precision}")
    say(f"loss     {_loss_in_words(experiment)}")
    say(f"update   {experiment.optimization.words}")
    say(f"data     {config.dataset}: {', '.join(sizes)}")
    if experiment.task._raw_pixels:
        say("         pixels stay 0 to 255, as the model rescales them itself")
    if experiment.length_buckets:
        say(f"lengths  {lengths.in_words(experiment.length_buckets, config.length_buckets)}")
    say(f"input    {experiment.inputs.name}: {experiment.input_reason}")
    say(f"devices  {workers}{', '.join(strategy.devices)} ({experiment.layout.note})")
    say(f"strategy {config.strategy}, summed by {strategy.reduce}; XLA: {xla}")
    say(
        f"steps    {steps:,}{epochs} of batch {config.batch_size} in "
        f"{plural(split.micro_batches, 'micro-batch')}"
    )
    say(
        f"run      {folder}" + (f", resumed at step {experiment.step:,}" if experiment.step else "")
    )
    if device_names.kind(strategy.devices[0]) == "CPU" and not _cpu_computes_in(config.precision):
        console.warn(
            f"This CPU has no instructions for {config.precision}, so --precision=float32 will be "
            "faster."
        )
    for name in dict.fromkeys(name for facts in experiment.facts for name in facts.loss.left_out):
        console.warn(
            f"The metric {name} is left out: its update does more than add to its variables, so "
            "it cannot be put together from batches. Compute it in a task's `summarize`."
        )
    if experiment.unseeded:
        console.warn(
            f"{experiment.unseeded[0]} draws from TensorFlow's own generator, so this run "
            "cannot be repeated or resumed exactly. Use keras.random or batch.random."
        )


def _loss_in_words(experiment: Experiment) -> str:
    """Where the loss and the metrics come from."""
    task, model = experiment.task, experiment.task.model
    if phases := [each.update.phase for each in experiment.updates if each.update.phase]:
        return "the task's phases: " + ", ".join(
            p.name
            + f" {p.repeats} times" * (p.repeats > 1)
            + f" every {p.every} steps" * (p.every > 1)
            for p in phases
        )
    source = experiment.facts[0].loss.source
    if source is Source.TASK:
        loss = "the task's" + ", not the model's" * compiled.has_loss(model)
    elif source is Source.DEFAULT:
        loss = "cross-entropy" + ", by --label_smoothing, not compile()'s" * compiled.has_loss(
            model
        )
    elif compiled.overrides(model, "compute_loss"):
        loss = "the model's compute_loss"
    else:
        loss = f"{' and '.join(compiled.loss_names(model)) or 'add_loss alone'}, from compile()"
    if overrides(task, "metrics"):
        origin = ", the task's" + ", not compile()'s" * compiled.has_metrics(model)
    else:
        origin = ", with compile()'s" * compiled.has_metrics(model)
    names = experiment.metric_names[1:]
    listed = ", ".join(names[:6]) + ", ..." * (len(names) > 6)
    return loss + f"; metrics: {listed}{origin}" * bool(names)


def _cpu_computes_in(precision: str) -> bool:
    """False only where Linux says that half precision would be emulated."""
    features = {"mixed_bfloat16": ("bf16",), "mixed_float16": ("_fp16", "asimdhp")}.get(precision)
    try:
        return not features or any(name in Path("/proc/cpuinfo").read_text() for name in features)
    except OSError:
        return True
