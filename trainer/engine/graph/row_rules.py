"""For each op, whether it keeps the rows of a batch apart, and where they are in its outputs.

Most rules name the axes of an op's inputs and outputs, as `einsum` does. An axis named None is one
along which the op works. An op with no rule is taken to mix rows.
"""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.engine.graph import known_sizes, op_types, strided_slices
from trainer.engine.graph.static_values import Unknown, dims_of, values_of


class RowAxis(NamedTuple):
    """An axis that runs through the batch `copies` times, with any number of entries for a row.

    Two views of a batch that are concatenated have two copies. A list's axes are its items'.
    """

    axis: int
    copies: int = 1


class Sizes(enum.Enum):
    """An input that only tells sizes, and so differs between a micro-batch and the global batch."""

    OF_OUTPUT = enum.auto()
    AS_TRACED = enum.auto()  # only a trace of the micro-batch can give it


class Counts(NamedTuple):
    """A constant vector whose entries at these positions count rows."""

    positions: Sequence[int]


Demand = RowAxis | Sizes | Counts | None  # None asks for the global batch's value


class Flow(NamedTuple):
    """What an op must be given to run on a micro-batch, and what it then gives."""

    inputs: Sequence[Demand]
    outputs: Sequence[RowAxis | None]
    reduction: str | None = None  # of its one output over the rows: "Sum", "Max" and so on


Names = Sequence[Hashable]


class _Axes(NamedTuple):
    inputs: Sequence[Names | Sizes]  # any further ones have no rows
    outputs: Sequence[Names]
    reduction: str | None = None


def flow(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    """Given the rows of one input. None if the op mixes them."""
    try:
        found = (
            _ALONG_ROWS[op.type](op, index, rows, batch_size) if op.type in _ALONG_ROWS else None
        )
        if not found and op.type in _AXES:
            found = _by_names(op, _AXES[op.type](op), index, rows)
    except Unknown:
        return None
    return found


def _by_names(op: tf.Operation, axes: _Axes, index: int, rows: RowAxis) -> Flow | None:
    own = axes.inputs[index] if index < len(axes.inputs) else ()
    name = None if isinstance(own, Sizes) or rows.axis >= len(own) else own[rows.axis]
    named = [each for each in (*axes.inputs, *axes.outputs) if not isinstance(each, Sizes)]
    if name is None or any(list(each).count(name) > 1 for each in named):
        return None

    def place(names: Names) -> RowAxis | None:
        return rows._replace(axis=names.index(name)) if name in names else None

    inputs: list[Demand] = [
        each if isinstance(each, Sizes) else place(each) for each in axes.inputs
    ]
    inputs += [None] * (len(op.inputs) - len(inputs))
    outputs = [*map(place, axes.outputs), *[None] * (len(op.outputs) - len(axes.outputs))]
    if any(outputs):
        return Flow(inputs, outputs)
    return Flow(inputs, outputs, axes.reduction) if axes.reduction else None


def _axes_of(tensor: tf.Tensor) -> list[Any]:
    return list(range(len(dims_of(tensor))))


def _named_axes(tensor: tf.Tensor, rank: int) -> list[int]:
    if None in (values := values_of(tensor)):
        raise Unknown
    return [axis % max(rank, 1) for axis in values]


def _but(axes: Sequence[Any], used: Sequence[int]) -> list[Any]:
    return [None if axis in used else axis for axis in axes]


def _broadcast(dims: Sequence[int | None], rank: int) -> list[Any]:
    return [None if size == 1 else axis for axis, size in enumerate(dims, rank - len(dims))]


def _elementwise(op: tf.Operation) -> _Axes:
    if len(op.inputs) == 1:  # which may be a list, or of unknown rank
        return _Axes([_ANY], [_ANY])
    out = _axes_of(op.outputs[0])
    numbers = (() if t.dtype == tf.resource else dims_of(t) for t in op.inputs)
    return _Axes([_broadcast(dims, len(out)) for dims in numbers], [out])


def _bias(op: tf.Operation) -> _Axes:
    axes = _axes_of(op.inputs[0])
    channel = 1 if op.get_attr("data_format") == b"NCHW" else axes[-1]
    if op.type == "BiasAddGrad":
        return _Axes([axes], [[channel]], "Sum")
    return _Axes([axes, [channel]], [axes])


def _select(op: tf.Operation) -> _Axes:
    return _Axes(list(map(_axes_of, op.inputs)), [_axes_of(op.outputs[0])])


def _batched(op: tf.Operation) -> _Axes:
    batched = op_types.BATCHED[op.type]
    inputs = [
        [0] if n in batched and dims_of(t)[:1] != [1] else () for n, t in enumerate(op.inputs)
    ]
    return _Axes(inputs, [[0]] * len(op.outputs))


def _on_last_axes(op: tf.Operation) -> _Axes:
    count, operands = op_types.ON_LAST_AXES[op.type]
    batches = [dims_of(tensor)[:-count] for tensor in op.inputs[:operands]]
    rank = max(map(len, batches))
    return _Axes([_broadcast(each, rank) for each in batches], [range(rank)] * len(op.outputs))


def _along(op: tf.Operation) -> _Axes:
    axes = _axes_of(op.inputs[0])
    return _Axes(
        [_but(axes, _named_axes(op.inputs[op_types.ALONG_AXES[op.type]], len(axes)))], [axes]
    )


def _reduction(op: tf.Operation) -> _Axes:
    axes = _axes_of(op.inputs[0])
    reduced = _named_axes(op.inputs[1], len(axes))
    keeps = not op.type.startswith("Arg") and op.get_attr("keep_dims")
    out = _but(axes, reduced) if keeps else [axis for axis in axes if axis not in reduced]
    is_exact = op.type != "Mean" or op.outputs[0].dtype.is_floating
    splits = op.type not in op_types.OTHER_REDUCTIONS and is_exact
    return _Axes([axes], [out], op.type if splits else None)


def _inserted(axes: Sequence[Any], position: int) -> list[Any]:
    position %= len(axes) + 1
    return [*axes[:position], None, *axes[position:]]


def _expand(op: tf.Operation) -> _Axes:
    axes = _axes_of(op.inputs[0])
    return _Axes([axes], [_inserted(axes, _named_axes(op.inputs[1], len(axes) + 1)[0])])


def _stack(op: tf.Operation) -> _Axes:
    """Pack, and OneHot, whose later inputs are scalars."""
    axes, count = _axes_of(op.inputs[0]), len(op.inputs) if op.type == "Pack" else 1
    return _Axes([axes] * count, [_inserted(axes, op.get_attr("axis"))])


def _squeeze(op: tf.Operation) -> _Axes:
    dims = dims_of(op.inputs[0])
    named = [op.get_attr("axis")] if op.type == "Unpack" else op.get_attr("squeeze_dims")
    if not named and None in dims:
        raise Unknown
    gone = [axis % len(dims) for axis in named] or [n for n, size in enumerate(dims) if size == 1]
    axes = range(len(dims))
    return _Axes([_but(axes, gone)], [[n for n in axes if n not in gone]] * len(op.outputs))


def _transpose(op: tf.Operation) -> _Axes:
    axes = _axes_of(op.inputs[0])
    return _Axes([axes], [_named_axes(op.inputs[1], len(axes))])


def _concat(op: tf.Operation) -> _Axes:
    axes = _axes_of(op.outputs[0])
    return _Axes([_but(axes, _named_axes(op.inputs[-1], len(axes)))] * (len(op.inputs) - 1), [axes])


def _split_operands(op: tf.Operation) -> tuple[int, int]:
    """The number of the input that is split, and the axis."""
    index, axis = (1, 0) if op.type == "Split" else (0, 2)
    return index, _named_axes(op.inputs[axis], len(dims_of(op.inputs[index])))[0]


def _split(op: tf.Operation) -> _Axes:
    index, axis = _split_operands(op)
    axes = _but(_axes_of(op.inputs[index]), [axis])
    return _Axes([*[()] * index, axes], [axes] * len(op.outputs))


def _pad(op: tf.Operation) -> _Axes:
    axes, amounts = _axes_of(op.inputs[0]), values_of(op.inputs[1])
    padded = [axis for axis in axes if amounts[2 * axis : 2 * axis + 2] != [0, 0]]
    return _Axes([_but(axes, padded)], [axes])


def _broadcast_to(op: tf.Operation) -> _Axes:
    out = _axes_of(op.outputs[0])
    return _Axes([_broadcast(dims_of(op.inputs[0]), len(out)), Sizes.OF_OUTPUT], [out])


def _gather(op: tf.Operation) -> _Axes:
    picks, batch = [("index", n) for n in _axes_of(op.inputs[1])], op.get_attr("batch_dims")
    if op.type == "ResourceGather":
        return _Axes([(), () if batch else picks], [picks])
    axes, batch = _axes_of(op.inputs[0]), batch + len(picks) * (batch < 0)
    (axis,) = _named_axes(op.inputs[2], len(axes))
    out = [*axes[:axis], *picks[batch:], *axes[axis + 1 :]]
    return _Axes([_but(axes, [axis]), [*axes[:batch], *picks[batch:]]], [out])


def _gather_nd(op: tf.Operation) -> _Axes:
    *places, depth = dims_of(op.inputs[1])
    if depth is None:
        raise Unknown
    axes, picks = _axes_of(op.inputs[0]), [("index", n) for n in range(len(places))]
    return _Axes([_but(axes, range(depth)), picks], [[*picks, *axes[depth:]]])


def _segment_sum(op: tf.Operation) -> _Axes:
    axes, ids = _axes_of(op.inputs[0]), _axes_of(op.inputs[1])
    return _Axes([axes, ids], [[None, *axes[len(ids) :]]], "Sum")


def _scatter(op: tf.Operation) -> _Axes:
    places = _axes_of(op.inputs[0])[:-1]
    return _Axes([places, places], [()], "Sum" if op.outputs[0].dtype != tf.bool else None)


def _bincount(op: tf.Operation) -> _Axes:
    values = _axes_of(op.inputs[0])
    weights = values if op.inputs[2].shape.num_elements() != 0 else ()
    if op.type == "Bincount":
        return _Axes([values, (), weights], [()], "Sum")
    is_sum = not op.get_attr("binary_output")
    return _Axes([values, (), weights], [values[:-1]], "Sum" if is_sum else None)


def _product(op: tf.Operation) -> _Axes:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    rank = len(dims_of(op.outputs[0])) - 2
    inputs = [
        [*_broadcast(dims_of(tensor)[:-2], rank), *(names[::-1] if op.get_attr(flag) else names)]
        for tensor, names, flag in zip(op.inputs, ("ik", "kj"), flags, strict=True)
    ]
    return _Axes(inputs, [[*range(rank), "i", "j"]], "Sum")


def _einsum(op: tf.Operation) -> _Axes:
    def names(term: str, tensor: tf.Tensor) -> list[Any]:
        dims, (first, _, last) = dims_of(tensor), term.partition("...")
        every = [*first, *range(len(first) + len(last) - len(dims), 0), *last]
        return [None if size == 1 else name for name, size in zip(every, dims, strict=True)]

    given, _, result = op.get_attr("equation").decode().partition("->")
    inputs = [names(*pair) for pair in zip(given.split(","), op.inputs, strict=True)]
    return _Axes(inputs, [names(result, op.outputs[0])], "Sum")


def _reverse_sequence(op: tf.Operation) -> _Axes:
    axes = _axes_of(op.inputs[0])
    return _Axes([_but(axes, [op.get_attr("seq_dim")]), [op.get_attr("batch_dim")]], [axes])


def _fused_norm(op: tf.Operation) -> _Axes:
    return _Axes([() if op.get_attr("is_training") else [0]], [[0]])


def _cudnn_rnn(op: tf.Operation) -> _Axes:
    state: Names = [None, 0]
    steps = [0] if op.type == "CudnnRNNV3" and not op.get_attr("time_major") else state
    cell = state if op.get_attr("rnn_mode") == b"lstm" else ()
    return _Axes([steps, state, cell, (), [0]][: len(op.inputs)], [steps, state, cell])


def _strided_slice(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    dims = dims_of(op.inputs[0])
    positions, out = strided_slices.axes(op, len(dims))
    if index or rows.axis not in out:
        return None
    entry, size = strided_slices.entry_at(op, positions[rows.axis]), dims[rows.axis]
    result = rows._replace(axis=out.index(rows.axis))
    if not entry or (not entry.begin and entry.end is None and entry.stride == 1):
        return Flow([rows, None, None, None], [result])
    if (
        size is None
        or entry.stride != 1
        or None in (*values_of(op.inputs[1]), *values_of(op.inputs[2]))
    ):
        return None
    start, stop, _ = entry.as_slice().indices(size)
    copies, counts = _copies_in(rows, size, start, stop - start), Counts([entry.position])
    return Flow([rows, counts, counts, None], [result._replace(copies=copies)]) if copies else None


def _strided_slice_gradient(op: tf.Operation, index: int, rows: RowAxis, _: int) -> Flow | None:
    positions, out = strided_slices.axes(op, len(dims_of(op.outputs[0])))
    if index != 4 or (axis := out[rows.axis]) is None:
        return None
    entry = strided_slices.entry_at(op, positions[axis])
    if entry and (entry.begin or entry.end is not None or entry.stride != 1):
        return None
    return Flow([Sizes.OF_OUTPUT, None, None, None, rows], [rows._replace(axis=axis)])


def _copies_in(rows: RowAxis, size: int, start: int, length: int | None) -> int:
    """How many whole copies of the batch a stretch of the axis has; 0 if it cuts through one."""
    each = size // rows.copies
    return 0 if not length or length < 0 or start % each or length % each else length // each


def _slice(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    if index:
        return None
    size, length = dims_of(op.inputs[0])[rows.axis], dims_of(op.outputs[0])[rows.axis]
    if size is not None and size == length:
        return Flow([rows, None, Sizes.OF_OUTPUT], [rows])
    if size is None or None in (begin := values_of(op.inputs[1])):
        return None
    copies = _copies_in(rows, size, begin[rows.axis], length)
    inputs: list[Demand] = [rows, Counts([rows.axis]), Sizes.OF_OUTPUT]
    return Flow(inputs, [rows._replace(copies=copies)]) if copies else None


def _split_rows(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    size = dims_of(op.inputs[index])[rows.axis]
    if (index, rows.axis) != _split_operands(op) or size is None:
        return None
    copies = [_copies_in(rows, size, 0, dims_of(each)[rows.axis]) for each in op.outputs]
    inputs = [None, rows] if op.type == "Split" else [rows, Counts(range(len(copies))), None]
    return Flow(inputs, [rows._replace(copies=n) for n in copies]) if all(copies) else None


def _concat_rows(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    *parts, axis = op.inputs
    size = dims_of(op.inputs[index])[rows.axis]
    if _named_axes(axis, len(dims_of(op.outputs[0]))) != [rows.axis] or size is None:
        return None
    copies = [_copies_in(rows, size, 0, dims_of(each)[rows.axis]) for each in parts]
    inputs = [rows._replace(copies=count) for count in copies]
    return Flow([*inputs, None], [rows._replace(copies=sum(copies))]) if all(copies) else None


def _tile(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    times = None if index else values_of(op.inputs[1])[rows.axis]
    return Flow([rows, None], [rows._replace(copies=rows.copies * times)]) if times else None


def _space_and_batch(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    """A dilated convolution puts its phases one after the other, as copies of the batch."""
    if index or rows.axis or None in (block := values_of(op.inputs[1])):
        return None
    phases, is_spread = math.prod(block), op.type == "SpaceToBatchND"
    copies, rest = (rows.copies * phases, 0) if is_spread else divmod(rows.copies, phases)
    return None if rest else Flow([rows, None, None], [RowAxis(0, copies)])


def _reshape(op: tf.Operation, index: int, rows: RowAxis, batch_size: int) -> Flow | None:
    """The rows stay apart if one axis of the result covers all of them."""
    old, new = dims_of(op.inputs[0]), dims_of(op.outputs[0])
    if index or None in old[: rows.axis]:
        return None
    if new.count(None) > 1 and op.type == "Reshape" and op.inputs[1].shape == [len(new)]:
        new = [a or b for a, b in zip(new, known_sizes.of(op.inputs[1]), strict=True)]
    copies = math.prod(filter(None, old[: rows.axis])) * rows.copies
    each = (old[rows.axis] or 0) // (rows.copies * batch_size) or 1
    of_row = each * math.prod(filter(None, old[rows.axis + 1 :]))  # it divides a row's size
    for axis, size in enumerate(new):
        later = new[axis + 1 :]
        if size is None:
            covers = None not in later and of_row % math.prod(filter(None, later)) == 0
        else:
            covers = size > 0 and size % (copies * batch_size) == 0
        if covers:
            return Flow([rows, Sizes.OF_OUTPUT], [RowAxis(axis, copies)])
        if not size or copies % size:
            return None
        copies //= size
    return None


_ANY = range(32)  # the axes of a tensor or of a list's items, however many
_STACKED = [None, *_ANY]
_TRACED = Sizes.AS_TRACED
_OF_LISTS = {
    "TensorListFromTensor": _Axes([_STACKED, _TRACED], [_ANY]),
    "TensorListGetItem": _Axes([_ANY, (), _TRACED], [_ANY]),
    "TensorListPopBack": _Axes([_ANY, _TRACED], [_ANY, _ANY]),
    "TensorListPushBack": _Axes([_ANY, _ANY], [_ANY]),
    "TensorListSetItem": _Axes([_ANY, (), _ANY], [_ANY]),
    "TensorListStack": _Axes([_ANY, _TRACED], [_STACKED]),
}
_AXES: dict[str, Callable[[tf.Operation], _Axes]] = {
    **dict.fromkeys(op_types.ELEMENTWISE, _elementwise),
    **dict.fromkeys(op_types.BATCHED, _batched),
    **dict.fromkeys(op_types.ON_LAST_AXES, _on_last_axes),
    **dict.fromkeys(op_types.ALONG_AXES, _along),
    **dict.fromkeys((*op_types.SUMS, *op_types.EXTREMES, *op_types.OTHER_REDUCTIONS), _reduction),
    **dict.fromkeys(
        op_types.INPUT_GRADIENTS,
        lambda op: _Axes([Sizes.OF_OUTPUT, *[()] * (len(op.inputs) - 2), [0]], [[0]]),
    ),
    **dict.fromkeys(op_types.FILTER_GRADIENTS, lambda op: _Axes([[0], (), [0]], [()], "Sum")),
    **dict.fromkeys(_OF_LISTS, lambda op: _OF_LISTS[op.type]),
    **dict.fromkeys(("BatchMatMulV2", "BatchMatMulV3", "MatMul"), _product),
    **dict.fromkeys(("BiasAdd", "BiasAddGrad"), _bias),
    **dict.fromkeys(("Bincount", "DenseBincount"), _bincount),
    **dict.fromkeys(("CudnnRNN", "CudnnRNNV3"), _cudnn_rnn),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(("MirrorPad", "Pad", "PadV2"), _pad),
    **dict.fromkeys(("OneHot", "Pack"), _stack),
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("Squeeze", "Unpack"), _squeeze),
    "Bitcast": lambda op: _Axes([_axes_of(op.inputs[0])], [_axes_of(op.outputs[0])]),
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "ExpandDims": _expand,
    "FusedBatchNormV3": _fused_norm,
    "GatherNd": _gather_nd,
    "L2Loss": lambda op: _Axes([_ANY], [()], "Sum"),
    "ReverseSequence": _reverse_sequence,
    "ScatterNd": _scatter,
    "Select": _select,
    "Transpose": _transpose,
    "UnsortedSegmentSum": _segment_sum,
}
# These can also work along the rows, where they move whole copies of the batch.
_ALONG_ROWS: dict[str, Callable[[tf.Operation, int, RowAxis, int], Flow | None]] = {
    "BatchToSpaceND": _space_and_batch,
    "ConcatV2": _concat_rows,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToBatchND": _space_and_batch,
    "Split": _split_rows,
    "SplitV": _split_rows,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "Tile": _tile,
}
