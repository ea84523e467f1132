"""Tells a failed allocation in a few lines: the device, and the --grad_accum that would help."""

import contextlib
import math
import re
from collections.abc import Iterator

import tensorflow as tf

from trainer.base.errors import RunError
from trainer.config.schema import Config
from trainer.strategies.strategy import Strategy


@contextlib.contextmanager
def explained(config: Config, strategy: Strategy) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        named = re.search(r"device:([CG]PU:\d+)", error.message)
        cause = re.search(r"tensor with shape ?\[[\d,]*\]|allocat\w+ [\d.]+ ?\w+", error.message)
        where = (named[1] if named else strategy.devices[0]) + (f" ({cause[0]})" if cause else "")
        raise RunError(f"Out of memory on {where}. {_remedy(config, strategy.replicas)}") from None


def _remedy(config: Config, replicas: int) -> str:
    def rows(accum: int) -> int:
        return math.ceil(config.batch_size / (replicas * accum))

    more = min(2 * config.grad_accum, config.batch_size // replicas)
    if rows(more) == rows(config.grad_accum):
        return "A micro-batch can be no smaller. Use a smaller model, --place, or mixed precision."
    return (
        f"--grad_accum={more} cuts the rows held at once from {rows(config.grad_accum)} to "
        f"{rows(more)}, at the same batch size. Double it again if need be."
    )
