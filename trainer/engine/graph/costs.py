"""Estimates what each op of a traced forward pass costs, with its part of the backward pass."""

import math
import re
from collections.abc import Container, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import scopes
from trainer.engine.model import recomputation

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
_PRODUCT = re.compile(
    r"(Batch)?MatMul|Einsum|Conv(\dD|$)|DepthwiseConv2dNative|CudnnRNN(Backprop)?(V\d)?$"
)
Shape = Sequence[int]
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
    shapes = ([_sizes(tensor) for tensor in each] for each in (op.inputs, op.outputs))
    if is_product(op.type) and op.inputs[0].shape.rank:
        return multiply_adds(op.node_def, *shapes)
    if op.type.endswith("While"):  # a recurrent layer multiplies by each matrix in every turn
        turns = tf.get_static_value(op.inputs[1])
        matrices = [t for t in op.inputs if t.dtype.is_floating and t.shape.rank == 2]
        rows = min((t.shape[0] or 1 for t in matrices), default=1)
        return max(int(turns or 1), 1) * rows * sum(map(_size, matrices))
    return _size(op.outputs[0]) * _PASS_OVER_MEMORY


def is_product(op_type: str) -> bool:
    """Whether it multiplies matrices or convolves, forwards or backwards."""
    return bool(_PRODUCT.match(op_type))


def multiply_adds(node: Any, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
    """Of such an op, from its `NodeDef` and its shapes."""
    if "MatMul" in node.op:
        is_turned = any(key in node.attr and node.attr[key].b for key in ("transpose_a", "adj_x"))
        return math.prod(outputs[0]) * inputs[0][-2 if is_turned else -1]
    if node.op == "Einsum":
        return math.prod(outputs[0]) * _summed_over(node.attr["equation"].s.decode(), inputs)
    if node.op.startswith("Cudnn"):  # each row of each turn meets every parameter
        return math.prod([*inputs[0][:2], *inputs[3]]) * (2 if "Backprop" in node.op else 1)
    kernel = outputs[0] if "Filter" in node.op else inputs[1]
    result = inputs[2] if "Backprop" in node.op else outputs[0]
    filters = math.prod(kernel[-2 if "Depthwise" in node.op else -1 :])
    return math.prod(result) * math.prod(kernel) // filters


def _summed_over(equation: str, inputs: Sequence[Shape]) -> int:
    operands, _, result = equation.partition("->")
    sizes: dict[str, int] = {}
    for letters, shape in zip(operands.split(","), inputs, strict=True):
        first, _, last = letters.partition("...")
        sizes |= dict(zip(first, shape, strict=False))
        sizes |= dict(zip(last[::-1], shape[::-1], strict=False))
    return math.prod(size for letter, size in sizes.items() if letter not in result)


def _sizes(tensor: tf.Tensor) -> list[int]:
    return [size or 1 for size in tensor.shape] if tensor.shape.rank else []


def _size(tensor: tf.Tensor) -> int:
    return math.prod(_sizes(tensor))
