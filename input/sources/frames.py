"""DataFrames and Arrow tables among what a user's code gives."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from . import naming, tables
from .parts import RawDataset
from .request import Layout, Request

FIELDS = ("input_columns", "label_column")


def read(
    given: Any, request: Request, like: Layout | None, as_arrays: Callable[[Any], Any]
) -> RawDataset | None:
    """None unless the inputs are frames that need to be read as tables.

    `as_arrays` reads the same structure with arrays in place of the frames.
    """
    whole = _with_labels_inside(given)
    frames = list(whole.values())
    numbered = None if whole else _numbered(given, frames)
    flags = request.input_columns, request.label_column, request.table_inputs == "features"
    is_asked = any(flags) if like is None else like.get("format") == "table"
    is_asked = is_asked or (isinstance(given, Mapping) and bool(whole))
    if not frames or (not is_asked and all(map(_is_array, frames))):
        return None
    from .table_formats import of_frame

    if numbered is None:
        splits = {split: of_frame(frame) for split, frame in whole.items()}
        return tables.from_arrow(splits, request.dataset, request, like)
    if request.label_column and like is None:
        raise UsageError(
            f"--label_column does not apply to {request.dataset}, whose labels are apart from its "
            "DataFrame. Leave it out, or give the DataFrame alone."
        )
    raw = as_arrays(numbered)
    if any(part.inputs.shape[1:] for part in raw.parts.values()):
        raise UsageError(f"{request.dataset} mixes DataFrames and arrays. Give all sets alike.")
    splits = {s: of_frame(frames[int(p.inputs[np.arange(1)][0])]) for s, p in raw.parts.items()}
    table = tables.from_arrow(splits, request.dataset, replace(request, labels_apart=True), like)
    parts = {s: replace(part, inputs=table.parts[s].inputs) for s, part in raw.parts.items()}
    return replace(raw, parts=parts, layout=table.layout | raw.layout)


def _with_labels_inside(given: Any) -> dict[str, Any]:
    """By split: one frame, a training and a test frame, or a dict of frames."""
    if isinstance(given, Mapping):
        splits = {naming.split_of(str(key)): frame for key, frame in given.items()}
        is_bare = None not in splits and not any(map(naming.without_split, map(str, given)))
        return splits if is_bare and all(map(_is_frame, given.values())) else {}  # type: ignore[return-value]
    if isinstance(given, tuple | list) and len(given) == 2 and all(map(_is_frame, given)):
        first, second = ([*map(str, frame.columns)] for frame in given)
        is_alike = (
            first == second and len(first) > 1 and first[0] != "0" and given[0] is not given[1]
        )
        return {"train": given[0], "test": given[1]} if is_alike else {}
    return {"train": given} if _is_frame(given) else {}


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and len(getattr(value, "shape", ())) == 2


def _is_array(frame: Any) -> bool:
    """Whether a frame is all finite numbers or all text, which a model can take as they are."""
    array = np.asarray(frame)
    if array.dtype.kind == "O":
        return all(isinstance(item, str) for item in array.flat)
    return array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def _numbered(given: Any, frames: list[Any]) -> Any:
    """The same structure, with each frame of inputs moved to `frames`, and its number instead."""
    if _is_frame(given):
        frames.append(given)
        return np.full(len(given), len(frames) - 1)
    if isinstance(given, Mapping):
        is_pair = {key: isinstance(value, tuple) for key, value in given.items()}
        inputs = [key for key in given if is_pair[key] or str(key).lower().startswith("x_")]
        return {**given, **{key: _numbered(given[key], frames) for key in inputs}}
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        count = 2 if all(isinstance(item, tuple | list) for item in given) else 1
        return (*(_numbered(item, frames) for item in given[:count]), *given[count:])
    return given
