"""Writes report.html when a run ends, however it ends."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import console
from trainer.base.errors import RunError
from trainer.report import figures, page, sample
from trainer.training.observers.observer import Observer


class Reporter(Observer):
    def __init__(
        self,
        folder: Path,
        pictures: Callable[[], Mapping[str, np.ndarray]],
        text: Callable[[], sample.Sample | None] = lambda: None,
    ) -> None:
        """`pictures` gives the task's own, by title, and `text` what a language model writes."""
        self.folder, self._pictures, self._text = folder, pictures, text
        self._recorded = self._finished = False

    def on_record(self, record: dict[str, Any]) -> None:
        self._recorded = True

    def finish(self, summary: dict[str, Any]) -> None:
        self._finished = True
        if summary["status"] != "interrupted":  # a job that is told to end has little time left
            with _only_warning("The task's figures were not saved"):
                figures.save(self.folder, self._pictures(), summary["step"])
            with _only_warning("No text was sampled"):
                sample.save(self.folder, self._text())
        self._write()

    def close(self) -> None:
        if self._recorded and not self._finished:  # it failed, and its curves may show why
            self._write()

    def _write(self) -> None:
        with _only_warning("report.html was not written"):
            page.write(self.folder)


@contextlib.contextmanager
def _only_warning(what: str) -> Iterator[None]:
    """The weights are saved by now, so a fault here must not fail the run."""
    try:
        yield
    except RunError as error:
        console.warn(f"{what}. {error}")
    except Exception:
        console.warn(
            f"{what}. The run's other results are intact.\n{traceback.format_exc().rstrip()}"
        )
