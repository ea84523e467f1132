"""run.json: what the experiment is. A resume must match it."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.assembly import adapters, scheduling, threads
from trainer.assembly.experiment import Experiment
from trainer.base import console
from trainer.base.errors import UsageError
from trainer.config import flagfile, rules, values
from trainer.config.flag import Trait, having
from trainer.config.rules import COMPILED
from trainer.config.schema import FLAGS, Config
from trainer.data import DataSpec
from trainer.engine.loss import compile_settings
from trainer.input import fingerprint
from trainer.input.loading import Data
from trainer.run_folder import folder, json_files, provenance

_OPEN = "(left to the model)"  # a flag's value, until it is known whether compile() decides it
_OF_A_START = (
    *("devices", "versions", "git", "model_sha256", "code", "optimizer", "follows_compile"),
    *(threads.KEY, adapters.KEY),
)


def describe(config: Config, data: Data, devices: list[str]) -> dict[str, Any]:
    """As far as it is known before the model is built. `completed` adds the rest."""
    # A Keras schedule takes the place of the rate.
    unknown = _open_flags(config) + ["learning_rate"] * (":" in config.lr_schedule)
    return {
        "format_version": folder.FORMAT_VERSION,
        "experiment": _experiment(config, data) | dict.fromkeys(unknown, _OPEN),
        "data": {
            "name": data.dataset.name or config.dataset,
            "examples": data.examples,
            "fingerprint": data.fingerprint(),
            **({} if data.examples else {"first_batch": fingerprint.digest(data.sample, None)}),
            "spec": dataclasses.asdict(data.spec),
            "layout": data.layout,
            "reading": data.reading,
            "layout_sha256": json_files.checksum(data.layout),
        },
        "devices": devices,
        threads.KEY: threads.within_an_op(),
        "versions": provenance.versions(),
        **provenance.of_code(config, is_generated=data.examples is None),
    }


def completed(begun: dict[str, Any], built: Experiment) -> dict[str, Any]:
    """With what the built model has decided."""
    config, optimization, schedule = built.config, built.optimization, built.optimization.schedule
    experiment = _experiment(config, built.data)
    if optimization.compiled:
        experiment |= dict.fromkeys(_open_flags(config), COMPILED)
        experiment["optimizer"] = f"{COMPILED} {optimization.compiled}"
    if schedule.own or schedule.shape:
        experiment["lr_schedule (some of its rates)"] = scheduling.samples(schedule)
    if schedule.shape:  # it is told the run's length
        experiment["steps"] = str(schedule.steps)
    elif ":" in config.lr_schedule:
        experiment["learning_rate"] = ""
    data = begun["data"]
    if recorded := getattr(built.task, "recorded_args", None):
        data = data | {"reading": data["reading"] | {"model_args": recorded}}
    return begun | {
        "experiment": experiment,
        "data": data,
        "pixels": built.pixels.rules,
        "optimizer": optimization.words,
        "follows_compile": compile_settings.has_loss_or_metrics(built.task.model),
        adapters.KEY: adapters.scales(built.network),
    }


def with_start(before: dict[str, Any] | None, now: dict[str, Any], step: int) -> dict[str, Any]:
    """What run.json holds once the start `now` goes on from `step`. `before` is None at step 0."""
    start = {"step": step} | {key: now[key] for key in _OF_A_START}
    if before is None:
        return now | {"starts": [start]}
    return (
        before
        | {key: now[key] for key in ("data", "pixels")}
        | {"starts": [*before["starts"], start]}
    )


def spec_in(description: dict[str, Any]) -> DataSpec:
    def tuples(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: tuples(item) for key, item in value.items()}
        return tuple(value) if isinstance(value, list) else value

    saved = description["data"]["spec"]
    return DataSpec(**{f.name: tuples(saved[f.name]) for f in dataclasses.fields(DataSpec)})


def differences(
    before: dict[str, Any], now: dict[str, Any], there: str = "there", here: str = "here"
) -> list[str]:
    """One line for each thing that makes two descriptions different experiments.

    `there` and `here` are the words for where each description comes from.
    """
    defaults = {name: _spelled(FLAGS[name].default) for name in having(FLAGS, Trait.WEIGHTS)}
    old, new = defaults | before["experiment"], now["experiment"]
    lines = [
        f"  --{name}: {old[name] or '(none)'} {there}, {new[name] or '(none)'} {here}"
        for name in old
        if name in new and old[name] != new[name]
    ]
    if not fingerprint.same(before["data"]["fingerprint"], now["data"]["fingerprint"]):
        first, second = (
            f"{d['data']['name']} ({d['data']['examples']} examples)" for d in (before, now)
        )
        lines.append(
            f"  the data: {first} {there}, {second} {here}"
            + (", with other contents" if first == second else "")
        )
    else:
        names = (each["data"]["spec"]["class_names"] for each in (before, now))
        pairs = enumerate(itertools.zip_longest(*names))
        lines += [f"  class {n}: {a!r} {there}, {b!r} {here}" for n, (a, b) in pairs if a != b][:5]
    return lines


def refuse_another_experiment(before: dict[str, Any], now: dict[str, Any], path: Path) -> None:
    known = {name: value for name, value in now["experiment"].items() if value != _OPEN}
    if lines := differences(before, now | {"experiment": known}):
        remedy = (
            f"To resume it, pass --config={path / folder.FLAGS}. For a new experiment, use another "
            f"--run_dir (with --init_from={path} to start from its weights)."
        )
        raise UsageError("\n".join([f"{path} holds a different experiment:", *lines, remedy]))


def warn_of_edits(before: dict[str, Any], now: dict[str, Any], run: Path) -> None:
    for what in provenance.edits(before, now):
        console.warn(f"{what} has changed since the run {run} began. It goes on with the new code.")


def warn_of_other_draws(before: dict[str, Any], now: dict[str, Any]) -> None:
    """A generator has no fingerprint."""
    old, new = before["data"], now["data"]
    if old.get("first_batch", new.get("first_batch")) != new.get("first_batch"):
        console.warn(
            "The generator's first batch is not what it was when the run began, so the run will "
            "not match an unbroken one. If it draws at random, draw from its `seed` argument."
        )


def _open_flags(config: Config) -> list[str]:
    """Those that compile() decides, if the model turns out to have an optimizer."""
    found = [name for name in having(FLAGS, Trait.COMPILE) if not rules.stated(config, name)]
    return ["optimizer", *found] if rules.leaves_optimizer_open(config) else []


def _spelled(value: Any) -> str:
    return "" if value is None else values.spell(value)


def _experiment(config: Config, data: Data) -> dict[str, str]:
    found = {name: getattr(config, name) for name in having(FLAGS, Trait.WEIGHTS)}
    schedule = scheduling.schedule_of(config, data.epoch_size)
    found["warmup_steps"] = schedule.warmup
    if schedule.kind in ("cosine", "linear", "wsd"):  # otherwise a run may be made longer
        found["steps"] = schedule.steps
    if schedule.kind == "step":
        found["lr_decay_steps"] = schedule.decay_steps
    if data.examples is None:
        found |= {"dataset": config.dataset, "dataset_args": config.dataset_args}
    for name, value in found.items():
        if Trait.PATH in FLAGS[name].traits and value:  # a file may change folder
            found[name] = Path(value).name
        elif isinstance(value, Mapping):
            found[name] = dict(sorted(value.items()))
    if "pipeline" in data.layout:  # only here does the input mode decide the order
        found["input (the tf.data pipeline's reading)"] = data.layout["pipeline"]
    return {name: _spelled(value) for name, value in flagfile.all_shown(found).items()}
