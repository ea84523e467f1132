"""Writes audit.json at the end of a run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.audit import result, retracing, text
from trainer.base import console, files
from trainer.run_folder.folder import AUDIT
from trainer.training.observers.observer import Observer


class Auditor(Observer):
    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self.experiment, self.folder = experiment, folder
        self._watch: retracing.Watch | None = None
        with _never_fatal():
            self._watch = retracing.Watch(experiment)

    @contextlib.contextmanager
    def around_call(self, done: int) -> Iterator[bool]:
        with self._watch.steps() if self._watch else contextlib.nullcontext():
            yield False

    def finish(self, summary: dict[str, Any]) -> None:
        # A start that ran no step has placed nothing, and leaves the earlier start's file.
        if self.experiment.loop.function is None or self._watch is None:
            return
        with _never_fatal():
            audit = result.audit(self.experiment, self._watch)
            files.write_json(self.folder / AUDIT, audit)
            if found := audit["findings"]:
                console.say(
                    f"audit    {console.plural(len(found), 'finding')}, first "
                    f"{text.headline(found[0])}; {self.folder / AUDIT} has the remedy"
                )


@contextlib.contextmanager
def _never_fatal() -> Iterator[None]:
    """A model may hold anything, and the run is worth more than its audit."""
    try:
        yield
    except Exception as error:
        console.warn(f"{AUDIT} is not written, and the run is unharmed: {error!r}")
