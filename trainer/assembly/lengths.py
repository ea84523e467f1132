"""--length_buckets: finds the buckets, traces each, and checks that the task can take them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.assembly import model_loading
from trainer.assembly.tracing import MicroBatchTraces
from trainer.base.errors import UsageError, cause
from trainer.batching import Rows
from trainer.config.schema import Config
from trainer.data import Examples, Generated, Split
from trainer.engine import padding
from trainer.input import length_buckets, sequences
from trainer.input.length_buckets import LengthBuckets
from trainer.input.loading import Data, spec_of
from trainer.input.modes.mode import InputPlan

_SHAPE_ERRORS = (ValueError, TypeError, tf.errors.InvalidArgumentError)
_ANY_LENGTH = (
    "Begin it with keras.Input(spec.input_shape), or with None for the length, and pool over the "
    "positions in place of flattening them. Or drop --length_buckets."
)


def buckets_of(config: Config, train: Split | Generated, sample: Examples) -> LengthBuckets | None:
    """`train` and `sample` are stored. It reads all of the training data once."""
    if not config.length_buckets:
        return None
    assert isinstance(train, Split)
    if config.resident_split:
        raise UsageError(
            "--length_buckets takes each batch from all the data, and --resident_split leaves a "
            "replica only a part. Drop --resident_split, and use --input=stream for large data."
        )
    last = config.length_buckets[-1]
    if (width := sequences.width_of(sample, last)) is None:
        raise UsageError(
            "--length_buckets needs sequences, and these inputs have one value an example. Turn "
            "texts into ids, padded with zeros, in the task's `encode`; or drop the flag."
        )
    arrays = sequences.of_width(sample, width)
    limits = sorted({min(limit, width) for limit in config.length_buckets})
    lengths = length_buckets.measured(train, sample, arrays, last)
    buckets = length_buckets.sorted_into(limits, lengths, config.batch_size)
    return LengthBuckets(buckets, arrays, width, config.batch_size, config.seed)


@contextlib.contextmanager
def open_length_checked(config: Config, data: Data) -> Iterator[None]:
    """Refuses a model's function that fails inside only because the length is None."""
    try:
        yield
    except _SHAPE_ERRORS as error:
        if not config.length_buckets:
            raise
        known = spec_of(data.sample, ())
        spec = dataclasses.replace(
            data.spec, input_shape=known.input_shape, label_shape=known.label_shape
        )
        load = functools.partial(model_loading.load_task, config, spec, data.reading)
        if spec == data.spec or not _works(load):
            raise
        raise UsageError(
            f"--length_buckets: {config.model} cannot be built for inputs of any length, which "
            f"have the shape {data.spec.input_shape} ({cause(error)}). {_ANY_LENGTH}"
        ) from error


def traced(
    trace: Callable[[Examples], MicroBatchTraces], sample: Examples, buckets: LengthBuckets | None
) -> MicroBatchTraces:
    """At the length of each bucket, if there are any."""
    if buckets is None:
        return trace(sample)
    found: list[MicroBatchTraces] = []
    for length in buckets.lengths[::-1]:
        cut, longest = buckets.cut(sample, length), next(iter(found), None)
        try:
            own = longest.for_sample(cut) if longest else trace(cut)
        except _SHAPE_ERRORS as error:
            is_to_blame = longest or (length < buckets.width and _works(lambda: trace(sample)))
            if not is_to_blame:
                raise
            raise UsageError(
                f"--length_buckets: the model needs a fixed length. It fails when its "
                f"{' and '.join(buckets.arrays)} are cut from {buckets.width} positions to "
                f"{length} ({cause(error)}). {_ANY_LENGTH}"
            ) from error
        if longest and _outcome(longest) != _outcome(own):
            raise UsageError(
                f"--length_buckets: at length {length}, the task trains other variables or reports "
                f"other metrics than at length {buckets.lengths[-1]}. Make it do the same at every "
                "length, or drop --length_buckets."
            )
        found.append(dataclasses.replace(own, length=length))
    return dataclasses.replace(found[0], shorter=tuple(found[1:]))


def cutting(
    rows_of: Callable[..., Rows], buckets: LengthBuckets | None, length: int | None
) -> Callable[..., Rows]:
    """An input mode's `rows`, cut to a bucket's length."""
    if buckets is None or length is None:
        return rows_of

    def cut(*place: Any) -> Rows:
        rows = rows_of(*place)
        return rows._replace(examples=buckets.cut(rows.examples, length))

    return cut


def check_padding(traces: Iterable[MicroBatchTraces], plan: InputPlan) -> None:
    """Refuses a model whose shortest examples have another loss at the length of evaluation."""
    buckets = plan.length_buckets
    if buckets is None or buckets.lengths[0] == buckets.width:
        return
    assert isinstance(plan.source, Split)
    length, ids = buckets.buckets[0]
    whole = plan.source.take(ids[: padding.ROWS])
    if all(padding.is_ignored(each.function, buckets.cut(whole, length), whole) for each in traces):
        return
    raise UsageError(
        f"The loss depends on the padding: it differs between lengths {buckets.lengths[0]} and "
        f"{buckets.width} for the same examples. Training pads to the bucket, and evaluation and "
        f"`predict` to {buckets.width}, so they would see inputs unlike training's. Mask the "
        "padding, as Embedding(mask_zero=True) and Masking do, in every layer and in the loss."
    )


def in_words(buckets: LengthBuckets, asked: Sequence[int]) -> str:
    unused = ", ".join(str(n) for n in asked if min(n, buckets.width) not in buckets.lengths)
    sizes = [(bucket.length, len(bucket.ids)) for bucket in buckets.buckets]
    kept = sum(length * size for length, size in sizes) / sum(size for _, size in sizes)
    return (
        f"{', '.join(f'{size:,} at {length}' for length, size in sizes)}: "
        f"{1 - kept / buckets.width:.0%} fewer positions than at {buckets.width}, in "
        f"{', '.join(buckets.arrays)}"
    ) + f"; too few examples for a bucket at {unused}" * bool(unused)


def _outcome(traces: MicroBatchTraces) -> tuple[Any, ...]:
    """What the update and the counters, which all buckets share, are laid out by."""
    facts, loss = traces.facts, traces.facts.loss
    trained = set(next(iter(traces.by_rows.values())).structured_outputs.gradients)
    sums = loss.tallies.names, facts.metric_count, loss.checks, facts.data_sums
    return trained, facts.assigned, facts.sparse, facts.has_global_sums, sums


def _works(attempt: Callable[[], Any]) -> bool:
    try:
        attempt()
    except _SHAPE_ERRORS:
        return False
    return True
