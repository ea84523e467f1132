"""The lines with which a run opens: what was chosen for the experiment."""

import sys
from pathlib import Path

from trainer.assembly import lengths, meetings, memory_savers, on_mesh, threads
from trainer.assembly.experiment import Experiment
from trainer.base import console, device_names
from trainer.base.console import plural, say
from trainer.devices import cards, half_precision
from trainer.engine.graph.xla import in_words
from trainer.engine.loss import compile_settings, model_steps
from trainer.engine.loss.objective import Source
from trainer.engine.loss.task_checks import overrides

_MOST_CLASSES = 20


def show(experiment: Experiment, folder: Path) -> None:
    config, data, strategy = experiment.config, experiment.data, experiment.strategy
    network, split, steps = experiment.network, experiment.split, experiment.schedule.steps
    count = sum(network.variables[path].shape.num_elements() for path in network.trainable)
    sizes = [f"{data.examples:,} train" if data.examples else "generated"]
    sizes += [f"{len(held):,} {name}" for name, held in experiment.held_out.items()]
    workers = f"{strategy.workers} workers, each with " if strategy.workers > 1 else ""
    read = steps * config.batch_size + experiment.inputs.plan.offset
    epochs = f" ({console.rounded(read / data.epoch_size)} epochs)" if data.epoch_size else ""
    xla = in_words(experiment.xla.level, experiment.xla.reason)
    say(f"model    {config.model}: {count:,} trainable parameters, {config.precision}")
    if experiment.precision.reason:
        say(f"         --precision=auto chose {config.precision}: {experiment.precision.reason}")
    say(f"loss     {_loss_in_words(experiment)}")
    say(f"update   {experiment.optimization.words}")
    say(f"data     {config.dataset}: {', '.join(sizes)}")
    if names := data.spec.class_names:
        say(f"classes  {_classes_in_words(names)}")
    for line in experiment.pixels.in_words:
        say(f"pixels   {line}")
    if experiment.length_buckets:
        say(f"lengths  {lengths.in_words(experiment.length_buckets, config.length_buckets)}")
    say(f"input    {experiment.inputs.name}: {experiment.input_reason}")
    if store := strategy.store:
        kind = store.mesh.devices[0].device_kind if store.mesh.is_on_gpus else "logical CPU"
        among = f" among {strategy.workers} workers" if strategy.workers > 1 else ""
        say(f"mesh     {store.mesh}: {plural(len(store.mesh.devices), kind)}{among}")
        for line in on_mesh.lines(store, network, experiment.state):
            say(f"         {line}")
    else:
        say(f"devices  {workers}{', '.join(experiment.layout.devices)} ({experiment.layout.note})")
    if threads.within_an_op() == 1 and not config.intra_op_threads:
        say("         each op has one thread; --intra_op_threads changes that")
    say(f"strategy {config.strategy}, summed by {strategy.reduce}; XLA: {xla}")
    _show_kernels(experiment)
    memory_savers.show(experiment)
    say(
        f"steps    {steps:,}{epochs} of batch {config.batch_size} in "
        f"{plural(split.micro_batches, 'micro-batch')}"
    )
    for number, line in enumerate(meetings.lines(experiment)):
        say(f"{'' if number else 'rows':9}{line}")
    say(
        f"run      {folder}" + (f", resumed at step {experiment.step:,}" if experiment.step else "")
    )
    on_cpu = device_names.kind(experiment.all_devices[0]) == "CPU"
    if on_cpu and half_precision.is_emulated_on_cpu(config.precision):
        remedy = "A new run" if experiment.step else "The run"
        console.warn(
            f"This CPU has to emulate {config.precision}. {remedy} would be faster with "
            "--precision=float32, which --precision=auto chooses here."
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


def _show_kernels(experiment: Experiment) -> None:
    runtime, fused = experiment.runtime, experiment.kernels.fused
    if runtime.uses_tf32 and experiment.config.precision != "float64":
        say("         float32 is multiplied as TensorFloat-32; --tf32=off keeps all its bits")
    if fused and fused.cases and not experiment.xla.gave_up:
        say(
            "         attention is cuDNN's fused kernel, which matched plain attention on this card"
        )
    gpus = filter(runtime.is_gpu, experiment.layout.devices)
    newest = max((cards.capability(gpu, experiment.layout) for gpu in gpus), default=())
    if slow := cards.why_slow_to_start(newest):
        say(f"         {slow}")


def _classes_in_words(names: tuple[str, ...]) -> str:
    """On one line, however many and whatever they are."""
    if len(names) > 2 and names == tuple(map(str, range(len(names)))):
        return f"{len(names):,}: 0 to {len(names) - 1}"
    shown = [
        name
        if name.isprintable() and name.strip() == name != "" and "," not in name
        else repr(name)
        for name in (name[:40] + "..." * (len(name) > 40) for name in names[:_MOST_CLASSES])
    ]
    line = f"{len(names):,}: {', '.join(shown)}" + ", ..." * (len(names) > _MOST_CLASSES)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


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
    if source is Source.STEP:
        why = model_steps.why_not_evaluated(task)
        listed = ", ".join(experiment.metric_names)
        return f"as train_step returns it: {listed}" + (f"; no evaluation, as {why}" if why else "")
    if source is Source.TASK:
        loss = "the task's" + ", not the model's" * compile_settings.has_loss(model)
    elif source is Source.DEFAULT:
        loss = (
            "cross-entropy"
            + ", by --label_smoothing, not compile()'s" * compile_settings.has_loss(model)
        )
    elif compile_settings.overrides(model, "compute_loss"):
        loss = "the model's compute_loss"
    else:
        losses = " and ".join(compile_settings.loss_names(model)) or "add_loss alone"
        loss = f"{losses}, from compile()"
    if overrides(task, "metrics"):
        origin = ", the task's" + ", not compile()'s" * compile_settings.has_metrics(model)
    else:
        origin = ", with compile()'s" * compile_settings.has_metrics(model)
    names = experiment.metric_names[1:]
    listed = ", ".join(names[:6]) + ", ..." * (len(names) > 6)
    return loss + f"; metrics: {listed}{origin}" * bool(names)
