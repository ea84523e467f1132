"""`verify`: checks that a user's model trains the same wherever it runs, and as in plain Keras."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.base import console
from trainer.base.errors import UsageError, suggest
from trainer.cli.command import Command, Invocation, groups
from trainer.config import rules, schema, values
from trainer.config.flag import flag
from trainer.config.schema import Config
from trainer.devices.startup import load_tensorflow

if TYPE_CHECKING:
    from trainer.verification.outcome import Outcome

_NAMES = (
    "repeat",
    "resume",
    "towers",
    "add_n",
    "ring",
    "mirrored",
    "multi_worker",
    "sharded",
    "spmd",
    "pipeline",
    "remat",
    "xla",
    "stream",
    "feed",
    "keras",
)
_USUAL_MESH = "fsdp=2,model=2"
_SHOWN = {"add_n": "replicated, add_n", "ring": "replicated, ring"}


@dataclass(frozen=True)
class Options:
    steps: int = flag(5, values.integer(1, 1000), "Steps to compare. The schedule is this long.")
    only: tuple[str, ...] = flag(
        (), values.listed(values.choice(*_NAMES)), f"Check only these ways: {', '.join(_NAMES)}."
    )


def _run(invocation: Invocation) -> int:
    from trainer.input.loading import open_data

    if invocation.flags.get("reduce", "auto") not in ("auto", "ordered"):
        raise UsageError(
            "`verify` tries the reductions by itself. Drop --reduce, or give --reduce=ordered to "
            "ask for the same bits."
        )
    flags = dict(invocation.flags)
    mesh: dict[str, Any] = {name: flags.pop(name) for name in ("mesh", "layout") if name in flags}
    if mesh and invocation.options.only and "spmd" not in invocation.options.only:
        raise UsageError(f"--{min(mesh)} is for the way `spmd`. Add that to --only, or drop it.")
    if mesh or "spmd" in invocation.options.only:
        mesh = {"strategy": "spmd", "mesh": _USUAL_MESH} | mesh
        Config(**mesh)  # which checks them
    config = Config(**flags, steps=invocation.options.steps)
    if rules.towers(config) * config.grad_accum == 1:
        if not config.devices and "towers" not in invocation.flags:
            config = config.replace(towers=2)
        elif set(invocation.options.only) != {"keras"}:
            raise UsageError(
                "One micro-batch leaves the strategies nothing to differ in. "
                "Give --towers=2, more --devices, or --only=keras."
            )
    # The ways choose their input modes, and a resident pipeline would have another order.
    config, data = open_data(config.replace(input="auto", resident_split=False), repeats=True)
    load_tensorflow(verbose=config.log_device_placement)
    from trainer.assembly import precision
    from trainer.devices import setup
    from trainer.verification.verifier import Verifier

    config = precision.settled(config, precision.choose(config, setup.plan(config)))
    verifier = Verifier(config, data, invocation.options.only, mesh)
    if missing := [name for name in invocation.options.only if name not in verifier.ways]:
        what = "generated data" if missing[0] in ("feed", "stream") else "--reduce=ordered"
        raise UsageError(
            f"--only={missing[0]}: {what} has no such way. {suggest(missing[0], verifier.ways)}"
        )
    baseline = verifier.baseline_config(config.precision)
    towers = rules.towers(baseline)
    console.say(
        f"{config.model} on {config.dataset}: {console.plural(config.steps or 0, 'step')} of "
        f"batch {config.batch_size}, against --towers={towers} "
        f"--grad_accum={baseline.grad_accum} --xla={verifier.xla}"
    )
    console.say(f"{'way':<22}{config.precision:<16}{'float64':<10}verdict")
    outcomes = []
    for name in invocation.options.only or verifier.ways:
        outcomes.append(verifier.check(name))
        console.say(_row(outcomes[-1], verifier.ordered))
    for outcome in (outcome for outcome in outcomes if outcome.notes):
        console.say(f"For {outcome.way}, {'; '.join(outcome.notes)}.")
    console.say(_on_micro_batches(verifier.facts.why_micro_batches_matter))
    if verifier.no_float64:
        console.say(
            f"This model does not run in float64 ({verifier.no_float64}), so differences were "
            "judged by their size after the first step."
        )
    if unseeded := verifier.facts.unseeded:
        console.say(
            f"FAILED: {unseeded[0]} draws from TensorFlow's own generator, which no seed "
            "or checkpoint of the run governs. Use keras.random or batch.random."
        )
        return 1
    if failed := {outcome.way: outcome.mismatch for outcome in outcomes if outcome.mismatch}:
        console.say(_failure(failed))
        return 1
    checked = sum(not outcome.skipped for outcome in outcomes)
    if not checked:
        raise UsageError("Nothing could be checked. Choose other ways with --only.")
    rest = "; the rest were skipped" if checked < len(outcomes) else ""
    console.say(
        f"OK: the same weights in {checked} of {console.plural(len(outcomes), 'way')}{rest}."
    )
    return 0


def _on_micro_batches(reasons: list[str]) -> str:
    if not reasons:
        return "The number of micro-batches (replicas x grad_accum) changes only rounding."
    return (
        "The result depends on the number of micro-batches (replicas x grad_accum), as "
        f"{', and '.join(reasons)}. Keep that number to repeat or resume a run."
    )


def _failure(mismatches: dict[str, tuple[int, str]]) -> str:
    if among_ours := [found for way, found in mismatches.items() if way != "keras"]:
        return (
            "FAILED: first at step {}, in {}. Look for unseeded randomness, Python state, or code "
            "that asks about devices."
        ).format(*min(among_ours))
    return (
        "FAILED: plain Keras differs at step {}, in {}. Look for Python state or randomness, which "
        "a traced step runs only once. If there is none, the fault is the trainer's."
    ).format(*mismatches["keras"])


def _row(outcome: "Outcome", ordered: bool) -> str:
    if outcome.skipped:
        verdict = f"skipped: {outcome.skipped}"
    elif outcome.mismatch:
        verdict = "DIFFERS from step {}, in {}".format(*outcome.mismatch)
    else:
        verdict = "rounding" if outcome.largest else "identical"
    own, wide = (
        "-" if value is None else f"{value:.2g}"
        for value in (outcome.largest, outcome.largest_float64)
    )
    shown = _SHOWN.get(outcome.way, outcome.way)
    return f"{shown.partition(',')[0] if ordered else shown:<22}{own:<16}{wide:<10}{verdict}"


COMMAND = Command(
    summary="Check that every strategy, input mode and plain Keras give the same weights.",
    example="python -m trainer verify --model=my_model.py:build --dataset=my.csv --towers=2",
    run=_run,
    flags=(
        *groups(schema.MODEL, schema.DATA),
        *(name for name in groups(schema.TRAINING) if name != "epochs"),
        *(
            "towers",
            "devices",
            "reduce",
            "place",
            "mesh",
            "layout",
            "precision",
            "loss_scale",
            "config",
        ),
        *groups(schema.RUNTIME),
    ),
    options=Options,
)
