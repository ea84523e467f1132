"""Tells a failed allocation in a few lines: the device, and the --grad_accum that would help."""

import contextlib
import math
import re
from collections.abc import Iterator

import tensorflow as tf

from trainer.base.errors import RunError
from trainer.batching import BatchSplit


class OutOfMemory(RunError):
    """audit/exhaustion.py replaces the remedy with flags whose own steps it has measured."""

    def __init__(self, device: str, cause: str, remedy: str) -> None:
        self.device = device
        self.headline = f"Out of memory on {device}" + (f" ({cause})." if cause else ".")
        super().__init__(f"{self.headline} {remedy}")


@contextlib.contextmanager
def explained(split: BatchSplit, home: str) -> Iterator[None]:
    """`home` is blamed if the error names no device."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        named = re.search(r"device:([CG]PU:\d+)", error.message)
        cause = re.search(r"tensor with shape ?\[[\d,]*\]|allocat\w+ [\d.]+ ?\w+", error.message)
        device = named[1] if named else home
        raise OutOfMemory(device, cause[0] if cause else "", _remedy(split)) from None


def _remedy(split: BatchSplit) -> str:
    def rows(accum: int) -> int:
        return math.ceil(split.batch_size / (split.replicas * accum))

    more = min(2 * split.grad_accum, split.batch_size // split.replicas)
    if rows(more) == rows(split.grad_accum):
        return "A micro-batch can be no smaller. Use a smaller model, --place, or mixed precision."
    return (
        f"--grad_accum={more} cuts the rows held at once from {rows(split.grad_accum)} to "
        f"{rows(more)}, at the same batch size. Double it again if need be."
    )
