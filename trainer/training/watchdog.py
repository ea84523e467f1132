"""Says what is being built when that takes long, and where a run is when it has stopped moving."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

from trainer.base import console

_PATIENCE_SECONDS = 2.0  # a stage of building that lasts longer is named


class Watchdog:
    def __init__(self, seconds: float, write: Callable[[str], object] | None = None) -> None:
        self._seconds = seconds
        self._write = write or (lambda text: print(text, file=sys.stderr, flush=True))
        self.where, self._since = "starting", time.monotonic()
        self._untold: str | None = None  # the stage of building
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def at(self, where: str | None = None) -> None:
        """A sign of progress, and what comes next if that has changed."""
        self.where, self._since, self._untold = where or self.where, time.monotonic(), None

    def building(self, stage: str) -> None:
        """As `at`, for work before the first step, when nothing else shows that the run lives."""
        self.at(stage)
        self._untold = stage

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        told = None
        while not self._closed.wait(max(min(self._seconds, _PATIENCE_SECONDS) / 4, 0.01)):
            stage, since = self._untold, self._since
            if stage and time.monotonic() - since > _PATIENCE_SECONDS:
                self._untold = None
                console.say(f"         {stage} ...")
            if since != told and time.monotonic() - since > self._seconds:
                told = since
                self._write(
                    f"warning: no progress for {self._seconds:g} s while {self.where}. "
                    f"The run goes on; it is here:\n{_stacks()}"
                )


def _stacks() -> str:
    """Threads that TensorFlow started are listed too: a Python callback runs in one of them."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        "Thread "
        f"{names.get(ident, 'of TensorFlow')}:\n{''.join(traceback.format_stack(frame, limit=12))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
