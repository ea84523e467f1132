"""All-reduce algorithms. Each takes a tensor a device, and gives all the very same sum."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

Reduction = Callable[[Sequence[tf.Tensor], Sequence[str], int], list[tf.Tensor]]
_nccl_names = itertools.count()


def add_n(terms: Sequence[tf.Tensor], devices: Sequence[str], turn: int) -> list[tf.Tensor]:
    """One device adds and hands out the sum. The devices take turns, bucket by bucket."""
    with tf.device(devices[turn % len(devices)]):
        total = tf.add_n(terms)
    return on_each(devices, lambda _: tf.identity(total), terms)


def ring(terms: Sequence[tf.Tensor], devices: Sequence[str], turn: int) -> list[tf.Tensor]:
    """Each chunk goes round the ring to be summed, and round again to be shared.

    A device talks to its neighbour only, and sends 2 (n - 1) / n of the tensor in all.
    """
    count, shape = len(devices), terms[0].shape
    size = shape.num_elements()
    sizes = [size // count + (chunk < size % count) for chunk in range(count)]
    chunks = on_each(devices, lambda term: tf.split(tf.reshape(term, [-1]), sizes), terms)
    for chunk in range(count):
        for hop in range(1, 2 * count - 1):
            sender, receiver = (chunk + hop - 1) % count, (chunk + hop) % count
            with tf.device(devices[receiver]):
                arrived = chunks[sender][chunk]
                chunks[receiver][chunk] = (
                    arrived + chunks[receiver][chunk] if hop < count else tf.identity(arrived)
                )
    return on_each(devices, lambda own: tf.reshape(tf.concat(own, 0), shape), chunks)


def nccl(terms: Sequence[tf.Tensor], devices: Sequence[str], turn: int) -> list[tf.Tensor]:
    if tf.executing_eagerly():  # one at a time, the first op would wait for the others for ever
        return tf.function(lambda own: nccl(own, devices, turn), autograph=False)(terms)
    name = f"all_reduce_{next(_nccl_names)}"
    return on_each(
        devices,
        lambda term: tf.raw_ops.NcclAllReduce(
            input=term, reduction="sum", num_devices=len(devices), shared_name=name
        ),
        terms,
    )


BY_NAME: dict[str, Reduction] = {"add_n": add_n, "ring": ring, "nccl": nccl}


def narrowed(reduce: Reduction, dtype: tf.DType) -> Reduction:
    """Sends and sums in `dtype`. Every copy widens the same narrow sum, so they stay equal."""

    def narrow(terms: Sequence[tf.Tensor], devices: Sequence[str], turn: int) -> list[tf.Tensor]:
        totals = reduce(on_each(devices, lambda term: tf.cast(term, dtype), terms), devices, turn)
        return on_each(devices, lambda total: tf.cast(total, terms[0].dtype), totals)

    return narrow


def on_each(
    devices: Sequence[str], function: Callable[[Any], Any], items: Sequence[Any]
) -> list[Any]:
    results = []
    for device, item in zip(devices, items, strict=True):
        with tf.device(device):
            results.append(function(item))
    return results
