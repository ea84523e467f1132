"""Lists, ragged and sparse tensors and uncut batches, as flat dicts of arrays of rows.

The keys say how to put them together again, which is done just before a task's hooks see them.

    item__N              the Nth of a list or tuple
    NAME__ragged_N       padded values, and then the lengths along each ragged axis
    NAME__sparseSIZES_N  each row's padded indices and values, their number, and its shape
    NAME__whole          one row, which is the array of a whole batch

NAME is `tensor__0` where there is no dict or list. Only the tensors' functions need TensorFlow.
"""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_ITEM, _SOLE, _WHOLE = "item__", "tensor__0", "__whole"
_PART = re.compile(r"(.+)__(ragged|sparse(?:x\d*)*)_(\d+)")


@dataclass(frozen=True)
class Parts:
    """A ragged or a sparse tensor."""

    form: str
    arrays: list[Any]


def by_position(arrays: Any) -> Any:
    """A list or a tuple as a dict. Anything else is unchanged."""
    if not isinstance(arrays, list | tuple):
        return arrays
    return {f"{_ITEM}{number}": each for number, each in enumerate(arrays)}


def with_parts_apart(arrays: Any) -> Any:
    """`arrays` is an array, `Parts`, a flat dict of either, or None."""
    if not isinstance(arrays, Mapping | Parts):
        return arrays
    flat: dict[str, Any] = {}
    for name, value in (arrays if isinstance(arrays, Mapping) else {_SOLE: arrays}).items():
        if isinstance(value, Parts):
            flat |= {f"{name}__{value.form}_{n}": part for n, part in enumerate(value.arrays)}
        else:
            flat[name] = value
    return flat


def as_one_row(arrays: Any) -> Any:
    if arrays is None:
        return None
    named = arrays if isinstance(arrays, Mapping) else {_SOLE: arrays}
    return {name + _WHOLE: array[None] for name, array in named.items()}


def is_one_row(arrays: Any) -> bool:
    return isinstance(arrays, Mapping) and all(name.endswith(_WHOLE) for name in arrays)


def has_parts(arrays: Any) -> bool:
    names = arrays if isinstance(arrays, Mapping) else ()
    return any(_PART.fullmatch(name.removesuffix(_WHOLE)) for name in names)


def nested(flat: Any) -> Any:
    """Tensors as the user gave them. A list comes back as a tuple, as it does under `fit`."""
    return _nested(flat, lambda tensor: tensor[0], _joined)


def nested_shapes(flat: Any) -> Any:
    """The same for the shapes of one example."""
    return _nested(flat, lambda shape: shape[1:], _shape_of)


def nested_types(flat: Any) -> Any:
    return _nested(flat, lambda name: name, lambda form, names: names[form != "ragged"])


def key_at(path: Sequence[Any]) -> str:
    """The flat key of a plain array at this path in what `nested` gives; empty for the only one."""
    return "/".join(f"{_ITEM}{step}" if isinstance(step, int) else str(step) for step in path)


def parts_of(tensor: Any, declared: Any) -> tuple[str, list[Any]]:
    """The form and the tensors of `Parts`, for an eager tensor whose static shape is `declared`."""
    import tensorflow as tf

    def padded(rows: Any) -> Any:
        """To powers of two, so that few traces serve all batches."""
        if not isinstance(rows, tf.RaggedTensor):
            return rows
        sizes = rows.bounding_shape().numpy().tolist()
        for axis in range(1, rows.ragged_rank + 1):
            sizes[axis] = 1 << max(sizes[axis] - 1, 0).bit_length()
        return rows.to_tensor(shape=sizes)

    if isinstance(tensor, tf.RaggedTensor):
        lengths = (tensor.row_lengths(axis) for axis in range(1, tensor.ragged_rank + 1))
        return "ragged", [padded(tensor), *(tf.cast(padded(own), tf.int64) for own in lengths)]
    tensor = tf.sparse.reorder(tensor)
    rows, count = tensor.indices[:, 0], tensor.dense_shape[0]
    indices, values = (
        tf.RaggedTensor.from_value_rowids(each, rows, count)
        for each in (tensor.indices[:, 1:], tensor.values)
    )
    sizes = tf.tile(tensor.dense_shape[None, 1:], [count, 1])
    static = "".join(f"x{size or ''}" for size in declared.with_rank(tensor.shape.rank)[1:])
    return f"sparse{static}", [padded(indices), padded(values), values.row_lengths(), sizes]


def _nested(flat: Any, of_row: Callable[[Any], Any], join: Callable[[str, list[Any]], Any]) -> Any:
    if not isinstance(flat, Mapping):
        return flat
    if is_one_row(flat):
        flat = {name.removesuffix(_WHOLE): of_row(value) for name, value in flat.items()}
    found, parts = {}, collections.defaultdict[tuple[str, str], dict[int, Any]](dict)
    for name, value in flat.items():
        if match := _PART.fullmatch(name):
            parts[match[1], match[2]][int(match[3])] = value
        else:
            found[name] = value
    for (name, form), own in parts.items():
        found[name] = join(form, [own[number] for number in sorted(own)])
    items = [f"{_ITEM}{number}" for number in range(len(found))]
    if found.keys() == set(items):
        return tuple(found[name] for name in items)
    return found.get(_SOLE, found)


def _sizes_in(form: str) -> list[int | None]:
    return [int(size) if size else None for size in form.split("x")[1:]]


def _shape_of(form: str, shapes: list[Any]) -> tuple[int | None, ...]:
    if form != "ragged":
        return tuple(_sizes_in(form))
    return (*[None] * len(shapes[1:]), *shapes[0][len(shapes[1:]) :])


def _joined(form: str, parts: list[Any]) -> Any:
    import tensorflow as tf

    if form == "ragged":
        # `RaggedTensor.from_tensor` takes wrong values if the padding exceeds the longest row.
        values, lengths, is_real = parts[0], list[Any](), None
        for axis, own in enumerate(parts[1:], 1):
            lengths.append(own if is_real is None else tf.gather_nd(own, is_real))
            is_real = tf.where(tf.sequence_mask(own, tf.shape(values)[axis]))
        flat = tf.gather_nd(values, is_real)
        return tf.RaggedTensor.from_nested_row_lengths(flat, lengths, validate=False)
    indices, values, counts, sizes = parts
    places = tf.where(tf.sequence_mask(counts, tf.shape(values)[1]))
    shape = [
        tf.cast(sizes[0, axis] if size is None else size, tf.int64)
        for axis, size in enumerate(_sizes_in(form))
    ]
    rows = tf.cast(counts.shape[0] or tf.shape(counts)[0], tf.int64)
    every = tf.concat([places[:, :1], tf.cast(tf.gather_nd(indices, places), tf.int64)], 1)
    return tf.SparseTensor(every, tf.gather_nd(values, places), tf.stack([rows, *shape]))
