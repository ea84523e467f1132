"""Reads the vectors and bit masks of a StridedSlice, which is how `x[1:, None, ...]` is traced."""

from typing import Any, NamedTuple

import tensorflow as tf

from trainer.engine.graph.static_values import Unknown, dims_of, values_of


class Entry(NamedTuple):
    """What a StridedSlice does with one axis. A bound that is left open is None."""

    position: int  # in the op's vectors
    begin: Any
    end: Any
    stride: Any
    drops: bool

    def as_slice(self) -> slice:
        return slice(self.begin, self.end, self.stride)


def axes(op: tf.Operation, rank: int) -> tuple[list[int | None], list[int | None]]:
    """For each axis of the input its position in the op's vectors, and the output's axes."""
    (count,) = dims_of(op.inputs[1])
    if count is None:
        raise Unknown
    new, dropped, rest = (op.get_attr(f"{n}_mask") for n in ("new_axis", "shrink_axis", "ellipsis"))
    skipped = rank - sum(not (new | rest) >> n & 1 for n in range(count))
    positions: list[int | None] = []
    out: list[int | None] = []
    for position in range(count):
        if rest >> position & 1:
            out += range(len(positions), len(positions) + skipped)
            positions += [None] * skipped
        elif new >> position & 1:
            out.append(None)
        else:
            out += [] if dropped >> position & 1 else [len(positions)]
            positions.append(position)
    out += range(len(positions), rank)
    return positions + [None] * (rank - len(positions)), out


def entry_at(op: tf.Operation, position: int | None) -> Entry | None:
    if position is None:
        return None
    drops = bool(op.get_attr("shrink_axis_mask") >> position & 1)

    def value(index: int, mask: str = "") -> int | None:
        if mask and op.get_attr(mask) >> position & 1 and not drops:
            return None
        if (found := values_of(op.inputs[index])[position]) is None:
            raise Unknown
        return found

    return Entry(position, value(1, "begin_mask"), value(2, "end_mask"), value(3), drops)


def picked(op: tf.Operation) -> list[int] | None:
    """The entries of a vector that this StridedSlice takes."""
    try:
        (position,), _ = axes(op, 1)
        entry, size = entry_at(op, position), dims_of(op.inputs[0])[0]
        if not entry or size is None:
            return None
        places = range(size)
        return [places[entry.begin]] if entry.drops else list(places[entry.as_slice()])
    except (Unknown, ValueError):
        return None
