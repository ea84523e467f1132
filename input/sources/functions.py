"""`--dataset=FILE.py:NAME`: calls the user's own function for its data."""

import functools
import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import user_code
from trainer.base.errors import UsageError
from trainer.data import Dataset, Generated, Split

from . import frames, tf_data
from .given_data import adopt
from .parts import RawDataset
from .request import Layout, Request

_GIVEN_BY_THE_RUN = ("batch_size", "seed", "steps")


class BoundGenerator:
    """A generator function with its arguments. It pickles by reference, for worker processes."""

    def __init__(self, reference: str, arguments: Mapping[str, Any]) -> None:
        self.reference, self.arguments = reference, dict(arguments)
        self.__name__ = reference.rpartition(":")[2]
        signature = inspect.signature(user_code.load(reference, "dataset"))
        wanted = [name for name in signature.parameters if name in _GIVEN_BY_THE_RUN]
        keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in wanted]
        self.__signature__ = inspect.Signature(keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundGenerator, (self.reference, self.arguments)

    def __call__(self, **given: Any) -> Iterator[Any]:
        function = user_code.load(self.reference, "dataset")
        return user_code.call(function, "dataset_args", keywords={**self.arguments, **given})


def read(request: Request, like: Layout | None, flag: str) -> RawDataset | Dataset:
    """With `like`, only the split that is furthest from training is wanted."""
    request.accept("a function", frames.FIELDS, args=None)

    def call(anew: bool) -> Any:
        function = user_code.load(request.dataset, flag.lstrip("-"), anew)
        if inspect.isgeneratorfunction(function):
            return Generated(_bound(request))
        return user_code.call(function, "dataset_args", keywords=request.dataset_args)

    result, again = _repeatable(call, request.dataset.rpartition(":")[2])
    if table := _table(result, replace(request, dataset_args={}), like):
        return table
    request.accept("a function", args=None)
    return adopt(result, request, like, again)


def passed(given: Any, request: Request) -> RawDataset | Dataset:
    """Data from Python, or a function of no arguments that makes it."""
    again = None
    if inspect.isgeneratorfunction(given):
        given = Generated(given)
    elif callable(given) and not isinstance(given, Split):
        make = functools.partial(user_code.call, given, "dataset_args", keywords={})
        given, again = _repeatable(lambda _: make(), getattr(given, "__name__", ""))
    if table := _table(given, request, None):
        return table
    request.accept("data passed from Python")
    return adopt(given, request, None, again)


def _table(result: Any, request: Request, like: Layout | None) -> RawDataset | None:
    return frames.read(result, request, like, lambda arrays: adopt(arrays, request, like))


def _bound(request: Request) -> BoundGenerator:
    if taken := [name for name in request.dataset_args if name in _GIVEN_BY_THE_RUN]:
        raise UsageError(
            f"--dataset_args: a generator gets {taken[0]} from --{taken[0]}. Use that."
        )
    place, _, name = request.dataset.rpartition(":")
    if place.endswith(".py"):
        place = str(Path(place).expanduser().resolve())
    bound = BoundGenerator(f"{place}:{name}", request.dataset_args)
    # Making a generator runs none of its code, so this only checks the arguments.
    bound(**dict.fromkeys(bound.__signature__.parameters))
    return bound


def _repeatable(call: Callable[[bool], Any], name: str) -> tuple[Any, Callable[[int], Any] | None]:
    """A data function's result, and what builds its pipelines again under a run's seed.

    Those that may have used a global seed are built again at once. Keras's random layers and its
    `image_dataset_from_directory` take their seeds from there.
    """
    if "tensorflow" not in sys.modules:
        return call(False), None
    from trainer.base import internals

    from ..pipelines import seeding

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    def again(seed: int) -> Any:
        seeding.seed_python(name)
        with internals.global_seed_kept(), seeding.seeded(seed):
            sys.modules["tensorflow"].random.set_seed(None)
            return call(True)

    was_seeded, before = internals.has_global_seed(), states()
    with seeding.seeded(0):
        result = call(False)
    if _has_pipeline(result) and (was_seeded or states() != before):
        del result
        result = again(0)
    return result, again


def _has_pipeline(result: Any) -> bool:
    sets = vars(result) if isinstance(result, Dataset) else result
    if isinstance(sets, Mapping):
        sets = list(sets.values())
    return any(map(tf_data.is_pipeline, sets if isinstance(sets, tuple | list) else [sets]))
