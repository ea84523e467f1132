"""Opens what `--dataset` names. Nothing here starts TensorFlow's runtime."""

from dataclasses import replace

from trainer.base.errors import UsageError
from trainer.data import Dataset, Generated, Split

from . import assemble, functions, holdout, labels, ragged
from .detect import is_reference, read
from .given_splits import part_of
from .parts import RawDataset, RawSplit
from .request import DoesNotApply, Layout, Request, Unavailable, notify

__all__ = [
    "DoesNotApply",
    "Request",
    "Unavailable",
    "layout",
    "open_dataset",
    "open_inputs",
]

_MAX_IMAGE_SIZE = 8192


def open_dataset(request: Request, given: object = None) -> Dataset:
    """The splits that the flags ask for, of `given` if Python code passed its own data set."""
    holdout.check(request)
    _check_image_size(request)
    source = read(request, None, "--dataset") if given is None else functions.passed(given, request)
    dataset = assemble.dataset_of(source, request) if isinstance(source, RawDataset) else source
    if request.test_dataset:
        dataset = _with_test(dataset, request, request.test_dataset)
    return holdout.hold_out(dataset, request)


def layout(dataset: Dataset) -> Layout:
    """What `open_inputs` needs to read new files as this data set was read. It is plain JSON."""
    return assemble.layout_of(dataset)


def open_inputs(request: Request, like: Layout) -> Split:
    """New examples for a model that was trained on data with the layout `like`."""
    _check_image_size(request)
    request = replace(request, length_buckets=ragged.lengths_in(like))
    part = ragged.widened(_held_out(read(request, like, "--dataset"), request.dataset), like)
    try:
        targets = labels.convert(part, {"labels": "none", **like})
    except UsageError as error:
        notify(f"the labels are not used. {error}")
        targets = None
    return assemble.split_of(part, like, targets)


def _with_test(dataset: Dataset, request: Request, name: str) -> Dataset:
    like = layout(dataset)
    if is_reference(request.dataset) != is_reference(name) or isinstance(dataset.train, Generated):
        request = replace(request, dataset_args={})  # They were meant for the training data.
    if "labels" not in like:  # A generator says nothing of its data, so the test set does.
        own = read(Request(name), {} if is_reference(name) else None, "--test_dataset")
        own = assemble.dataset_of(own, Request(name)) if isinstance(own, RawDataset) else own
        test = own.train if own.test is None else own.test
        assert isinstance(test, Split)
        return replace(dataset, test=test, class_names=own.class_names)
    source = read(replace(request.without("splits"), dataset=name), like, "--test_dataset")
    part = ragged.widened(_held_out(source, name), like)
    return replace(dataset, test=assemble.labelled_split(part, like))


def _held_out(source: RawDataset | Dataset, name: str) -> RawSplit:
    """The part of a source that is furthest from its training data."""
    order = ("test", "validation", "train")
    if isinstance(source, RawDataset):
        return next(source.parts[split] for split in order if split in source.parts)
    splits = (getattr(source, split) for split in order)
    return part_of(next(split for split in splits if split is not None), name)


def _check_image_size(request: Request) -> None:
    if request.image_size is not None and not 1 <= request.image_size <= _MAX_IMAGE_SIZE:
        raise UsageError(
            f"--image_size={request.image_size} must be from 1 to {_MAX_IMAGE_SIZE:,}."
        )
