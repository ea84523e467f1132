"""The records of metrics.jsonl, and summary.json."""

from collections.abc import Mapping
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.devices.usage import usage
from trainer.run_folder import provenance
from trainer.run_folder.folder import FORMAT_VERSION
from trainer.run_folder.progress import Progress

Figures = Mapping[str, Mapping[str, float]]  # by split


def record(
    experiment: Experiment, progress: Progress, step_ms: float | None, figures: Figures
) -> dict[str, Any]:
    """Takes the training metrics since the last record."""
    examples, batch = experiment.data.examples, experiment.config.batch_size
    found: dict[str, Any] = {"step": experiment.step}
    if examples:
        found["epoch"] = round(experiment.step * batch / examples, 4)
    found |= {name: v for name, v in experiment.take_metrics().items() if name not in found}
    found["learning_rate"] = float(experiment.state.counters.rate.numpy())
    found |= (
        _loss_scaling(experiment)
        | _speed(batch, progress, step_ms)
        | usage(experiment.strategy.devices)
    )
    return found | {"eval" if split == "test" else split: dict(f) for split, f in figures.items()}


def summary(
    experiment: Experiment, progress: Progress, figures: Figures, status: str
) -> dict[str, Any]:
    config, strategy = experiment.config, experiment.strategy
    split = next((name for name in ("test", "validation") if name in figures), None)
    found = {
        "format_version": FORMAT_VERSION,
        "status": status,
        "model": config.model,
        "dataset": config.dataset,
        "strategy": config.strategy,
        "devices": experiment.all_devices,
        "shards": experiment.split.micro_batches,
        "input": experiment.inputs.name,
        "xla": experiment.xla.level,
        "step": experiment.step,
        "steps": experiment.schedule.steps,
        **_speed(config.batch_size, progress, progress.step_ms),
        **_loss_scaling(experiment),
        **usage(strategy.devices),
        "eval": dict(figures[split]) if split else {},
        "eval_split": split,
        "validation": figures.get("validation"),
        "stands_in_for": experiment.data.stands_in_for,
        "target": progress.target,
        "versions": provenance.versions(),
    }
    if config.target_accuracy:
        found["time_to_target"] = progress.target["seconds"] if progress.target else None
    if progress.best_of and progress.best_step is not None:
        mode, _, metric = progress.best_of.partition(" ")
        found["best"] = {
            "metric": metric,
            "mode": mode,
            "value": progress.best_value,
            "step": progress.best_step,
        }
    return {
        key: value
        for key, value in found.items()
        if value is not None or key not in ("validation", "stands_in_for", "target")
    }


def _speed(batch: int, progress: Progress, step_ms: float | None) -> dict[str, Any]:
    return {
        "step_ms": step_ms and float(f"{step_ms:.5g}"),
        "examples_per_second": step_ms and round(batch / step_ms * 1e3, 1),
        "train_seconds": round(progress.train_seconds, 3),
    }


def _loss_scaling(experiment: Experiment) -> dict[str, Any]:
    loop = experiment.state.counters.existing()
    return {
        name: loop[name].numpy().item() for name in ("loss_scale", "skipped_steps") if name in loop
    }
