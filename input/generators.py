"""Runs a user's generator, here or in worker processes. The workers never load TensorFlow."""

import contextlib
import inspect
import itertools
import multiprocessing
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.base import user_code
from trainer.base.errors import RunError, UsageError
from trainer.batching import Rows
from trainer.data import Examples, Generated, map_arrays

from .sources.array_parts import check_named_labels, check_weights
from .sources.given_arrays import examples_of
from .sources.parts import as_floats, is_integer

if TYPE_CHECKING:
    from .pipelines.batches import PipelineBatches

_ENDED = object()
Timed = Callable[[float], None]  # is told the workers' seconds a batch


@dataclass(frozen=True)
class Piped(Generated):
    """Training batches from a tf.data pipeline."""

    batches: "PipelineBatches"  # type: ignore[assignment]


def first_batch(source: Generated, batch_size: int, seed: int) -> tuple[Examples, tuple[str, ...]]:
    """The batch of step 1, and `DataSpec.labels_given_as`."""
    with contextlib.closing(_as_given(source, batch_size, seed, range(1, 2))) as made:
        first = next(made)
    return _with_class_numbers(first), ("column",) if _is_column(first.labels) else ()


def batches(
    source: Generated, batch_size: int, seed: int, steps: range, workers: int, timed: Timed
) -> Generator[Examples, None, None]:
    """The batch of each of `steps`, from 1."""
    if not workers:
        return _made_here(source, batch_size, seed, steps)
    return _made_in_processes(source, batch_size, seed, steps, workers, timed)


def rows(
    source: Generated, batch_size: int, seed: int, steps: range, workers: int, timed: Timed
) -> Generator[Rows, None, None]:
    """The same, or a pipeline's, with each example's id and epoch. A generator has one epoch."""
    if isinstance(source, Piped):
        with contextlib.closing(source.batches.rows(batch_size, steps.start - 1)) as piped:
            yield from itertools.islice(piped, len(steps))
        return
    with contextlib.closing(batches(source, batch_size, seed, steps, workers, timed)) as made:
        for step, examples in zip(steps, made, strict=True):
            ids = np.arange((step - 1) * batch_size, step * batch_size, dtype=np.int64)
            yield Rows(examples, ids, np.zeros_like(ids))


def check_workers(source: Generated, workers: int) -> None:
    if not workers:
        return
    if isinstance(source, Piped):
        raise UsageError(
            "--feed_workers is for a generator. Give a tf.data pipeline num_parallel_calls instead."
        )
    if "steps" not in inspect.signature(source.batches).parameters:
        raise UsageError(
            "--feed_workers needs a generator that takes `steps` and yields one batch for each, "
            "or every worker would make the same batches."
        )
    try:
        pickle.dumps(source)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"--feed_workers cannot send the generator to a process ({error}). "
            "Define it at the top of a module."
        ) from None


def _made_here(
    source: Generated, batch_size: int, seed: int, steps: range
) -> Generator[Examples, None, None]:
    with contextlib.closing(_as_given(source, batch_size, seed, steps)) as made:
        yield from map(_with_class_numbers, made)


def _as_given(
    source: Generated, batch_size: int, seed: int, steps: range
) -> Generator[Examples, None, None]:
    takes = inspect.signature(source.batches).parameters
    offered = {"batch_size": batch_size, "seed": seed, "steps": steps}
    made: Iterator[Any] = iter(source.batches(**{k: v for k, v in offered.items() if k in takes}))
    if "steps" not in takes:
        made = itertools.islice(made, steps.start - 1, None)  # replays what a resume has passed
    for step in steps:
        batch = next(made, _ENDED)
        if batch is _ENDED:
            raise RunError(
                f"The generator ended before step {step}. Make it go on, or set --steps={step - 1}."
            )
        yield _checked(batch, batch_size, step)


def _checked(batch: Any, batch_size: int, step: int) -> Examples:
    name = f"The generator's batch for step {step}"
    examples = examples_of(batch, name, batch_size)
    check_weights(examples.weights, examples.labels, batch_size, f"{name}: weights")
    check_named_labels(examples.labels, f"{name}: labels")
    for array in examples.arrays():
        if array.shape[:1] != (batch_size,):
            raise UsageError(
                f"{name} has an array of shape {array.shape}, and "
                f"--batch_size={batch_size}. Yield (inputs, labels) with that many rows; take "
                "`batch_size` as an argument to be told."
            )
    return examples._replace(weights=map_arrays(as_floats, examples.weights))


def _with_class_numbers(examples: Examples) -> Examples:
    if not is_integer(examples.labels):
        return examples
    labels = examples.labels.astype(np.int64)
    return examples._replace(labels=labels[:, 0] if _is_column(labels) else labels)


def _is_column(labels: Any) -> bool:
    return is_integer(labels) and labels.shape[1:] == (1,)


def _made_in_processes(
    source: Generated, batch_size: int, seed: int, steps: range, count: int, timed: Timed
) -> Generator[Examples, None, None]:
    """Worker w makes every n-th batch. A pipe blocks when it is full, which bounds the backlog."""
    context = multiprocessing.get_context("spawn")
    workers = []
    try:
        for number in range(count):
            receiver, sender = context.Pipe(duplex=False)
            arguments = (
                sender,
                user_code.sendable(source),
                batch_size,
                seed,
                steps[number::count],
            )
            process = context.Process(target=_work, args=arguments, daemon=True)
            process.start()
            sender.close()  # so that the worker's death reads as the end of the pipe
            workers.append((process, receiver))
        for step, (process, receiver) in zip(steps, itertools.cycle(workers)):
            try:
                message = receiver.recv()
            except (EOFError, OSError):
                process.join(1)
                raise RunError(
                    f"The feed worker for step {step} died with exit code {process.exitcode}. "
                    "Try --feed_workers=0 to see why."
                ) from None
            if isinstance(message, Exception):
                raise message
            batch, seconds = message
            timed(seconds / count)
            yield batch
    finally:
        for process, receiver in workers:
            process.kill()
            process.join()
            receiver.close()


def _work(pipe: Connection, sent: Any, batch_size: int, seed: int, steps: range) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run to handle
    with contextlib.suppress(BrokenPipeError):
        try:
            source = user_code.received(*sent)
            began = time.perf_counter()
            for batch in _made_here(source, batch_size, seed, steps):
                pipe.send((batch, time.perf_counter() - began))
                began = time.perf_counter()
        except (UsageError, RunError) as error:
            pipe.send(error)
        except Exception:
            pipe.send(RunError(f"The generator failed in a feed worker:\n{traceback.format_exc()}"))
