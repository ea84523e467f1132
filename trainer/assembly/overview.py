"""The lines with which a run opens: what was chosen for the experiment."""

from pathlib import Path

from trainer.assembly.experiment import Experiment
from trainer.base import console, device_names
from trainer.base.console import plural, say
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
    say(f"update   {experiment.optimization.words}")
    say(f"data     {config.dataset}: {', '.join(sizes)}")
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
    if experiment.facts.unseeded:
        console.warn(
            f"{experiment.facts.unseeded[0]} draws from TensorFlow's own generator, so this run "
            "cannot be repeated or resumed exactly. Use keras.random or batch.random."
        )


def _cpu_computes_in(precision: str) -> bool:
    """False only where Linux says that half precision would be emulated."""
    features = {"mixed_bfloat16": ("bf16",), "mixed_float16": ("_fp16", "asimdhp")}.get(precision)
    try:
        return not features or any(name in Path("/proc/cpuinfo").read_text() for name in features)
    except OSError:
        return True
