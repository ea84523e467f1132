"""run.json: what the experiment is. A resume must match it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.assembly.scheduling import schedule_of
from trainer.base import console
from trainer.base.errors import UsageError
from trainer.config import values
from trainer.config.flag import Trait, having
from trainer.config.schema import FLAGS, Config
from trainer.data import DataSpec
from trainer.input import fingerprint
from trainer.input.loading import Data
from trainer.run_folder import folder, provenance


def describe(config: Config, data: Data, devices: list[str]) -> dict[str, Any]:
    return {
        "format_version": folder.FORMAT_VERSION,
        "experiment": _experiment(config, data),
        "data": {
            "name": data.dataset.name or config.dataset,
            "examples": data.examples,
            "fingerprint": data.fingerprint(),
            "spec": dataclasses.asdict(data.spec),
            "layout": data.layout,
        },
        "devices": devices,
        "versions": provenance.versions(),
        **provenance.of_code(config),
    }


def with_start(before: dict[str, Any] | None, now: dict[str, Any], step: int) -> dict[str, Any]:
    """What run.json holds once the start `now` goes on from `step`. `before` is None at step 0."""
    # A folder from before `starts` existed knows its first start only.
    earlier = (before.get("starts") or [_start(before, 0)]) if before else []
    return (before or now) | {"starts": [*earlier, _start(now, step)]}


def spec_in(description: dict[str, Any]) -> DataSpec:
    def tuples(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: tuples(item) for key, item in value.items()}
        return tuple(value) if isinstance(value, list) else value

    return DataSpec(**tuples(description["data"]["spec"]))


def differences(
    before: dict[str, Any], now: dict[str, Any], there: str = "there", here: str = "here"
) -> list[str]:
    """One line for each thing that makes two descriptions different experiments.

    `there` and `here` are the words for where each description comes from.
    """
    old, new = before["experiment"], now["experiment"]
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
    return lines


def refuse_another_experiment(before: dict[str, Any], now: dict[str, Any], path: Path) -> None:
    if lines := differences(before, now):
        remedy = (
            f"To resume it, pass --config={path / folder.FLAGS}. For a new experiment, use another "
            f"--run_dir (with --init_from={path} to start from its weights)."
        )
        raise UsageError("\n".join([f"{path} holds a different experiment:", *lines, remedy]))


def warn_of_edits(before: dict[str, Any], now: dict[str, Any]) -> None:
    if before.get("model_sha256") != now["model_sha256"]:
        console.warn(
            "The model's file has changed since this run began. It goes on with the new code."
        )


def _start(description: dict[str, Any], step: int) -> dict[str, Any]:
    facts = ("devices", "versions", "git", "model_sha256")
    return {"step": step} | {key: description.get(key) for key in facts}


def _experiment(config: Config, data: Data) -> dict[str, str]:
    found = {name: getattr(config, name) for name in having(FLAGS, Trait.WEIGHTS)}
    schedule = schedule_of(config, data.examples)
    found["warmup_steps"] = schedule.warmup
    if schedule.kind in ("cosine", "linear"):  # otherwise a run may be made longer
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
    return {name: "" if value is None else values.spell(value) for name, value in found.items()}
