"""Single ops on each device, and copies between devices."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import device_names
from trainer.bench.timing import seconds_each

# Each op, and the power of the matrix's side by which its work grows.
_OPS: dict[str, tuple[Callable[[tf.Tensor, tf.Tensor], tf.Tensor], int]] = {
    "add": (tf.add, 2),
    "matmul": (tf.matmul, 3),
}
_TOO_SLOW_SECONDS = 1.0


def ops(
    devices: Sequence[str], sizes: Sequence[int], dtypes: Sequence[str], seconds: float, skip: bool
) -> Iterator[dict[str, Any]]:
    """With `skip`, leaves out a size that a smaller one shows to take over a second."""
    for device, (name, (op, power)), dtype in itertools.product(devices, _OPS.items(), dtypes):
        each_unit = 0.0
        for side in sorted(sizes):
            row = {"device": device, "op": name, "dtype": dtype, "size": side}
            if skip and each_unit * side**power > _TOO_SLOW_SECONDS:
                yield row | {"skipped": "too slow"}
                continue
            try:
                each = _time_op(op, device, side, dtype, seconds)
            except tf.errors.ResourceExhaustedError:
                yield row | {"skipped": "no memory"}
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
                yield row | {"skipped": "no kernel"}
            else:
                each_unit = each / side**power
                if name == "matmul":
                    rate = {"gflops": 2 * side**3 / each / 1e9}
                else:  # two matrices are read, and one is written
                    rate = {"gb_per_second": 3 * side**2 * tf.as_dtype(dtype).size / each / 1e9}
                yield row | {"ms": each * 1e3} | rate


def copies(devices: Sequence[str], megabytes: int, seconds: float) -> Iterator[dict[str, Any]]:
    """Logical CPUs share memory and copy nothing between them, so the host counts once."""
    memories = dict.fromkeys(
        [device_names.HOST, *(d for d in devices if device_names.kind(d) == "GPU")]
    )
    for source, destination in itertools.product(memories, repeat=2):
        row = {"source": source, "destination": destination, "bytes": megabytes * 10**6}
        try:
            each = _time_copy(source, destination, megabytes * 10**6, seconds)
        except tf.errors.ResourceExhaustedError:
            yield row | {"skipped": "no memory"}
        else:
            yield row | {"ms": each * 1e3, "gb_per_second": megabytes / each / 1e3}


def _time_op(op: Callable[..., Any], device: str, side: int, dtype: str, seconds: float) -> float:
    with tf.device(device):
        left, right = (
            tf.cast(tf.random.stateless_uniform((side, side), (seed, 0), -1, 1), dtype)
            for seed in range(2)
        )

        def work(repeats: int) -> None:
            for _ in range(repeats):
                op(left, right)

        with _no_fallback():
            return seconds_each(work, seconds)


def _time_copy(source: str, destination: str, count: int, seconds: float) -> float:
    with tf.device(source):
        tensor = tf.ones(count // 4)

    def work(repeats: int) -> None:
        for _ in range(repeats):
            with tf.device(source):
                # A tensor remembers its copies on other devices, and a new alias of it has none.
                alias = tf.identity(tensor)
            with tf.device(destination):
                tf.raw_ops.DeepCopy(x=alias) if source == destination else tf.identity(alias)

    return seconds_each(work, seconds)


@contextlib.contextmanager
def _no_fallback() -> Iterator[None]:
    """Or the CPU's time could be reported as a GPU's."""
    before = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(False)
    try:
        yield
    finally:
        tf.config.set_soft_device_placement(before)
