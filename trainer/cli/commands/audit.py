"""`audit`: a run's placement, its traffic between devices, its memory, and what to fix."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.base import console, files
from trainer.base.errors import UsageError
from trainer.cli.command import Command, Invocation, groups
from trainer.cluster import discovery
from trainer.config import no_effect, schema, values
from trainer.config.flag import flag
from trainer.config.schema import Config
from trainer.devices.startup import load_tensorflow
from trainer.run_folder import outputs

if TYPE_CHECKING:
    from trainer.devices.card_specs import CardSpec

_HLO_FILE = "step.mlir"
_UNITS = {"KB": 1e3, "MB": 1e6, "GB": 1e9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


def _target(value: object) -> str:
    return values.choice("GPU")(str(value).upper())


def _bytes(value: object) -> int:
    found = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNITS)})", str(value).upper())
    if not found or not (count := int(float(found[1]) * _UNITS[found[2]])):
        raise ValueError("it must be a size above 0 with its unit, such as 24GB, 80GiB or 512MB.")
    return count


@dataclass(frozen=True)
class Options:
    target: str | None = flag(None, _target, "GPU: predict for GPUs. It needs none.")
    card: str | None = flag(
        None, values.text, "Compile the step for this card, such as H100. It needs none at hand."
    )
    card_memory: int | None = flag(
        None, _bytes, "Predict for GPUs of this size, such as 24GB, and say what would fit them."
    )
    strict: bool = flag(
        False,
        values.boolean,
        "Exit with 1 if there is a finding, or the run does not compile or fit.",
    )
    output: str = flag("audit.json", values.path, "The JSON file to write, or a folder for it.")
    dump_hlo: bool = flag(
        False, values.boolean, f"Write the compiled step as StableHLO, to {_HLO_FILE} beside it."
    )


def _run(invocation: Invocation) -> int:
    from trainer.input.loading import open_data

    options, config = invocation.options, Config(**invocation.flags)
    if discovery.is_wanted(config):
        raise UsageError(
            "`audit` starts no cluster. Audit one worker's part without one; a run "
            "with several workers writes its own audit.json."
        )
    if config.eager:
        raise UsageError("`audit` reads a traced step. Take --eager out of the flagfile.")
    path = _output_path(options.output)
    config, data = open_data(config)
    load_tensorflow(verbose=config.log_device_placement)
    from trainer.assembly import out_of_memory
    from trainer.assembly.experiment import Experiment
    from trainer.assembly.runtime import open_runtime
    from trainer.audit import advice, exhaustion, fit, hlo, result, stand_ins, text
    from trainer.devices import setup

    card, spec = _card(options)
    with contextlib.ExitStack() as stack:
        if card or options.target:
            experiment, notes = stack.enter_context(
                stand_ins.open_for_gpus(config, data, card, spec)
            )
        else:
            layout = setup.configure(config)
            stack.enter_context(exhaustion.advised(config, data, layout))
            runtime, notes = stack.enter_context(open_runtime(config, layout)), []
            home = runtime.strategy.home
            stack.enter_context(out_of_memory.explained(runtime.split, home))
            experiment = stack.enter_context(contextlib.closing(Experiment(runtime, data)))
        no_effect.warn_of_replicas(config, experiment.strategy.replicas)
        program = hlo.stablehlo(experiment) if options.dump_hlo else None
        audit = result.audit(experiment, notes=notes, card=card)
        if tight := None if "mesh" in audit else fit.tightest(audit["memory"]):
            sized = stand_ins.with_input_for(config, data, tight["card_bytes"])
            run = advice.Run.of(sized, experiment, fit.peak_of(tight))
    del experiment  # the advice builds others
    if tight:
        remedies = advice.advise(run, data, fit.SAFE_SHARE * tight["card_bytes"])
        audit["memory"]["advice"] = list(map(fit.entry, remedies))

    console.say(text.describe(audit))
    with files.write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(path, audit)
    if program:
        files.write_text(path.with_name(_HLO_FILE), program)
    console.say(f"\nWrote {path}" + (f" and {path.with_name(_HLO_FILE)}" if program else ""))
    fails = audit["memory"]["fits"] is False or (audit["compiled"] or {}).get("compiles") is False
    return int(options.strict and (bool(audit["findings"]) or fails))


def _card(options: Options) -> tuple[int | None, "CardSpec | None"]:
    """The bytes and the kind of the GPUs to predict for: as named, or else as this machine's."""
    from trainer.devices import card_specs, cards, setup

    if options.card:
        spec = card_specs.named(options.card)
        return options.card_memory or spec.memory_bytes, spec
    size = options.card_memory or (cards.capacity("GPU:0") if options.target else None)
    if size and cards.visible():
        return size, cards.spec("GPU:0", setup.plan(Config()))
    return size, card_specs.usual() if size else None


def _output_path(output: str) -> Path:
    path = Path(output).expanduser()
    if path.is_dir() or (not path.suffix and not path.exists()):
        path /= "audit.json"
    if path.suffix != ".json":
        raise UsageError(f"--output={output}: name a .json file, or a folder.")
    outputs.refuse_other_files(path, "audit", lambda head: b'"predicted":' in head)
    return path


COMMAND = Command(
    summary="Show a run's placement, traffic and memory, or predict them for GPUs.",
    example="python -m trainer audit --model=cifar_cnn --towers=2 --target=GPU --strict",
    run=_run,
    flags=(
        *groups(schema.MODEL, schema.DATA, schema.INPUT, schema.PLACEMENT, schema.RUNTIME),
        *groups(schema.TRAINING, schema.EXECUTION),
        "eval_batch_size",
        "config",
    ),
    options=Options,
)
