"""Finds a finished run's folder and config, for the commands that use its model. No TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.base import console, stores
from trainer.base.errors import UsageError
from trainer.config import layers, stored, values
from trainer.config.flag import Trait, flag, having, parse_all
from trainer.config.schema import FLAGS, Config
from trainer.run_folder import folder, shapes


@dataclass(frozen=True)
class CheckpointOptions:
    """The flags of every command that opens a run's model."""

    run_dir: str | None = flag(
        None, values.run_folder, "The run folder. It may also be given bare."
    )
    checkpoint: str = flag("latest", values.text, "latest, best, or a step.")
    live_weights: bool = flag(
        False, values.boolean, "Use the live weights of a run that has a moving average."
    )


@dataclass(frozen=True)
class SavedRun:
    path: Path
    description: dict[str, Any]
    config: Config  # the run's model and data, on the devices that are asked for now
    options: CheckpointOptions


def named_folder(arguments: Sequence[str], run_dir: str | None) -> Path:
    """The one run folder that a command was given, either bare or as --run_dir."""
    named = [*arguments, *filter(None, [run_dir])]
    if len(named) != 1:
        raise UsageError("Name one run folder, as in --run_dir=runs/mlp-20260101-120000.")
    return stores.local(named[0])


def find(
    options: CheckpointOptions, arguments: Sequence[str], flags: Mapping[str, Any]
) -> SavedRun:
    path = named_folder(arguments, options.run_dir)
    description = folder.read_description(path)
    shapes.check_layout(description["data"], path / folder.DESCRIPTION)
    held = folder.read_flags(path)
    if absent := {"model", "dataset"} - held.keys():
        raise UsageError(f"{path / folder.FLAGS} has no --{min(absent)}. Restore it from a copy.")
    if description["data"]["name"] == folder.OF_CALLER:
        raise UsageError(
            f"{path} is of trainer.fit or trainer.distribute, whose model and data stay with your "
            "program. Build the model there, and give it the same run_dir or the arrays of "
            f"{folder.WEIGHTS}. Here, `report` and `compare` read this folder."
        )
    kept = {name: held[name] for name in having(FLAGS, Trait.REOPENS) if name in held}
    named = kept["dataset"], flags.get("dataset", kept["dataset"])
    if len({layers.absolute(FLAGS["dataset"], each) for each in named}) > 1:
        kept = layers.for_other_data(FLAGS, kept)
    if flags.get("strategy") == "multi_worker":
        raise UsageError(
            "A saved model runs in one process. Use --towers in place of --strategy=multi_worker."
        )
    if flags.get("precision") == "auto":  # the run has made that choice
        flags = {name: value for name, value in flags.items() if name != "precision"}
    # Whatever the model's recipe says of placement, the flags given now decide it.
    placement = {"strategy": "towers", "place": (), "pipeline": 1, "grad_accum": 1} | (
        {} if "devices" in flags else {"towers": 1}
    )
    own = parse_all(FLAGS, kept)
    check_stored(path, own, [name for name in ("model", "embeddings") if name not in flags])
    asked = layers.overlay(FLAGS, own, placement | dict(flags), merge=True)
    return SavedRun(path, description, Config(**asked), options)


def check_stored(run: Path, flags: Mapping[str, Any], names: Sequence[str]) -> None:
    """Refuses what these flags may not name unless they are typed, and tells what they will run."""
    for source in dict.fromkeys(stored.checked(run, flags, names)):
        console.note(f"code     {source}, as {run / folder.FLAGS} says")
