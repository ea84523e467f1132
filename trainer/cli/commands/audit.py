"""`audit`: where a run's ops are placed, what crosses between devices, and what to fix."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from trainer.base import console, files
from trainer.base.errors import UsageError
from trainer.cli.command import Command, Invocation, groups
from trainer.config import no_effect, schema, values
from trainer.config.flag import flag
from trainer.config.schema import Config
from trainer.devices.startup import load_tensorflow

_HLO_FILE = "step.mlir"


def _target(value: object) -> str:
    return values.choice("GPU")(str(value).upper())


@dataclass(frozen=True)
class Options:
    target: str | None = flag(None, _target, "GPU: predict for GPUs. It needs none.")
    strict: bool = flag(False, values.boolean, "Exit with 1 if there is a finding.")
    output: str = flag("audit.json", values.text, "The JSON file to write, or a folder for it.")
    dump_hlo: bool = flag(
        False, values.boolean, f"Write the compiled step as StableHLO, to {_HLO_FILE} beside it."
    )


def _run(invocation: Invocation) -> int:
    from trainer.input.loading import open_data

    options, config = invocation.options, Config(**invocation.flags)
    if config.strategy == "multi_worker":
        raise UsageError(
            "`audit` starts no cluster. Audit one worker's part with --strategy=towers; a run "
            "with several workers writes its own audit.json."
        )
    if config.eager:
        raise UsageError("`audit` reads a traced step. Take --eager out of the flagfile.")
    path = _output_path(options.output)
    config, data = open_data(config)
    load_tensorflow(verbose=config.log_device_placement)
    from trainer.assembly.experiment import Experiment
    from trainer.assembly.runtime import open_runtime
    from trainer.audit import hlo, result, stand_ins, text

    with contextlib.ExitStack() as stack:
        if options.target:
            experiment, notes = stack.enter_context(stand_ins.open_for_gpus(config, data))
        else:
            runtime, notes = stack.enter_context(open_runtime(config)), []
            experiment = stack.enter_context(contextlib.closing(Experiment(config, data, runtime)))
        no_effect.warn_of_replicas(config, experiment.strategy.replicas)
        program = hlo.stablehlo(experiment) if options.dump_hlo else None
        audit = result.audit(experiment, notes=notes)

    console.say(text.describe(audit))
    with files.write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(path, audit)
    if program:
        files.write_text(path.with_name(_HLO_FILE), program)
    console.say(f"\nWrote {path}" + (f" and {path.with_name(_HLO_FILE)}" if program else ""))
    return int(options.strict and bool(audit["findings"]))


def _output_path(output: str) -> Path:
    path = Path(output).expanduser()
    if path.is_dir() or (not path.suffix and not path.exists()):
        return path / "audit.json"
    if path.suffix != ".json":
        raise UsageError(f"--output={output}: name a .json file, or a folder.")
    return path


COMMAND = Command(
    summary="Show where a run's ops are placed and what crosses devices, or predict it for GPUs.",
    example="python -m trainer audit --model=cifar_cnn --towers=2 --target=GPU --strict",
    run=_run,
    flags=(
        *groups(schema.MODEL, schema.DATA, schema.INPUT, schema.PLACEMENT, schema.RUNTIME),
        *groups(schema.TRAINING, schema.EXECUTION),
        "config",
    ),
    options=Options,
)
