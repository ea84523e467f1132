"""Decides which axes of a mesh split which axes of each weight. No choice changes a result."""

import math
from collections.abc import Mapping, Sequence

from trainer.base import patterns
from trainer.base.errors import UsageError, suggest
from trainer.config import mesh as flags
from trainer.config.mesh import FSDP, MODEL, Axes
from trainer.spmd.stablehlo import Shape

# The axis that `model` splits, by the end of a weight's path. The first of a pair of products is
# split by its outputs and the second by its inputs, so that one sum serves both.
_BY_NAME = {
    **dict.fromkeys(("query/kernel", "key/kernel", "value/kernel"), 1),  # Keras's attention
    **dict.fromkeys(("query/bias", "key/bias", "value/bias", "attention_output/kernel"), 0),
    **dict.fromkeys(("qkv", "up"), 1),  # `gpt`
    **dict.fromkeys(("projection", "down"), 0),
    **dict.fromkeys(("[qkv]_proj/kernel", "gate_proj/kernel", "up_proj/kernel"), 1),  # the Hub's
    **dict.fromkeys(("attn_c_attn/kernel", "mlp_c_fc/kernel"), 1),
    **dict.fromkeys(("o_proj/kernel", "down_proj/kernel", "*_c_proj/kernel"), 0),
    "positions/embeddings": None,
    "embeddings": 0,
}
_SMALLEST_SPLIT = 1 << 16  # elements of a vector that `fsdp` splits


def choose(
    shapes: Mapping[str, Shape], sizes: Mapping[str, int], rules: Sequence[str]
) -> dict[str, Axes]:
    """For weights by their paths, in the model's order. `rules` are those of --layout."""
    found = {
        path: _default(shapes[path], axis, sizes)
        for path, axis in _model_axes(shapes, sizes).items()
    }
    taken: set[str] = set()
    for rule in map(flags.rule, rules):
        matched = [path for path in shapes if patterns.matches_within(rule.pattern, path)]
        if not set(matched) - taken:
            hint = suggest(rule.pattern, shapes, most=100)
            why = "earlier rules already match all that it does. Put it first, or drop it."
            raise UsageError(
                f"--layout: {rule.pattern!r} "
                + (f"is idle: {why}" if matched else f"matches no weight. {hint}")
            )
        for path in (path for path in matched if path not in taken):
            _check(rule, path, shapes[path], sizes)
            found[path] = tuple(tuple(n for n in names if sizes[n] > 1) for names in rule.axes)
        taken.update(matched)
    return found


def _model_axes(shapes: Mapping[str, Shape], sizes: Mapping[str, int]) -> dict[str, int | None]:
    """Any other kernel is split by its outputs, unless the one before it was and it takes those."""
    found: dict[str, int | None] = {}
    split_outputs, parts = 0, sizes[MODEL]
    for path, shape in shapes.items():
        known = [
            axis for name, axis in _BY_NAME.items() if patterns.matches(f"*/{name}", f"/{path}")
        ]
        kernel, axis = path.removesuffix("bias") + "kernel", None
        if known:
            axis, split_outputs = known[0], 0
        elif path.endswith("/kernel") and len(shape) > 1:
            axis = len(shape) - (2 if shape[-2] == split_outputs else 1)
            split_outputs = shape[-1] if axis == len(shape) - 1 and not shape[-1] % parts else 0
        elif kernel in found and found[kernel] == len(shapes[kernel]) - 1:
            axis = len(shape) - 1
        if axis is not None and (
            axis not in range(len(shape)) or shape[axis] % parts
        ):  # any other will do
            even = [n for n, size in enumerate(shape) if not size % parts and len(shape) > 1]
            axis = max(even, key=shape.__getitem__, default=None)
        found[path] = axis if parts > 1 else None
    return found


def _default(shape: Shape, of_model: int | None, sizes: Mapping[str, int]) -> Axes:
    """`fsdp` takes the longest axis that is left and that it divides."""
    axes = [(MODEL,) if number == of_model else () for number in range(len(shape))]
    lengths = [size // sizes[MODEL] if own else size for size, own in zip(shape, axes, strict=True)]
    even = [number for number, length in enumerate(lengths) if length and not length % sizes[FSDP]]
    if even and sizes[FSDP] > 1 and (len(shape) > 1 or shape[0] >= _SMALLEST_SPLIT):
        chosen = max(even, key=lambda number: (not axes[number], lengths[number]))
        return tuple((*own, FSDP) if number == chosen else own for number, own in enumerate(axes))
    return tuple(axes)


def _check(rule: flags.Rule, path: str, shape: Shape, sizes: Mapping[str, int]) -> None:
    told = f"--layout: {rule.pattern}={flags.spelled(rule.axes)}"
    if len(rule.axes) != len(shape) and any(rule.axes):
        raise UsageError(
            f"{told} matches {path}, of shape {shape}. Give an entry for each of its axes, or "
            "narrow the pattern."
        )
    for size, names in zip(shape, rule.axes, strict=False):
        if size % (parts := math.prod(sizes[name] for name in names)):
            raise UsageError(
                f"{told} would split {size} values of {path} into {parts} parts. Split an axis "
                "that they divide, or change --mesh."
            )
