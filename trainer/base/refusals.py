"""Refusals that are newer than the first release, whose runs must still open and resume."""

import contextlib
import contextvars
from collections.abc import Iterator

from trainer.base import console
from trainer.base.errors import UsageError


class Refusals:
    def __init__(self, began_earlier: bool = False) -> None:
        self.waived = began_earlier
        self._said: set[str] = set()  # a model is traced many times

    def refuse(self, message: str, meanwhile: str) -> None:
        """It returns only for a run that began earlier. `meanwhile` says what that run does."""
        if not self.waived:
            raise UsageError(message)
        if message not in self._said:
            self._said.add(message)
            console.warn(
                f"{message} A new run would be refused. This one began under an earlier release, "
                f"so {meanwhile}."
            )

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: contextvars.ContextVar[Refusals] = contextvars.ContextVar("refusals")


def current() -> Refusals:
    """Those of the network that is being traced."""
    return _CURRENT.get(None) or Refusals()
