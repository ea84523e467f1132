"""`export`: writes a run's model in a form that takes raw inputs and loads without `trainer`."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainer.base import console, wildcards
from trainer.base.errors import UsageError
from trainer.cli.command import Command, Invocation
from trainer.config import values
from trainer.config.flag import flag
from trainer.devices.startup import load_tensorflow
from trainer.run_folder import outputs as guarded
from trainer.run_folder import saved
from trainer.run_folder.saved import CheckpointOptions
from trainer.serving import destination

# A suffix that asks for some other format, unlike those of `served.v2` and `served-1.0`.
_OTHER_FORMAT = re.compile(r"\.(?!(keras|tf|saved_?model|v\d+)$)[a-z]\w*")


@dataclass(frozen=True)
class Options(CheckpointOptions):
    output: str | None = flag(None, values.path, "A folder for a SavedModel, or FILE.keras.")
    format: str = flag(
        "auto", values.choice("auto", "hf"), "auto: by --output. hf: a folder for `transformers`."
    )
    adapter: bool = flag(False, values.boolean, "With --format=hf, only the adapters, for `peft`.")
    overwrite: bool = flag(False, values.boolean, "Replace an earlier export.")


def _run(invocation: Invocation) -> int:
    options = invocation.options
    # On the CPU, so that nothing in the export asks for a device that its user may lack.
    run = saved.find(options, invocation.arguments, invocation.flags | {"devices": "CPU:0"})
    if options.format == "hf":
        return _for_transformers(run, options, invocation)
    if options.adapter:
        raise UsageError("--adapter would have no effect without --format=hf. Add that.")
    suffix = Path(options.output or "").suffix.lower()
    if not options.output or (_OTHER_FORMAT.fullmatch(suffix) and options.output[-1] != "/"):
        raise UsageError(
            "`export` writes a SavedModel or a Keras file. Give --output=FOLDER or "
            "--output=FILE.keras. End a folder's name with / if it has a suffix."
        )
    path = destination.checked(options.output, options.overwrite, saved_model=suffix != ".keras")
    guarded.refuse_inputs(path, run.path, invocation.flags, is_earlier=True)

    load_tensorflow()
    import tensorflow as tf

    from trainer.assembly.trained import open_trained
    from trainer.base.device_names import HOST
    from trainer.serving import keras_file, saved_model, vocabulary_files
    from trainer.serving.probes import Probes
    from trainer.serving.table_inputs import table_inputs_of

    with open_trained(run) as trained:
        if refusal := trained.network.task.export_refusal:
            raise UsageError(refusal)
        with tf.device(HOST):
            table = table_inputs_of(run.description)
        probes = Probes(trained, run.config.precision, run.config.seed, table)
        write = keras_file.write if suffix == ".keras" else saved_model.write
        with destination.staged(path) as new, tf.device(HOST):
            inputs, outputs = write(
                trained, probes, wildcards.for_tensorflow(new.parent) / new.name, table
            )
            added = vocabulary_files.add(new, run.description["data"]["layout"])

    console.say(f"Exported step {trained.step:,} to {options.output}. It agrees with `predict`.")
    if suffix != ".keras" and wildcards.are_in(path):
        console.warn(
            f"TensorFlow reads [ ] and \\ in {path} as a pattern. If its loader finds no "
            "variables, move the export to a plainer path."
        )
    rows = [
        (role, name, tf.as_dtype(tensor.dtype).name, tuple(tensor.shape) if tensor.shape else "")
        for role, tensors in (("takes", inputs), ("gives", outputs))
        for name, tensor in sorted(tensors.items())
    ]
    console.say(console.table(rows))
    for name in added:
        console.say(f"It takes token ids, which its {name} defines.")
    return 0


def _for_transformers(run: saved.SavedRun, options: Options, invocation: Invocation) -> int:
    if not options.output:
        raise UsageError("--format=hf writes a folder. Name it with --output.")
    path = destination.for_transformers(options.output, options.overwrite)
    guarded.refuse_inputs(path, run.path, invocation.flags, is_earlier=True)
    if run.config.model == f"hf:{path}":
        raise UsageError(f"--output={options.output} is the run's own model. Name a new folder.")
    load_tensorflow()
    from trainer.assembly.trained import open_trained
    from trainer.serving import hub_folder

    with open_trained(run) as trained, destination.staged(path) as new:
        hub_folder.write(trained, run.description["data"]["layout"], new, options.adapter)
    loader = (
        "peft.AutoPeftModelForCausalLM" if options.adapter else "transformers.AutoModelForCausalLM"
    )
    console.say(f"Exported step {trained.step:,} to {options.output}. {loader} loads it.")
    return 0


COMMAND = Command(
    summary="Write a run's model as a SavedModel, a .keras file, or a folder for `transformers`.",
    example="python -m trainer export --run_dir=runs/first --output=first.keras",
    run=_run,
    flags=("model", "model_args", "embeddings", "precision"),
    options=Options,
    arguments="[RUN]",
)
