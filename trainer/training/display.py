"""What a run prints: what was chosen, its progress, and its result."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trainer.assembly.experiment import Experiment
from trainer.base import console, device_names
from trainer.base.console import plural, say
from trainer.engine.xla import in_words

_LINE_SECONDS = 5.0  # between plain lines, unless --log_every asks for each


def opening(experiment: Experiment, folder: Path) -> None:
    config, data, strategy = experiment.config, experiment.data, experiment.strategy
    network, split, steps = experiment.network, experiment.split, experiment.schedule.steps
    count = sum(network.variables[path].shape.num_elements() for path in network.trainable)
    sizes = [f"{data.examples:,} train" if data.examples else "generated"]
    sizes += [f"{len(held):,} {name}" for name, held in experiment.held_out.items()]
    workers = f"{strategy.workers} workers, each with " if strategy.workers > 1 else ""
    epochs = f" ({steps * config.batch_size / data.examples:.3g} epochs)" if data.examples else ""
    xla = in_words(experiment.xla.level, experiment.xla.reason)
    say(f"model    {config.model}: {count:,} trainable parameters, {config.precision}")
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


def figures(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:,}"
        if isinstance(value, int)
        else f"{name} {value:.{6 if abs(value) >= 1e4 else 4}g}"
        for name, value in values.items()
        if isinstance(value, int | float)
    )


def result(summary: Mapping[str, Any]) -> None:
    name = "test" if summary["eval_split"] == "test" else "validation"
    scores = (
        f"{name}: {figures(summary['eval'])}"
        if summary["eval"]
        else "no test data (see --test_split)"
    )
    pace = f", {summary['step_ms']:.3g} ms a step" if summary["step_ms"] else ""
    line = f"result   step {summary['step']:,} on {summary['dataset']}  {scores}"
    line += f"  ({summary['train_seconds']:.1f} s{pace})"
    if missing := summary.get("stands_in_for"):
        line += f"  NOT {missing}: that needs a network, or its official files in --data_dir"
    say(line)
    if target := summary.get("target"):
        say(
            f"target   accuracy {target['accuracy']:g} at step {target['step']:,}, after "
            f"{target['seconds']:.1f} s"
        )
    if best := summary.get("best"):
        say(
            f"best     {best['metric']} {best['value']:.4g} at step {best['step']:,}; "
            "`--checkpoint=best` opens it"
        )


class ProgressDisplay:
    """A bar on a terminal, and plain lines otherwise."""

    def __init__(self, experiment: Experiment) -> None:
        self._names = experiment.facts.metric_names
        self._total, self._every_record = (
            experiment.schedule.steps,
            bool(experiment.config.log_every),
        )
        self._last_line = 0.0
        hidden = console.muted or not sys.stdout.isatty()
        self._bar = tqdm(
            total=self._total,
            initial=experiment.step,
            unit="step",
            leave=False,
            disable=hidden,
            file=sys.stdout,
            dynamic_ncols=True,
        )

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def record(self, record: Mapping[str, Any]) -> None:
        shown = figures(
            {name: record[name] for name in (*self._names, "step_ms") if name in record}
        )
        if record.get("skipped_steps"):
            shown += f"  skipped {record['skipped_steps']}"
        self._bar.set_postfix_str(shown, refresh=False)
        for key, name in (("validation", "validation"), ("eval", "test")):
            if key in record:
                scores = {k: v for k, v in record[key].items() if k != "examples"}
                shown += f"  | {name}: {figures(scores)}"
        is_time = self._every_record or time.monotonic() - self._last_line > _LINE_SECONDS
        if "eval" in record or "validation" in record or (self._bar.disable and is_time):
            self._last_line = time.monotonic()
            say(f"step {record['step']:>{len(str(self._total))}}/{self._total}  {shown}")

    def close(self) -> None:
        self._bar.close()
