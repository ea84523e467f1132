"""`eval`: scores a run's checkpoint on its held-out data, or on other data."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.base import console, files
from trainer.base.errors import UsageError
from trainer.cli.command import Command, Invocation, groups
from trainer.config import flagfile, layers, no_effect, rules, schema, values
from trainer.config.flag import Trait, flag, having
from trainer.data import Split
from trainer.devices.startup import load_tensorflow
from trainer.run_folder import saved
from trainer.run_folder.saved import CheckpointOptions, SavedRun


@dataclass(frozen=True)
class Options(CheckpointOptions):
    json: bool = flag(False, values.boolean, "Print the figures as JSON.")


def _run(invocation: Invocation) -> int:
    flags = dict(invocation.flags)
    run = saved.find(invocation.options, invocation.arguments, flags)
    config = run.config
    if "batch_size" in flags and "eval_batch_size" not in flags:
        config = config.replace(eval_batch_size=config.batch_size // rules.towers(config))
        run = dataclasses.replace(run, config=config)
    splits = _splits(run, flags)

    load_tensorflow(verbose=config.log_device_placement)
    from trainer.assembly.evaluating import evaluator_of
    from trainer.assembly.trained import open_trained
    from trainer.training import display

    with open_trained(run) as trained:
        no_effect.warn_of_replicas(config, trained.runtime.strategy.replicas)
        evaluator = evaluator_of(trained.runtime, trained.network, trained.spec)
        figures = {
            name: evaluator.evaluate(trained.storer.split(s), name) for name, s in splits.items()
        }
    if invocation.options.json:
        print(
            files.to_json(
                {"step": trained.step}
                | {"eval" if n == "test" else n: f for n, f in figures.items()}
            )
        )
    else:
        for name, scores in figures.items():
            console.say(f"step {trained.step:,}  {name}: {display.figures(scores)}")
    return 0


def _splits(run: SavedRun, flags: dict[str, Any]) -> dict[str, Split]:
    from trainer.input import fingerprint, loading, sources, table_features
    from trainer.input.sources.parts import FloatTargets
    from trainer.input.sources.request import notify

    config, known = run.config, run.description["data"]
    if "test_dataset" not in flags:
        untyped = [name for name in ("dataset", "test_dataset", "data_dir") if name not in flags]
        saved.check_stored(run.path, vars(config), untyped)
    own = layers.read_flagfile(run.path / "flags.cfg")["dataset"]
    own = layers.absolute(schema.FLAGS["dataset"], own)
    if "test_dataset" in flags or flagfile.applicable(config)["dataset"] != own:
        name = flags.get("test_dataset", config.dataset)
        of_data = having(schema.FLAGS, Trait.OF_DATASET)
        reading = {key: flags[key] for key in of_data if key in flags and key != "test_dataset"}
        with loading.devices_first(config, name):
            split = sources.open_inputs(sources.Request(name, **reading), known["layout"])
        first = split.take(np.arange(1))
        if known["spec"]["label_shape"] is not None and first.labels is None:
            raise UsageError(
                f"{name} has no labels to score against. Name them with --label_column, or use "
                "`predict`."
            )
        if first.weights is not None:
            notify(f"there are sample weights for {name}.")
        elif "weights" in known["layout"]:
            notify(f"{name} has no array {known['layout']['weights']!r}, so no sample weights.")
        return {"test": table_features.as_in_training(split, known["layout"])}
    data = loading.reopen_data(config.replace(run_dir=str(run.path)), known["layout"])
    if not data.held_out():
        raise UsageError("This run has no test or validation data. Name some with --test_dataset.")
    held_out = {k: v for k, v in known["fingerprint"].items() if k.endswith(("test", "validation"))}
    if not fingerprint.same(held_out | {"train": None}, data.fingerprint(held_out)):
        raise UsageError(
            f"The held-out examples of {config.dataset} are not those of the run, so they may have "
            "been trained on. Restore the data, or name what to score with --test_dataset."
        )
    if data.spec.float_targets and not known["spec"]["float_targets"]:  # it was trained on floats
        return {name: FloatTargets(split) for name, split in data.held_out().items()}
    return data.held_out()


COMMAND = Command(
    summary="Score a run's checkpoint on its held-out data, or on --test_dataset.",
    example="python -m trainer eval --run_dir=runs/first --checkpoint=best",
    run=_run,
    flags=(
        *(
            "model",
            "model_args",
            "embeddings",
            "dataset",
            "data_dir",
            "test_dataset",
            "input_columns",
            "label_column",
            "dataset_args",
        ),
        *(
            "strategy",
            "mesh",
            "layout",
            "towers",
            "devices",
            "variable_device",
            "place",
            "batch_size",
            "eval_batch_size",
        ),
        *groups(schema.RUNTIME),
    ),
    options=Options,
    arguments="[RUN]",
)
