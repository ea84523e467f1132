"""Reads, from traces of two sizes, how a pass's results depend on the size of its batch."""

import math
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from trainer.engine.graph import op_types
from trainer.engine.graph.row_split import RowSplit

_ANY = math.inf  # the factor of a zero


class Dependence:
    """Its methods take a tensor of the partition's global trace, and its twin in the other one."""

    def __init__(self, row_split: RowSplit) -> None:
        self._row_split, self._layouts = row_split, row_split.layouts
        self._share = self._layouts.rows / self._layouts.batch_size
        self._known: dict[str, float | None] = {}

    def is_by_row(self, whole: tf.Tensor, own: tf.Tensor) -> bool:
        """Whether each row of it is the same in any batch."""
        rows = self._row_split.layout(whole).rows
        return self._row_split.is_traced(whole, rows, own)

    def is_sum(self, whole: tf.Tensor, own: tf.Tensor) -> bool:
        return self._has_factor(whole, own, 1)

    def is_mean(self, whole: tf.Tensor, own: tf.Tensor) -> bool:
        """Over the rows; or the same for any rows."""
        return self._has_factor(whole, own, self._share)

    def take_for_means(self, tensors: Iterable[tf.Tensor]) -> None:
        """As the caller will scale them."""
        self._known = {tensor.name: self._share for tensor in tensors}

    def _has_factor(self, whole: tf.Tensor, own: tf.Tensor, wanted: float) -> bool:
        found = self._factor(whole, own)
        return found is not None and (found == _ANY or math.isclose(found, wanted, rel_tol=1e-5))

    def _factor(self, whole: tf.Tensor, own: tf.Tensor) -> float | None:
        """The number by which the batches' values must be multiplied to add up to the whole's."""
        if whole.name not in self._known:
            self._known[whole.name] = self._found(whole, own)
        return self._known[whole.name]

    def _found(self, whole: tf.Tensor, own: tf.Tensor) -> float | None:
        op, layout = whole.op, self._row_split.layout(whole)
        if not layout.is_sum:
            if layout.rows:  # which the caller adds up
                return 1 if self.is_by_row(whole, own) else None
            value = tf.get_static_value(whole)
            if value is not None and not np.any(value):
                return _ANY
            ratio = self._ratio(whole, own)
            return ratio and ratio * self._share
        if not self._layouts.twin(op, [None] * len(op.outputs)) or own.name != whole.name:
            return None
        pairs = list(zip(op.inputs, own.op.inputs, strict=True))
        if not (terms := self._layouts.linear_in.get(op)):
            demands = self._layouts.flows[op].inputs if op in self._layouts.flows else None
            checks = zip(pairs, demands or (), strict=False)
            if not demands or not all(self._row_split.is_traced(a, d, b) for (a, b), d in checks):  # type: ignore[arg-type]
                return None
            return self._share if op.type == "Mean" else 1
        factors = [self._factor(*pairs[n]) for n in terms]
        ratios = [self._ratio(*pair) for n, pair in enumerate(pairs) if n not in terms]
        if None in factors or None in ratios:
            return None
        first, *others = (each for each in factors if each and each != _ANY)
        ratio = math.prod(filter(None, ratios))
        is_scaled = op.type in (*op_types.PRODUCTS, "DivNoNan", "MulNoNan", "RealDiv")
        if not all(math.isclose(first, each, rel_tol=1e-5) for each in others):
            return None
        if ratio != 1 and not is_scaled:
            return None
        return first / ratio if "Div" in op.type else first * ratio

    def _ratio(self, whole: tf.Tensor, own: tf.Tensor) -> float | None:
        """Of two values that depend on no data."""
        if self._row_split.is_traced(whole, None, own):
            return 1
        if whole.op.type == own.op.type in ("Cast", "Identity", "Reshape"):
            return self._ratio(whole.op.inputs[0], own.op.inputs[0])
        if whole.op.type == own.op.type == "Prod":  # of a shape, as Keras counts its values
            values = [tf.get_static_value(each.op.inputs[0]) for each in (whole, own)]
        else:
            values = [tf.get_static_value(each) for each in (whole, own)]
            values = [each if np.size(each) == 1 else None for each in values]
        if any(each is None or not np.all(each) for each in values):
            return None
        return float(np.prod(values[0], dtype=np.float64) / np.prod(values[1], dtype=np.float64))
