"""Makes splits of what a reader found, and holds every split to the training set's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Arrays, Dataset, Examples, Split, map_arrays

from .. import sequences
from . import byte_arrays, labels
from .columns import Mapped
from .parts import ColumnSplit, CutSplit, RawDataset, RawSplit, several_integers
from .request import Layout, Request, notify


@dataclass(frozen=True)
class LaidOut(Dataset):
    """A data set that remembers how it was read."""

    layout: Layout = field(default_factory=dict)
    files: Sequence[Path] = ()


def dataset_of(raw: RawDataset, request: Request) -> LaidOut:
    if "train" not in raw.parts:
        raise UsageError(
            f"{request.dataset} has {' and '.join(raw.parts)} data but none to train on."
        )
    train = raw.parts["train"]
    if request.unlabelled:
        train = replace(train, labels=None)
    inputs = map_arrays(lambda column: _as_pictures(column, request), train.inputs)
    layout = {**raw.layout, "inputs": describe(inputs)}
    if "labels" not in layout or train.labels is None:
        if layout.get("format") == "table":
            layout |= labels.of_table(train, request, raw.class_names, layout["label"])
        else:
            layout |= labels.decide(train, request, raw.class_names, by_value=False)
    if given_as := labels.given_as(train, layout):
        layout["labels_given_as"] = given_as
    if len(names := layout.get("class_names", ())) == 1:
        notify(f"every example of {request.dataset} is of the one class {names[0]!r}.")
    splits = {name: labelled_split(part, layout) for name, part in raw.parts.items()}
    return LaidOut(
        splits["train"],
        splits.get("test"),
        splits.get("validation"),
        tuple(layout.get("class_names", ())),
        request.dataset,
        layout,
        raw.files,
    )


def labelled_split(part: RawSplit, layout: Layout) -> Split:
    if part.labels is None and layout["labels"] != "none":
        raise UsageError(
            f"{part.where(0)}: there are no labels to evaluate with. Hold out part of the "
            "training data with --test_split, and give unlabelled files to `predict`."
        )
    return split_of(part, layout, labels.convert(part, layout))


def split_of(part: RawSplit, layout: Layout, targets: Arrays) -> Split:
    columns = conform(part, layout), targets, part.names, part.weights
    return CutSplit(part.cuts, *columns) if part.cuts else ColumnSplit(*columns)


def describe(inputs: Any) -> dict[str, Any]:
    """The shape and type of one example. Those of dict inputs are under `named`."""
    if isinstance(inputs, dict):
        return {"named": {name: describe(column) for name, column in inputs.items()}}
    kind = "text" if inputs.dtype.kind == "O" else inputs.dtype.name
    return {"shape": [int(size) for size in inputs.shape[1:]], "dtype": kind}


def conform(part: RawSplit, layout: Layout) -> Any:
    """The inputs of a part, if a model of the training set could take them."""
    wanted, own = layout.get("inputs"), describe(part.inputs)
    if wanted is None or own == wanted:
        return part.inputs
    wanted = _with_sizes_of(own, wanted, layout.get("open_axes", {}))
    inputs = _oriented(part.inputs, wanted)
    if _told(describe(inputs), exact=False) != _told(wanted, exact=False):
        raise UsageError(
            f"{part.where(0)}: the inputs are {_told(own)}, and the training set's are "
            f"{_told(wanted)}. Prepare both in the same way."
        )
    if isinstance(inputs, dict):
        return {name: _cast(inputs[name], one) for name, one in wanted["named"].items()}
    return _cast(inputs, wanted)


def layout_of(dataset: Dataset) -> Layout:
    if isinstance(dataset, LaidOut):
        return dict(dataset.layout)
    splits = [s for s in (dataset.train, dataset.test, dataset.validation) if isinstance(s, Split)]
    layout: Layout = {}
    if splits:
        first: Examples = splits[0].take(np.arange(1))
        layout = {"inputs": describe(first.inputs)} | by_type(first.labels)
    if dataset.class_names and layout.get("labels") != "none":
        kind = "indices" if layout.get("labels") == "integers" else "index"
        layout |= {"labels": kind, "class_names": list(dataset.class_names)}
    return layout


def by_type(targets: Arrays) -> Layout:
    """What labels from a user's code are, unless they are one class an example."""
    if isinstance(targets, dict):
        return labels.named(targets)
    if several_integers(targets):
        return {"labels": "integers"}
    return {"labels": "none" if targets is None else "regression"}


def _with_sizes_of(own: Any, wanted: Any, open_axes: Any, name: str | None = None) -> Any:
    """The `wanted` inputs, with the sizes of `own` along the axes where training's vary."""
    if "named" in wanted:
        pairs = (
            (key, own.get("named", {}).get(key, one), one) for key, one in wanted["named"].items()
        )
        return {"named": {key: _with_sizes_of(a, b, open_axes, key) for key, a, b in pairs}}
    axes, sizes = (
        open_axes.get(sequences.name_of("inputs", name), ()),
        dict(enumerate(own.get("shape", ()))),
    )
    shape = [sizes.get(n, size) if n in axes else size for n, size in enumerate(wanted["shape"])]
    return wanted | {"shape": shape}


def _as_pictures(column: Any, request: Request) -> Any:
    """With its channels last, if it holds pictures."""
    oriented = byte_arrays.with_channels_last(column)
    if oriented is column or request.pixels == "scale" or byte_arrays.are_pictures(column):
        return oriented
    return column


def _oriented(inputs: Any, wanted: dict[str, Any]) -> Any:
    """With the channels of pictures last, wherever the training set's were put so."""
    if isinstance(inputs, dict):
        named = wanted.get("named", {})
        return {name: _oriented(column, named.get(name, {})) for name, column in inputs.items()}
    return inputs if describe(inputs) == wanted else byte_arrays.with_channels_last(inputs)


def _cast(column: Any, wanted: dict[str, Any]) -> Any:
    if describe(column) == wanted:
        return column
    return Mapped(column, lambda rows: rows.astype(wanted["dtype"]))


def _told(spec: dict[str, Any], exact: bool = True) -> str:
    """A spec in words. Floats of different widths may stand for each other, but not for uint8."""
    if "named" in spec:
        return ", ".join(f"{k}: {_told(one, exact)}" for k, one in sorted(spec["named"].items()))
    dtype = "float" if not exact and spec["dtype"].startswith("float") else spec["dtype"]
    return f"{dtype} of shape {tuple(spec['shape'])}"
