"""`predict`: runs a run's model on new files."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from trainer.base import console
from trainer.base.errors import UsageError
from trainer.batching import Batched
from trainer.cli import prompting
from trainer.cli.command import Command, Invocation, groups
from trainer.config import schema, values
from trainer.config.flag import flag
from trainer.data import DataSpec
from trainer.devices.startup import load_tensorflow
from trainer.run_folder import outputs as guarded
from trainer.run_folder import saved
from trainer.serving import destination, writers
from trainer.serving.names import OUTPUTS

_READING = ("data_dir", "input_columns", "dataset_args")


@dataclass(frozen=True)
class Options(prompting.PromptOptions):
    dataset: str | None = flag(None, values.text, "The new examples: a path or FILE.py:NAME.")
    output: str | None = flag(
        None, values.path, "A .csv, .jsonl or .npz file. Default: CSV on standard output."
    )
    overwrite: bool = flag(False, values.boolean, "Replace --output if it exists.")
    batch_size: int = flag(256, values.integer(1), "Examples that go through the model at once.")


def _run(invocation: Invocation) -> int:
    from trainer.input import loading, sources, table_features

    options, flags = invocation.options, dict(invocation.flags)
    reading = {name: flags.pop(name) for name in _READING if name in flags}
    if len(flags.get("devices", ())) > 1:
        raise UsageError("`predict` runs on one device. Name one in --devices.")
    prompting.check(options, reading)
    if options.prompt:
        return prompting.run(saved.find(options, invocation.arguments, flags), options)
    if not options.dataset:
        raise UsageError(
            "Name the examples to predict for, as in --dataset=new.csv, or give a language model a "
            "--prompt."
        )
    run, path, table = (
        saved.find(options, invocation.arguments, flags),
        _output(options),
        sys.stdout,
    )
    if path:
        given = invocation.flags | {"dataset": options.dataset}
        guarded.refuse_inputs(path, run.path, given, _is_earlier_output(path))

    # Standard output is for the predictions alone, whatever a model's or a reader's code prints.
    with contextlib.redirect_stdout(sys.stderr):
        request = sources.Request(options.dataset, **reading)
        with loading.devices_first(run.config, options.dataset):
            split = sources.open_inputs(request, run.description["data"]["layout"])
        if not len(split):
            raise UsageError(f"{options.dataset} has no examples. Check the path.")
        split = table_features.as_in_training(split, run.description["data"]["layout"])
        load_tensorflow(verbose=run.config.log_device_placement)
        from trainer.assembly.trained import open_trained
        from trainer.serving.predictor import Predictor

        with open_trained(run) as trained:
            spec, predictor = trained.spec, Predictor(trained, run.config.seed)
            batches = _batches(split, predictor, spec, options.batch_size, path is not None)
            if path:
                writers.to_file(path, batches, spec.class_names)
            else:
                try:
                    writers.as_csv(table, batches, spec.class_names)
                    table.flush()
                except BrokenPipeError:  # as from `| head`; Python's last flush would complain too
                    os.dup2(os.open(os.devnull, os.O_WRONLY), table.fileno())
    if path:
        count = console.plural(len(split), "prediction")
        console.say(f"Wrote {count} of step {trained.step:,} to {options.output}.")
    return 0


def _output(options: Options) -> Path | None:
    if not options.output:
        if options.overwrite:
            raise UsageError("--overwrite would have no effect without --output. Drop it.")
        return None
    path = destination.checked(options.output, options.overwrite)
    if path.suffix.lower() not in writers.SUFFIXES:
        raise UsageError(f"--output={options.output} must end in {', '.join(writers.SUFFIXES)}.")
    return path


def _is_earlier_output(path: Path) -> bool:
    """Every format begins with the column `example`."""
    first = rb'example,|\{"example":|PK.{28}example\.npy'
    return path.is_file() and bool(re.match(first, guarded.head_of(path), re.DOTALL))


def _batches(
    split: Any, predictor: Callable[[Any], writers.Columns], spec: DataSpec, rows: int, bar: bool
) -> Iterator[writers.Columns]:
    """Each example's name, its texts, and its outputs."""
    names, end = np.array(split.names(), object), 0
    batches = split.batches() if isinstance(split, Batched) else split.chunks(rows)
    total = None if isinstance(split, Batched) else math.ceil(len(split) / rows)
    for batch in tqdm(
        batches, None, total, False, unit=" batches", disable=not bar or None, delay=1
    ):
        start, end, inputs = end, end + len(batch.arrays()[0]), batch.inputs
        chosen = slice(start, end)
        named = inputs if isinstance(inputs, dict) else {"": inputs}
        own = {"example": names[chosen]} | {
            f"input:{name}" if name else "input": array.astype(object)
            for name, array in named.items()
            if array.dtype.kind in "OU"
        }
        outputs = predictor(inputs)
        if clash := own.keys() & outputs.keys():
            raise UsageError(
                f"The column {min(clash)!r} is taken. Rename that output of `predict`."
            )
        if not start and OUTPUTS in outputs and outputs[OUTPUTS].shape[1:] == (spec.num_classes,):
            console.warn(
                "These are the model's outputs as they are. If they are logits, have the task's "
                '`predict` return {"logits": ...}, to get classes and probabilities.'
            )
        yield own | outputs


COMMAND = Command(
    summary="Run a run's model on new files and write its outputs, or continue a prompt.",
    example="python -m trainer predict --run_dir=runs/first --dataset=photos/ --output=classes.csv",
    run=_run,
    flags=(
        *("model", "model_args", "embeddings", *_READING, "precision", "devices"),
        *groups(schema.RUNTIME),
    ),
    options=Options,
    arguments="[RUN]",
)
