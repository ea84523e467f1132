"""Seeded, stratified test and validation sets, cut from the training set."""

from dataclasses import replace

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Dataset, Generated

from .. import documents, windows
from .parts import Subset
from .request import Request

_FEWEST_HELD = 5  # of a whole number, for a row more or less of it not to matter


def check(request: Request) -> None:
    """Refuses the hold-out flags that are wrong for any data, before any is read."""
    for flag in ("test_split", "validation_split"):
        share = getattr(request, flag)
        if not 0 <= share < 1:
            raise UsageError(f"--{flag}={share} must be a fraction below 1, such as 0.1.")
    if request.test_split and request.test_dataset:
        raise UsageError("--test_split and --test_dataset both give a test set. Leave one out.")
    if not 0 <= request.split_seed < 2**32:
        raise UsageError(f"--split_seed={request.split_seed} must be from 0 to {2**32 - 1}.")


def hold_out(dataset: Dataset, request: Request) -> Dataset:
    """Cuts the test set and then the validation set, so the second never moves the first."""
    if request.stratify and not _has_classes(dataset):
        raise UsageError(f"--stratify: the examples of {request.dataset} have no class. Drop it.")
    if isinstance(dataset.train, windows.Windows):
        return windows.hold_out(dataset, request.test_split, request.validation_split)
    if isinstance(dataset.train, documents.Packed):
        shares = {"test": request.test_split, "validation": request.validation_split}
        return documents.hold_out(dataset, shares, request.split_seed)
    for stream, name in enumerate(("test", "validation")):
        share, train = getattr(request, f"{name}_split"), dataset.train
        flag = f"--{name}_split={share}"
        if not share:
            continue
        if getattr(dataset, name) is not None:
            raise UsageError(f"{flag}: {request.dataset} has its own {name} set. Leave it out.")
        if isinstance(train, Generated):
            raise UsageError(
                f"{flag}: a generator has no rows to hold out. Return a trainer.Dataset with "
                f"a `{name}` split from your function."
            )
        strata = train.all_labels() if _has_classes(dataset) else np.zeros(len(train), np.int64)
        count = round(share * len(train))
        sizes = np.unique(strata, return_counts=True)[1]
        # Whole numbers may be quantities, whose rare values must have their chance too.
        may_be_quantities = dataset.class_names and all(map(_is_whole, dataset.class_names))
        has_rare = sizes.min() * share < _FEWEST_HELD
        keeps_each = request.stratify or not (may_be_quantities and has_rare)
        if not 0 < count <= len(train) - (len(sizes) if keeps_each else 1):
            raise UsageError(
                f"{flag} would hold out {count:,} of {len(train):,} examples. It must take at "
                "least one and leave one of each class: change the fraction or add data."
            )
        # RandomState, unlike Generator, promises the same stream in every version of NumPy.
        held = _choose(
            strata, count, np.random.RandomState([request.split_seed, stream]), keeps_each
        )
        dataset = replace(
            dataset,
            train=Subset(train, np.flatnonzero(~held)),
            **{name: Subset(train, np.flatnonzero(held))},  # type: ignore[arg-type]
        )
    return dataset


def _has_classes(dataset: Dataset) -> bool:
    """Whether each example has one class."""
    if isinstance(dataset.train, Generated) or not dataset.class_names:
        return False
    return np.ndim(dataset.train.take(np.arange(1)).labels) == 1


def _is_whole(name: object) -> bool:
    return str(name).removeprefix("-").isdecimal()


def _choose(
    strata: np.ndarray, count: int, random: np.random.RandomState, keeps_each: bool
) -> np.ndarray:
    """A mask of `count` rows, of which each stratum gives its share."""
    sizes = np.unique(strata, return_counts=True)[1]
    shuffled = random.permutation(len(strata))
    quotas = _by_remainder(sizes, count) if keeps_each else _by_chance(sizes, count, random)
    grouped = shuffled[np.argsort(strata[shuffled], kind="stable")]
    held = np.zeros(len(strata), bool)
    held[grouped] = np.arange(len(strata)) < np.repeat(np.cumsum(sizes) - sizes + quotas, sizes)
    return held


def _by_remainder(sizes: np.ndarray, count: int) -> np.ndarray:
    """The largest remainders are rounded up, but no stratum is emptied."""
    exact = sizes * count / sizes.sum()
    quotas = np.floor(exact).astype(np.int64)
    while missing := count - quotas.sum():
        with_room = np.flatnonzero(quotas < sizes - 1)
        quotas[with_room[np.argsort((quotas - exact)[with_room], kind="stable")[:missing]]] += 1
    return quotas


def _by_chance(sizes: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """Systematic sampling, in which every row has the same chance."""
    total = sizes.sum()
    return np.diff((np.cumsum(sizes) * count + random.randint(total)) // total, prepend=0)
