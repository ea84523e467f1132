"""`compare`: a table of runs, with means and intervals over their seeds."""

from dataclasses import dataclass
from pathlib import Path

from trainer.base import console, stores
from trainer.base.errors import UsageError
from trainer.cli.command import Command, Invocation
from trainer.config import values
from trainer.config.flag import flag
from trainer.sweeps import formats, outputs, results
from trainer.sweeps.comparison import Ranking, compare


@dataclass(frozen=True)
class Options(Ranking):
    output: tuple[str, ...] = flag(
        (),
        values.listed(outputs.file_name),
        "FILE,... to write as well: .csv, .json, .md, or .html for a page with the curves.",
    )


def _run(invocation: Invocation) -> int:
    if not invocation.arguments:
        raise UsageError("Name the folders of some runs or sweeps, as in `compare runs/*`.")
    outputs.check(map(Path, invocation.options.output))
    runs = results.load(list(map(stores.local, invocation.arguments)))
    comparison = compare(runs, invocation.options)
    console.say(formats.as_text(comparison))
    if names := invocation.options.output:
        outputs.write(comparison, map(Path, names))
        console.say(f"Wrote {', '.join(names)}")
    return 0


COMMAND = Command(
    summary="Rank runs or sweeps, with intervals over seeds, and overlay their curves.",
    example="python -m trainer compare runs/first runs/second --output=curves.html",
    run=_run,
    options=Options,
    arguments="RUN...",
)
