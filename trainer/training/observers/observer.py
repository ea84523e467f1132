"""What watches a run from outside the step. Observers never change the weights."""

import contextlib
from typing import Any


class Observer:
    """Made before the first step, with what it needs of the experiment."""

    on_every_worker = False  # else on the chief alone

    def limit(self, done: int) -> int | None:
        """The most steps that the call of the loop after `done` steps may run."""
        return None

    def around_call(self, done: int) -> contextlib.AbstractContextManager[bool]:
        """Surrounds one call of the compiled loop. Gives true if it slows that call down."""
        return contextlib.nullcontext(False)

    def on_record(self, record: dict[str, Any]) -> None:
        """Sees each record of metrics.jsonl."""

    def finish(self, summary: dict[str, Any]) -> None:
        """Called when the run has ended or stopped, and summary.json is written."""

    def close(self) -> None:
        """Called last, after a failure too."""
