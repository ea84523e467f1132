"""Estimates what each op of a traced forward pass costs, with its part of the backward pass."""

import math
import re
from collections.abc import Container

import tensorflow as tf

from trainer.base import scopes
from trainer.engine import recomputation

# An op that only passes over its output takes about as long as this many multiply-adds a value.
_PASS_OVER_MEMORY = 16
_FREE = (
    "Const",
    "ExpandDims",
    "Identity",
    "IdentityN",
    "Placeholder",
    "Reshape",
    "Shape",
    "Squeeze",
)
_OF_BACKWARD = re.compile(r"^backward(_\d+)?/(recompute(_\d+)?/)?")
_SUFFIX = re.compile(r"(_grad)?(_\d+)?$")


def is_backward(op: tf.Operation) -> bool:
    return scopes.origin(op.name).phase == "backward"


def served_by(op: tf.Operation, forward: Container[str]) -> str | None:
    """The name of the forward op whose gradient this backward op takes, or which it recomputes."""
    name = _OF_BACKWARD.sub("", op.name)
    while name:
        for candidate in (name, _SUFFIX.sub("", name)):
            if candidate in forward:
                return candidate
        name = name.rpartition("/")[0]
    return None


def of_forward_ops(graph: tf.Graph) -> dict[tf.Operation, float]:
    """In multiply-adds, in the order of the forward pass. A gradient costs twice its op."""
    ops = graph.get_operations()
    forward = {op.name: op for op in ops if not is_backward(op)}
    passes: dict[str | None, set[bool]] = {}
    for op in filter(is_backward, ops):
        is_copy = op.name.startswith(recomputation.SCOPE)
        passes.setdefault(served_by(op, forward), set()).add(is_copy)
    return {
        op: _cost(op) * (1 + sum(1 if is_copy else 2 for is_copy in passes.get(name, ())))
        for name, op in forward.items()
    }


def _cost(op: tf.Operation) -> float:
    if op.type in _FREE or not op.outputs:
        return 0
    made = _size(op.outputs[0])
    if "MatMul" in op.type and op.inputs[0].shape.rank and op.type != "SparseTensorDenseMatMul":
        is_turned = any(op.node_def.attr[key].b for key in ("transpose_a", "adj_x"))
        return made * (op.inputs[0].shape[-2 if is_turned else -1] or 1)
    if op.type == "Einsum":
        return made * _summed_over(op)
    if re.match(r"Conv\dD(BackpropInput(V2)?)?$|DepthwiseConv2dNative$", op.type):
        wide = op.inputs[2] if "Backprop" in op.type else op.outputs[0]  # has the filters' axis
        return _size(wide) * _size(op.inputs[1]) / (wide.shape[-1] or 1)
    if op.type.endswith("While"):  # a recurrent layer multiplies by each matrix in every turn
        turns = tf.get_static_value(op.inputs[1])
        matrices = [t for t in op.inputs if t.dtype.is_floating and t.shape.rank == 2]
        rows = min((t.shape[0] or 1 for t in matrices), default=1)
        return max(int(turns or 1), 1) * rows * sum(map(_size, matrices))
    return made * _PASS_OVER_MEMORY


def _summed_over(einsum: tf.Operation) -> int:
    operands, _, result = einsum.get_attr("equation").decode().partition("->")
    sizes: dict[str, int | None] = {}
    for letters, tensor in zip(operands.split(","), einsum.inputs, strict=True):
        first, _, last = letters.partition("...")
        shape = tensor.shape.as_list() if tensor.shape.rank else []
        sizes |= dict(zip(first, shape, strict=False))
        sizes |= dict(zip(last[::-1], shape[::-1], strict=False))
    return math.prod(size or 1 for letter, size in sizes.items() if letter not in result)


def _size(tensor: tf.Tensor) -> int:
    return math.prod(size or 1 for size in tensor.shape) if tensor.shape.rank else 1
