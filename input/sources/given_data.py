"""Makes a data set of the arrays, splits, generators and pipelines that a user's code gives."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainer import structures
from trainer.base.errors import UsageError
from trainer.data import Dataset, Examples, Generated, Split

from .. import sequences
from . import assemble, labels, ragged, tf_data
from .array_parts import check_named_labels, make_part
from .columns import whole
from .given_arrays import arrays_of, count_rows, examples_of, rows_in
from .given_sets import SPLITS, sets_in
from .given_splits import check_split, part_of
from .parts import RawDataset, RawSplit, is_integer, several_integers
from .request import Layout, Request, notify

# A generator of held-out examples makes the same ones in every run, and not those of training.
_GIVEN_FOR_TESTS = {"batch_size": 32, "seed": 2**31 - 1}


def adopt(
    result: Any, request: Request, like: Layout | None, again: Callable[[int], Any] | None = None
) -> RawDataset | Dataset:
    """Checks data that came from a user's code. `again` has the code give it anew, under a seed."""
    reference = request.dataset
    if isinstance(result, Split | Generated):
        result = Dataset(result)
    sets, class_names = sets_in(result, reference)
    if like is not None:
        named = like.get("inputs", {}).get("named")
        read = functools.partial(
            _raw_dataset, dense="inputs" in like and not structures.has_parts(named)
        )
        given = {SPLITS[ending]: value for ending, value in sets.items()}
        split = next(name for name in ("test", "validation", "train") if name in given)
        if _is_read_in_order(given[split]):
            raw = read({"test": given[split]}, class_names, request)
            raw = RawDataset({"train": raw.parts["test"]}, {}, raw.class_names)
            return replace(raw, layout=_labels(raw))
        if tf_data.is_pipeline(given.get("train")):
            return read({"train": given[split]}, class_names, request)
    if not isinstance(result, Dataset) or tf_data.is_pipeline(result.train):
        anew = (lambda seed: sets_in(again(seed), reference)[0]) if again else None
        return _raw_dataset(sets, class_names, request, anew)
    if request.unlabelled:
        raise UsageError(
            f"--label_column=none does not apply to {reference}: give no labels there."
        )
    result = _with_held_out_read(result, request)
    for name in ("train", "validation", "test"):
        check_split(getattr(result, name), name, result, reference)
    return replace(result, name=result.name or reference, class_names=tuple(result.class_names))


def _is_read_in_order(value: Any) -> bool:
    return isinstance(value, Generated) or tf_data.is_pipeline(value)


def _with_held_out_read(dataset: Dataset, request: Request) -> Dataset:
    """With splits in place of generators and pipelines of held-out examples."""
    names = [name for name in ("validation", "test") if _is_read_in_order(getattr(dataset, name))]
    if not names:
        return dataset
    raw = _raw_dataset({name: getattr(dataset, name) for name in names}, (), request)
    splits: dict[str, Any] = dict.fromkeys(names)
    layout = assemble.layout_of(replace(dataset, **splits))
    if "labels" not in layout:  # A generator says nothing of its data, so these do.
        own = RawDataset({"train": raw.parts[names[0]]} | raw.parts)
        layout = assemble.dataset_of(replace(own, layout=_labels(own)), request).layout
    splits = {name: assemble.labelled_split(part, layout) for name, part in raw.parts.items()}
    return replace(dataset, class_names=tuple(layout.get("class_names", ())), **splits)


def _raw_dataset(
    sets: dict[str, Any],
    class_names: tuple[str, ...],
    request: Request,
    again: Callable[[int], dict[str, Any]] | None = None,
    dense: bool = False,
) -> Any:
    """A `RawDataset`, or a `Dataset` if a pipeline is to run during training."""
    reference, length = request.dataset, max(request.length_buckets, default=0)
    pads = request.rebatch or bool(length)
    opener, flag = tf_data.Opener(request, SPLITS, dense or pads), tf_data.flag_for_rows(request)
    source, first = None, sets
    if tf_data.is_pipeline(sets.get("train")) and not flag:
        source, sets = opener.for_training(sets, again or (lambda _: first))
    pipelines, parts, kept = opener.opened(sets), {}, list[ragged.Shapes]()
    widths: list[tuple[str, int]] = []  # of the arrays whose lengths differ within a split
    for ending, value in sets.items():
        pipeline, found, keeps = pipelines.get(ending), None, not pads
        if source and ending == "train":
            pipeline, survey = source.seen, source.survey
            found = ragged.Gathered(survey.head[0], survey.shapes, [])
        elif pipeline:
            found = opener.rows_of(pipeline, flag if ending == "train" else None)
        elif isinstance(value, Generated):
            found = _generated_rows(value, reference, keeps)
        if found and (opener.keeps_batches(pipeline) if pipeline else keeps):
            kept += [] if pipeline and pipeline.has_fixed_rows else [found.shapes]
            value = found.rows
        elif found:
            own = (
                tf_data.widths_of(pipeline, found.shapes)
                if pipeline
                else found.shapes.widths(reference)
            )
            widths += own.items()
            value, found = ragged.to_widths(found.rows, own), None
        if isinstance(value, Split):
            parts[SPLITS[ending]] = part_of(value, reference)
        else:
            cuts = found.cuts if found and found.shapes.open_axes() else ()
            parts[SPLITS[ending]] = replace(_part(ending, reference, length, value), cuts=cuts)
    raw = RawDataset(parts, class_names=class_names)
    longest = max((width for _, width in widths), default=0)
    if longest > length > 0:
        raise sequences.too_long(f"A sequence of {reference}", longest, length)
    if length or longest:
        raw = ragged.alike(raw, length or longest, {name for name, _ in widths})
    if longest and not length:
        notify(f"the sequences of {reference} are padded with zeros to the longest, {longest:,}.")
    if open_axes := kept and kept[0].open_axes(*kept[1:]):
        raw = replace(raw, layout=raw.layout | {"open_axes": open_axes})
    if source is None:
        read_once = {"pipeline": tf_data.IN_ADVANCE} if "train" in pipelines else {}
        return replace(raw, layout=raw.layout | _labels(raw) | read_once)
    classes = {} if class_names else tf_data.with_classes(source.survey.labels, _labels(raw))
    raw = replace(raw, layout=raw.layout | classes)
    part = functools.partial(_part, "train", f"a batch of {reference}", 0)
    return tf_data.streamed(source, raw, request, part)


def _generated_rows(source: Generated, reference: str, keeps: bool) -> ragged.Gathered:
    takes = inspect.signature(source.batches).parameters
    if "steps" in takes:
        raise UsageError(
            f"The generator of {reference} takes `steps`, so it has no end to evaluate at. Give "
            "one that yields each held-out example once, and then returns."
        )
    made = source.batches(**{key: v for key, v in _GIVEN_FOR_TESTS.items() if key in takes})
    batches = (examples_of(batch, f"A batch of {reference}", None) for batch in made)
    return ragged.gathered(batches, f"The generator of {reference}", one_width=not keeps)


def _part(split: str, reference: str, length: int, given: Sequence[Any]) -> RawSplit:
    """`given` is the inputs and the labels, and perhaps the weights."""
    names = [f"{reference}: {role}_{split}" for role in "xyw"]
    if given[0] is None:
        raise UsageError(f"{names[0]} is None, not an array with a row an example.")
    if length:
        given = [ragged.padded(one, name, length) for one, name in zip(given, names, strict=False)]
    inputs, targets, weights = (*given, None)[:3]
    inputs = arrays_of(inputs, names[0], rows_in(inputs, targets, names[0]))
    targets = arrays_of(targets, names[1], count_rows(inputs))
    check_named_labels(targets, names[1])
    weights = arrays_of(weights, names[2], count_rows(inputs))
    return make_part(Examples(inputs, targets, weights), names)


def _labels(raw: RawDataset) -> Layout:
    """In code, the type says what labels are: floats are quantities, and integers are classes."""
    part = raw.parts.get("train")
    if part is None or part.labels is None or raw.class_names:
        return {}
    if not isinstance(part.labels, dict) and part.labels.dtype.kind == "O":
        return {}
    if not is_integer(part.labels) or several_integers(part.labels):
        return assemble.by_type(part.labels)
    values = whole(part.labels).reshape(-1)
    wrong = (values < 0) | (values.astype(np.int64) >= labels.MAX_CLASSES)
    if wrong.any():
        raise UsageError(
            f"{part.where(int(wrong.argmax()))}: the label {values[wrong][0]} is out of range. "
            "Number classes from 0, or return floats for a regression."
        )
    every = [whole(one.labels) for one in raw.parts.values() if is_integer(one.labels)]
    highest = max(int(one.max()) for one in every)
    return labels.numbered(min(highest + 1, labels.MAX_CLASSES))
