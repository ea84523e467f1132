"""Keeps a missing, dead, frozen or idle peer from hanging this worker.

A dead or frozen peer is one that answers no pings. An idle one answers, but leaves this worker
waiting in one and the same collective. Time spent outside collectives is never held against a peer,
so a long step, call or compilation is safe as long as the workers share it.
"""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from trainer.base import internals
from trainer.base.errors import RunError, cause
from trainer.cluster.discovery import Cluster

# Gives a count that grows by one before each collective and by one after it.
Marks = Callable[[], int]

_PING_SECONDS = 1.5
_RETRY_SECONDS = 0.1
# The step's marks may be on a GPU, so they are read only after this long without a message.
_QUIET_SECONDS = 8.0
_NO_CAUSE = re.compile(r"$|\s|:|Additional GRPC error|The error could be from")
_BROKEN_CONNECTION = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.CancelledError,
    tf.errors.AbortedError,
)


class Health:
    def __init__(self, cluster: Cluster, timeout: float, message_marks: Marks) -> None:
        self._cluster, self._timeout, self._message_marks = cluster, timeout, message_marks
        self._peers = [peer for peer in range(len(cluster.addresses)) if peer != cluster.own]
        self._tick = min(timeout / 4, _PING_SECONDS)
        self._done, self._leaving = threading.Event(), threading.Lock()
        self.step_marks: Marks = lambda: 0
        self.where: Callable[[], str] = lambda: "starting"

    def wait_for_peers(self) -> None:
        """A collective fails at once, and for good, if it meets a peer that is not yet there."""
        deadline = time.monotonic() + self._timeout
        while silent := self._silent_peers():
            if time.monotonic() > deadline:
                raise RunError(self._last_words(silent))
            time.sleep(_RETRY_SECONDS)

    @contextlib.contextmanager
    def watching(self, broken: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Inside, a lost peer raises RunError, or ends the process if it leaves it waiting.

        `broken` is what another runtime than TensorFlow's raises on losing a peer.
        """
        watchers = [
            threading.Thread(target=watch, name="peer watch", daemon=True)
            for watch in (self._watch_for_silence, self._watch_for_idleness)
        ]
        for watcher in watchers:
            watcher.start()
        try:
            yield
        except tf.errors.OpError as error:
            self._done.set()
            if not (silent := self._silent_peers()):
                raise
            if not isinstance(error, _BROKEN_CONNECTION):  # the peer may have died of the same
                error.add_note(self._last_words(silent))
                raise
            raise RunError(f"{self._last_words(silent)}\n{_cause(error)}") from error
        except broken as error:
            self._done.set()
            if not (silent := self._silent_peers()):
                raise
            raise RunError(f"{self._last_words(silent)}\n{cause(error)}") from error
        finally:
            self._done.set()
            for watcher in watchers:
                watcher.join()

    def _watch_for_silence(self) -> None:
        heard = dict.fromkeys(self._peers, time.monotonic())
        while not self._done.wait(self._tick):
            silent, now = self._silent_peers(), time.monotonic()
            heard |= {peer: now for peer in self._peers if peer not in silent}
            if lost := [peer for peer in silent if now - heard[peer] > self._timeout]:
                self._end_process(lost)

    def _watch_for_idleness(self) -> None:
        messages, steps = _Unchanged(), _Unchanged()
        while not self._done.wait(self._tick):
            if messages.seconds(of_messages := self._message_marks()) < _QUIET_SECONDS:
                continue
            marks = of_messages + self.step_marks()
            if steps.seconds(marks) > self._timeout and marks % 2:
                self._end_process(self._silent_peers())

    def _end_process(self, silent: list[int]) -> None:
        """The main thread cannot be called out of a collective, and unwinding one can crash."""
        with self._leaving:
            words = self._last_words(silent)
            if not self._done.is_set():  # or the main thread has a cause of its own to tell
                print(f"error: {words}", file=sys.stderr, flush=True)
                os._exit(1)

    def _silent_peers(self) -> list[int]:
        def is_silent(peer: int) -> bool:
            with contextlib.suppress(tf.errors.OpError):
                internals.check_peer(f"/job:worker/replica:0/task:{peer}", _PING_SECONDS)
                return False
            return True

        with ThreadPoolExecutor(len(self._peers) or 1) as pool:
            verdicts = zip(self._peers, pool.map(is_silent, self._peers), strict=True)
            return [peer for peer, silent in verdicts if silent]

    def _last_words(self, silent: list[int]) -> str:
        several, where = len(self._peers) > 1, self.where()
        if several:  # stay to answer the others, or they would blame this worker too
            time.sleep(_PING_SECONDS)
        addresses = self._cluster.addresses
        named = ", ".join(f"worker {peer} ({addresses[peer]})" for peer in silent or self._peers)
        idle = f"all answer, but {'one of ' * several}{named} did not take part"
        why = f"no answer from {named}" if silent else idle
        return (
            f"Worker {self._cluster.own} gave up while {where}: {why}. Start all workers again "
            f"to resume. If one is only slow, raise --worker_timeout={self._timeout:g}."
        )


class _Unchanged:
    """Tells how long a count has had its present value."""

    def __init__(self) -> None:
        self._count, self._since = -1, 0.0

    def seconds(self, count: int) -> float:
        if count != self._count:
            self._count, self._since = count, time.monotonic()
        return time.monotonic() - self._since


def _cause(error: tf.errors.OpError) -> str:
    """The message, without the stack that traced the op and the route by which the error came."""
    lines = [line for line in error.message.splitlines() if not _NO_CAUSE.match(line)]
    return f"TensorFlow's {type(error).__name__}: {' '.join(lines)}"
