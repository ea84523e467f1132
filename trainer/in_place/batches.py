"""A user's batch as plain arrays, and which trace serves a batch of its shapes."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.assembly.variants import MOST_TRACES, Signature
from trainer.data import Examples


class Batch(NamedTuple):
    examples: Examples
    # For a model's `train_step`, the batch's structure. Its tensors are then the `inputs`.
    structure: Any = None
    is_whole: bool = False  # whether it is one row, which holds a batch that is not to be cut

    @property
    def rows(self) -> int:
        return len(self.examples.arrays()[0])

    @property
    def signature(self) -> Signature:
        return Signature.of(self.examples, (self.structure, self.is_whole))

    def as_one_row(self) -> "Batch":
        if self.is_whole:
            return self
        return self._replace(examples=self.examples.map(lambda a: a[None]), is_whole=True)

    def pack(self, inputs: dict[str, tf.Tensor]) -> Any:
        """The user's structure, around the tensors of a batch like this one."""
        tensors = (inputs[key][0] if self.is_whole else inputs[key] for key in sorted(inputs))
        leaves = tf.nest.flatten(self.structure, expand_composites=True)
        filled = [None if leaf is None else next(tensors) for leaf in leaves]
        return tf.nest.pack_sequence_as(self.structure, filled, expand_composites=True)


def flattened(data: Any) -> Batch:
    """It is one row if it is ragged or sparse, or if its arrays differ in length, as graphs do."""
    structure = tf.nest.map_structure(_kind, data)
    leaves = tf.nest.flatten(data, expand_composites=True)
    arrays = {f"{n:04d}": _array(leaf) for n, leaf in enumerate(leaves) if leaf is not None}
    batch = Batch(Examples(arrays), structure)
    is_dense = not any(isinstance(kind, tf.TypeSpec) for kind in tf.nest.flatten(structure))
    lengths = {array.shape[:1] for array in arrays.values()}
    return batch if is_dense and len(lengths) == 1 and lengths != {()} else batch.as_one_row()


def to_trace(batch: Batch, traced: Collection[Signature]) -> tuple[Batch, Signature]:
    """The signature that is to serve a batch, and the batch in the form which that takes.

    Once even the number of rows keeps changing, a batch is one row, so that one trace serves all.
    """
    for form in (batch, batch.as_one_row()) if batch.structure is not None else (batch,):
        if found := form.signature.served_by(traced):
            return form, found
    if len(traced) >= 2 * MOST_TRACES and batch.structure is not None:
        batch = batch.as_one_row()
    return batch, batch.signature.to_trace(traced)


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensorSpec(
            [None, *leaf.shape[1:]], leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype
        )
    if isinstance(leaf, tf.SparseTensor):
        return tf.SparseTensorSpec([*[None] * (leaf.shape.rank - 1), leaf.shape[-1]], leaf.dtype)
    return None if leaf is None else "array"


def _array(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(object) if array.dtype.kind in "SU" else array
