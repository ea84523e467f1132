"""What watches a run from outside the step. Observers never change the weights."""

import contextlib
from pathlib import Path
from typing import Any

from trainer.assembly.experiment import Experiment


class Observer:
    """Made before the first step, with the experiment at the step from which the run goes on."""

    on_every_worker = False  # else on the chief alone

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self.experiment, self.folder = experiment, folder

    def limit(self) -> int | None:
        """The most steps that the next call of the loop may run."""
        return None

    def around_call(self) -> contextlib.AbstractContextManager[bool]:
        """Surrounds one call of the compiled loop. Gives true if it slows that call down."""
        return contextlib.nullcontext(False)

    def on_record(self, record: dict[str, Any]) -> None:
        """Sees each record of metrics.jsonl."""

    def finish(self, summary: dict[str, Any]) -> None:
        """Called when the run has ended or stopped, and summary.json is written."""

    def close(self) -> None:
        """Called last, after a failure too."""
