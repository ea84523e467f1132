"""Lets one worker ask for work that takes all of them, such as the reading of a split weight.

The others join in at their next exchange of messages, and one comes before each program. So code
that runs on the chief alone, such as a callback or the saving of a checkpoint, can use any value.
"""

import json
import threading
from collections.abc import Callable
from typing import Any

from trainer.base.errors import UsageError

Exchange = Callable[[bytes], list[bytes]]
_MESSAGE, _REQUEST = b"m", b"r"


class Requests:
    serve: Callable[..., Any]  # is called with the words of a request

    def __init__(self, exchange: Exchange | None = None, worker: int = 0) -> None:
        """Without an `exchange`, this is the only worker."""
        self._exchange, self.thread = exchange, threading.current_thread()
        self.worker = worker
        self.is_over = False  # whether the other workers have left

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, in order."""
        while True:
            messages = self._of_all(_MESSAGE + message)
            if not (request := self._first_request(messages)):
                return [each[1:] for each in messages]
            self.serve(*json.loads(request[1:]))

    def ask(self, *words: Any) -> Any:
        """What `serve` gives here, as all workers call it with these words."""
        own = _REQUEST + json.dumps(words).encode()
        if self._exchange and (self.is_over or threading.current_thread() is not self.thread):
            when = "after the run" if self.is_over else "in a thread of its own"
            raise UsageError(
                f"A weight that is split among the workers was read {when}. Read it in the main "
                "thread while all of them run, or from the run folder."
            )
        while True:
            request = self._first_request(self._of_all(own))
            result = self.serve(*json.loads(request[1:]))
            if request == own:
                return result

    def answers(self, own: Any) -> list[Any]:
        """Inside `serve`: what each worker has to say."""
        return list(map(json.loads, self._of_all(json.dumps(own).encode())))

    def _of_all(self, message: bytes) -> list[bytes]:
        return self._exchange(message) if self._exchange else [message]

    @staticmethod
    def _first_request(messages: list[bytes]) -> bytes:
        return next((each for each in messages if each.startswith(_REQUEST)), b"")
