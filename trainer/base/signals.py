"""Turns SIGTERM and Ctrl-C into a request to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

# A terminal and a launcher may each pass on the same Ctrl-C.
_SAME_PRESS_SECONDS = 1.0


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._at = 0.0

    def handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._at = number, time.monotonic()
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping after this loop, to save. Ctrl-C again stops at once.\n")
        elif number == signal.SIGINT and time.monotonic() - self._at > _SAME_PRESS_SECONDS:
            raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    in_main = threading.current_thread() is threading.main_thread()  # only it may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, request.handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
