"""Makes a data set of a user's tf.data pipelines."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainer.base.errors import UsageError
from trainer.data import Dataset, Examples, Split

from . import assemble, labels, ragged
from .parts import RawDataset, RawSplit
from .request import Layout, Request, notify

# How the training pipeline is read, in the layout.
IN_ADVANCE, AS_WRITTEN = "once, into rows", "pass after pass"


def is_pipeline(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.data.Dataset)


def opened(sets: dict[str, Any], splits: dict[str, str], request: Request) -> dict[str, Any]:
    """A `Pipeline` for each set that is one. `splits` has the split that each name means."""
    found = {}
    for name in [name for name, value in sets.items() if is_pipeline(value)]:
        from ..pipelines import Pipeline

        split = splits[name]
        found[name] = Pipeline(sets[name], f"the {split} pipeline of {request.dataset}", split)
    in_order = [found[name] for name in sorted(found, key=lambda name: splits[name] != "train")]
    for earlier, later in itertools.combinations(in_order, 2):
        later.graph.share_shuffles(earlier.graph)
    shuffles = {name: each.graph.reshuffles_before_split() for name, each in found.items()}
    for name in sorted(shuffles.keys() - {"train"}):
        if shuffles[name] & shuffles.get("train", set()):
            raise UsageError(
                f"The {name} examples would be trained on: `take` and `skip` follow a `shuffle` "
                "that changes with each pass. Give it reshuffle_each_iteration=False."
            )
    return found


def flag_for_rows(request: Request) -> str | None:
    """A flag that needs examples by their numbers, which a running pipeline does not have."""
    flags = ("validation_split", "test_split", "length_buckets", "resident_split")
    asked = [f"--{flag}" for flag in flags if getattr(request, flag)]
    return next(iter(asked), "--input=resident" if request.input == "resident" else None)


def rows_of(pipeline: Any, flag: str | None = None) -> tuple[Examples, dict[str, int]]:
    """The first pass, as `ragged.gathered` has it. With `flag`, it is to be trained on."""
    if pipeline.is_endless:
        raise UsageError(
            f"{flag or 'Evaluation'} needs all examples, and {pipeline.name} has no end. Remove "
            "its `repeat`, or end it with `take`."
        )
    if flag in ("--validation_split", "--test_split") and pipeline.graph.repeats:
        raise UsageError(
            f"{flag} would hold out examples that {pipeline.name} repeats. Remove its `repeat`, "
            "and give --epochs."
        )
    rows, widths = ragged.gathered(pipeline.blocks(), pipeline.name, pipeline.is_finite)
    pipeline.check_padding(widths)
    if flag:
        pipeline.check_fixed(rows, widths, flag)
        notify(f"{pipeline.name} is read once, and the trainer's shuffle replaces its order.")
    elif pipeline.graph.draws:
        notify(f"{pipeline.name} draws random numbers. It is read once, so they stay the same.")
    return rows, widths


def streamed(
    pipeline: Any, survey: Any, raw: RawDataset, request: Request, part: Callable[..., RawSplit]
) -> Dataset:
    """`raw` has the pipeline's first rows as its training part, and `part` makes such parts."""
    from ..generators import Piped
    from ..pipelines import PipelineBatches

    known = {"pipeline": AS_WRITTEN, "counted": survey.examples is not None}
    dataset = assemble.dataset_of(replace(raw, layout=raw.layout | known), request)

    def as_split(rows: Examples) -> Split:
        return assemble.labelled_split(part(rows), dataset.layout)

    widths = ragged.widths_in(dataset.layout)
    return replace(dataset, train=Piped(PipelineBatches(pipeline, survey, widths, as_split)))


def with_classes(seen: set[Any], layout: Layout) -> Layout:
    """A layout that was decided from the first rows, with the classes of all that were `seen`."""
    if seen and isinstance(next(iter(seen)), str):
        words = sorted({word.strip() for word in seen}, key=labels.natural)
        return {"labels": "value", "class_names": words}
    if seen and layout.get("labels") == "index":
        count = max(max(seen) + 1, len(layout["class_names"]))
        return labels.numbered(min(count, labels.MAX_CLASSES))
    return layout
