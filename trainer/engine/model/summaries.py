"""Has `tf.summary` in a step write what it would on one device: once, and of the global batch."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import internals, patches, scopes
from trainer.base.errors import UsageError


class Summary(NamedTuple):
    writer: Any
    tag: str
    metadata: Any
    value: tf.Tensor
    step: tf.Tensor
    is_due: tf.Tensor


def tagged_as_in_keras(on_write: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """A tag begins with the name scopes around it. Inside, ours are left out."""

    def write(stock: Callable[..., Any], tag: Any, *args: Any, **kwargs: Any) -> Any:
        on_write()
        return stock(_users(tag), *args, **kwargs)

    return patches.SUMMARY.wrapped(write)


@contextlib.contextmanager
def held_back(found: list[Summary]) -> Iterator[None]:
    """Inside, what would be written is added to the list instead."""
    graph = tf.compat.v1.get_default_graph()

    def write(
        stock: Any, tag: Any, tensor: Any, step: Any = None, metadata: Any = None, name: Any = None
    ) -> Any:
        writer, default_step = internals.summary_defaults()
        if writer is None:
            return stock(tag, tensor, step, metadata, name)
        if tf.compat.v1.get_default_graph() is not graph:
            raise UsageError(
                f"The summary {_users(tag)!r} is written inside a branch or a loop, where each "
                "micro-batch would write its own. Move it out, under tf.summary.record_if."
            )
        if (step := default_step if step is None else step) is None:
            raise ValueError(f"The summary {_users(tag)!r} has no step. Give it `step=`.")
        value, is_due = (
            tensor() if callable(tensor) else tensor,
            tf.summary.should_record_summaries(),
        )
        tensors = map(tf.convert_to_tensor, (value, tf.cast(step, tf.int64), is_due))
        found.append(Summary(writer, _users(tag), metadata, *tensors))
        return is_due

    with patches.SUMMARY.wrapped(write):
        yield


def write_once(
    summaries: Iterable[Summary], whole: Callable[[tf.Tensor], tf.Tensor], number: tf.Tensor
) -> None:
    """For the micro-batch with this `number`, to which `whole` gives the global trace's tensors."""
    for writer, tag, metadata, *tensors in summaries:
        value, step, is_due = map(whole, tensors)
        with writer.as_default(), tf.summary.record_if(is_due & (number == 0)):
            tf.summary.write(tag, value, step, metadata)


def _users(tag: Any) -> Any:
    return scopes.without_ours(tag) if isinstance(tag, str) else tag
