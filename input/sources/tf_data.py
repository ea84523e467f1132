"""Makes a data set of a user's tf.data pipelines. A Keras `PyDataset` counts as one."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer import structures
from trainer.base.errors import UsageError
from trainer.data import Dataset, Examples, Split

from . import assemble, labels, ragged
from .parts import RawDataset, RawSplit
from .request import Layout, Request, notify

if TYPE_CHECKING:
    from ..pipelines.batches import Source
    from ..pipelines.reading import Pipeline

# How the training pipeline is read, in the layout.
IN_ADVANCE, AS_WRITTEN = "once, into rows", "pass after pass"
Sets = dict[str, Any]  # by the split's name as the user spelt it


def is_pipeline(value: Any) -> bool:
    tf, keras = sys.modules.get("tensorflow"), sys.modules.get("keras")
    kinds = (*([tf.data.Dataset] if tf else ()), *([keras.utils.PyDataset] if keras else ()))
    return isinstance(value, kinds)


@dataclass(frozen=True)
class Opener:
    request: Request
    splits: dict[str, str]  # the split that each name means
    dense: bool  # whether ragged and sparse tensors are filled with zeros

    def opened(self, sets: Sets, seed: int = 0) -> dict[str, "Pipeline"]:
        """A `Pipeline` for each set that is one."""
        found = {}
        for name in [name for name, value in sets.items() if is_pipeline(value)]:
            from ..pipelines.reading import Pipeline

            split = self.splits[name]
            told = f"the {split} pipeline of {self.request.dataset}"
            found[name] = Pipeline(sets[name], told, split, seed, self.dense)
        shuffles = {name: each.stages.reshuffles_before_split() for name, each in found.items()}
        for name in sorted(shuffles.keys() - {"train"}):
            if shuffles[name] & shuffles.get("train", set()):
                raise UsageError(
                    f"The {name} examples would be trained on: `take` and `skip` follow a "
                    "`shuffle` that changes with each pass. Give it reshuffle_each_iteration=False."
                )
        return found

    def for_training(self, sets: Sets, again: Callable[[int], Sets]) -> tuple["Source", Sets]:
        """The training pipeline, and the sets whose held-out examples go with it.

        Reading a pipeline advances its shuffles, so `again` builds it anew under a seed. That is
        used only if it gives the same examples each time, as they might otherwise be held-out ones.
        """
        from ..pipelines import survey
        from ..pipelines.batches import Source

        request, seen = self.request, self.opened(sets)["train"]
        found = survey.surveyed(seen, not request.steps or bool(request.lr_decay_epochs))
        stages, is_repeatable, is_rebuilt = seen.stages, True, False
        if stages.reshuffles or stages.draws or stages.runs_python:
            seen = self.opened(sets := again(0))["train"]
            is_repeatable = is_rebuilt = survey.start_of(seen) == found.start
        seed = request.seed
        if seed and is_rebuilt and stages.may_split_by_draws():
            notify(f"--seed leaves {seen.name} alone, as its draws may choose what is held out.")
            seed = 0

        def fresh() -> "Pipeline":
            return self.opened(again(seed), seed)["train"] if is_rebuilt else seen

        in_turn, keeps = bool(request.deterministic_input), self.keeps_batches(seen)
        return Source(found, seen, fresh, is_repeatable, in_turn, keeps), sets

    def keeps_batches(self, pipeline: "Pipeline") -> bool:
        return pipeline.is_batched and not self.request.rebatch and not self.request.length_buckets

    def rows_of(self, pipeline: "Pipeline", flag: str | None = None) -> ragged.Gathered:
        """Its first pass. With `flag`, that is to be trained on."""
        if pipeline.is_endless:
            raise UsageError(
                f"{flag or 'Evaluation'} needs all examples, and {pipeline.name} has no end. "
                "Remove its `repeat`, or end it with `take`."
            )
        if flag in ("--validation_split", "--test_split") and pipeline.stages.repeats:
            raise UsageError(
                f"{flag} would hold out examples that {pipeline.name} repeats. Remove its "
                "`repeat`, and give --epochs."
            )
        with pipeline.looked_at(in_turn=bool(pipeline.stages.race)) as blocks:
            first = next(blocks)  # which shows whether it makes batches
            keeps, every = self.keeps_batches(pipeline), itertools.chain([first], blocks)
            examples = (block.examples for block in every)
            found = ragged.gathered(examples, pipeline.name, pipeline.is_finite, not keeps)
        if not flag:
            if pipeline.stages.draws:
                notify(f"{pipeline.name} draws random numbers. It is read once, so they stay.")
            return found
        inputs = found.rows.inputs
        is_special = structures.has_parts(inputs) or structures.is_one_row(inputs)
        if keeps and (found.shapes.open_axes() or is_special):
            raise UsageError(
                f"{flag} would mix the batches of {pipeline.name}, which have shapes of their own. "
                "Drop the flag, or give --rebatch to fill all examples with zeros to one shape."
            )
        _check_fixed(pipeline, found, flag)
        notify(f"{pipeline.name} is read once, and the trainer's shuffle replaces its order.")
        return found


def widths_of(pipeline: "Pipeline", shapes: ragged.Shapes) -> dict[str, int]:
    """To which the sequences of a pipeline are padded, where its batches are not kept."""
    widths = shapes.widths(pipeline.name)
    if widths and not pipeline.stages.pads_with_zeros:
        raise UsageError(
            f"{pipeline.name} pads each batch with a value other than 0, and its batches are cut "
            "anew and filled with zeros. Give padded_batch its padded_shapes."
        )
    return widths


def flag_for_rows(request: Request) -> str | None:
    """A flag that needs examples by their numbers, which a running pipeline does not have."""
    flags = ("validation_split", "test_split", "length_buckets", "resident_split")
    asked = [f"--{flag}" for flag in flags if getattr(request, flag)]
    return next(iter(asked), "--input=resident" if request.input == "resident" else None)


def streamed(
    source: "Source", raw: RawDataset, request: Request, part: Callable[..., RawSplit]
) -> Dataset:
    """`raw` has the pipeline's first rows as its training part, and `part` makes such parts."""
    from ..generators import Piped
    from ..pipelines.batches import PipelineBatches

    known = {"pipeline": AS_WRITTEN, "counted": source.survey.examples is not None}
    dataset = assemble.dataset_of(replace(raw, layout=raw.layout | known), request)
    layout = dataset.layout
    if source.keeps_batches:  # later ones may have any sizes, which are for the model to refuse
        layout = layout | {"open_axes": source.survey.shapes.every_axis()}

    def as_split(rows: Examples) -> Split:
        return assemble.labelled_split(part(rows), layout)

    widths = {} if source.keeps_batches else ragged.widths_in(layout)
    return replace(dataset, train=Piped(PipelineBatches(source, widths, as_split)))


def with_classes(seen: set[Any], layout: Layout) -> Layout:
    """A layout that was decided from the first rows, with the classes of all that were `seen`."""
    if seen and isinstance(next(iter(seen)), str):
        words = sorted({word.strip() for word in seen}, key=labels.natural)
        return {"labels": "value", "class_names": words}
    if seen and layout.get("labels") == "index":
        count = max(max(seen) + 1, len(layout["class_names"]))
        return labels.numbered(min(count, labels.MAX_CLASSES))
    return layout


def _check_fixed(pipeline: "Pipeline", first: ragged.Gathered, flag: str) -> None:
    """Refuses to let the rows of the `first` pass stand for passes that have others."""
    widths = first.shapes.widths(pipeline.name)

    def total(blocks: Iterable[Examples]) -> int:
        rows: Iterator[Any] = (
            zip(*ragged.to_widths(b, widths).arrays(), strict=True) for b in blocks
        )
        return sum(map(_hash, itertools.chain.from_iterable(rows)))

    with pipeline.looked_at(in_turn=False, is_again=True) as blocks:
        draws = pipeline.stages.draws and not pipeline.stages.caches
        if draws or total([first.rows]) != total(block.examples for block in blocks):
            raise UsageError(
                f"{flag} reads {pipeline.name} once, and its examples change from pass to pass, so "
                "one draw would be trained on for ever. Drop the flag, or move random changes to "
                "the task's `augment` and batch without drop_remainder."
            )


def _hash(row: tuple[Any, ...]) -> int:
    arrays = map(np.asarray, row)
    return hash(tuple(tuple(a.flat) if a.dtype.kind in "OU" else a.tobytes() for a in arrays))
