"""`report`: rebuilds report.html from a run folder, without TensorFlow."""

from dataclasses import dataclass

from trainer.base import console, stores
from trainer.cli.command import Command, Invocation
from trainer.config import values
from trainer.config.flag import flag
from trainer.run_folder import saved


@dataclass(frozen=True)
class Options:
    run_dir: str | None = flag(
        None, values.run_folder, "The run folder. It may also be given bare."
    )


def _run(invocation: Invocation) -> int:
    from trainer.report import page

    run = saved.named_folder(invocation.arguments, invocation.options.run_dir)
    stores.send(written := page.write(run))
    console.say(f"Wrote {written}")
    return 0


COMMAND = Command(
    summary="Rebuild a run's report.html. The run may still be going.",
    example="python -m trainer report runs/first",
    run=_run,
    options=Options,
    arguments="[RUN]",
)
