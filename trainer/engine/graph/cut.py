"""Cuts a model's layers, in the order in which they run, into stages and those into blocks.

A stage has a device of its own. A block is some consecutive layers that are one program each way.
Under `sharded`, a device has the weights of about one block at a time.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import scopes
from trainer.base.errors import UsageError
from trainer.engine.graph import costs
from trainer.engine.model.network import Network

# A block has about this share of the weights, unless that is too little to be worth a program.
_BLOCKS, SMALLEST_BLOCK_BYTES = 16, 1 << 20
# Between GPUs, summing this many bytes takes far longer than the launch of one more program.
_OVERLAPPED_BLOCKS, SMALLEST_OVERLAPPED_BYTES = 8, 16 << 20
OF_WEIGHTS_ALONE = ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze", "Transpose")


@dataclass
class Work:
    """An op of a forward pass, or all those of a layer that is not cut."""

    layer: str
    cost: float = 0
    weights: dict[str, int] = field(default_factory=dict)  # the bytes of those that it uses first

    @property
    def bytes(self) -> int:
        return sum(self.weights.values())


class Stage(NamedTuple):
    layers: tuple[str, ...]
    cost: float  # its share of the whole
    weight_bytes: int

    @property
    def in_words(self) -> str:
        return " to ".join(dict.fromkeys([self.layers[0], self.layers[-1]]))


@dataclass(frozen=True)
class Cut:
    stages: tuple[Stage, ...]
    stage_of_block: tuple[int, ...]
    block_of_layer: Mapping[str, int]  # by its path in op names
    block_of_weight: Mapping[str, int]
    is_of_backward_pass: bool = False  # alone, so that the forward pass stays in one piece

    def stage_of(self, weight: str) -> int:
        return self.stage_of_block[self.block_of_weight.get(weight, 0)]

    def devices(self, stages: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The device of each layer and of each weight, given that of each stage."""
        by_block = [stages[stage] for stage in self.stage_of_block]
        layers = {layer: by_block[block] for layer, block in self.block_of_layer.items()}
        return layers, {path: by_block[block] for path, block in self.block_of_weight.items()}

    def block_of(self, op: tf.Operation) -> int | None:
        """That of its layer, if the layer is within one block."""
        prefixes = _prefixes(scopes.origin(op.name).layer or "")
        return next((self.block_of_layer[p] for p in prefixes if p in self.block_of_layer), None)


def weight_arguments(traced: Any) -> dict[str, str]:
    """The path of each weight by the name of its tensor. They are a trace's first arguments."""
    first = traced.structured_input_signature[0][0]
    names = (tensor.name for tensor in traced.graph.inputs)
    return dict(zip(names, sorted(getattr(first, "weights", first)), strict=False))


def into_stages(
    network: Network, work: Sequence[Work], stages: int, starts: Sequence[str] = ()
) -> Cut:
    """`starts` has a pattern for each later stage's first layer. Without, it balances them."""
    cut = _choose(network, work, stages, starts, _BLOCKS, SMALLEST_BLOCK_BYTES)
    served = network.served_by_optimizers().items()
    slots = {slot: cut.block_of_weight.get(weight, 0) for slot, weight in served}
    return replace(cut, block_of_weight={**cut.block_of_weight, **slots})


def for_overlap(network: Network, work: Sequence[Work]) -> Cut | None:
    """Blocks whose gradients can be summed while the backward pass goes on, if that would pay."""
    trained = set(network.trainable)
    work = [replace(w, weights={p: w.weights[p] for p in trained & {*w.weights}}) for w in work]
    sizes = {path: size for each in work for path, size in each.weights.items()}
    if sum(sizes.values()) < 2 * SMALLEST_OVERLAPPED_BYTES:
        return None
    cut = _choose(network, work, 1, (), _OVERLAPPED_BLOCKS, SMALLEST_OVERLAPPED_BYTES)
    return replace(cut, is_of_backward_pass=True) if cut.stage_of_block[1:] else None


def _choose(
    network: Network,
    work: Sequence[Work],
    stages: int,
    starts: Sequence[str],
    blocks: int,
    smallest_bytes: int,
) -> Cut:
    called = list(dict.fromkeys(p for each in work for p in _prefixes(each.layer)))
    whole = set(map(scopes.as_read_back, network.recomputed))
    firsts = [_named(network, pattern, called, whole) for pattern in starts]
    opened = {outer for first in firsts for outer in _prefixes(first)[:-1]}
    can_open = {outer for layer in called for outer in _prefixes(layer)[:-1]} - whole
    while True:
        units = _units(work, opened)
        cost, size = sum(unit.cost for unit in units), sum(unit.bytes for unit in units)
        most_cost = cost / (2 * stages) if stages > 1 and not starts else cost
        block_bytes = max(size / blocks, smallest_bytes)
        large = {u.layer for u in units if u.cost > most_cost or u.bytes > 2 * block_bytes}
        if not (more := can_open & ({u.layer for u in units} if len(units) < stages else large)):
            break
        opened |= more
    if len(units) < stages:
        raise UsageError(
            f"--pipeline={stages} needs a layer for each stage, and the model runs {len(units)}"
            f"{', counting each one under --remat once' * bool(whole)}. Use fewer stages, or make "
            "the model's parts Keras layers."
        )
    edges = _given(units, firsts, starts) if starts else _balanced([u.cost for u in units], stages)
    return _cut([units[a:b] for a, b in itertools.pairwise(edges)], block_bytes)


def work_of(network: Network, traced: Any) -> list[Work]:
    """Each op of a traced forward pass."""
    weights, found = weight_arguments(traced), []
    for op, cost in costs.of_forward_ops(traced.graph).items():
        paths = [weights[tensor.name] for tensor in op.inputs if tensor.name in weights]
        if op.type in OF_WEIGHTS_ALONE and op.inputs[0].name in weights:
            weights[op.outputs[0].name] = paths[0]
        elif op.type != "Placeholder" and scopes.origin(op.name).phase != "update":
            found.append(work_of_op(network, op.name, cost, paths))
    return found


def work_of_op(network: Network, name: str, cost: float, weights: Iterable[str]) -> Work:
    """It has an empty layer if it is in none but the model. What is pinned weighs on no stage."""
    layer = scopes.origin(name).layer or ""
    if network.layer_pins and {*map(scopes.as_read_back, network.layer_pins)} & {*_prefixes(layer)}:
        cost, weights = 0, ()
    is_model = layer == scopes.as_read_back(next(iter(network.layers)))
    return Work("" if is_model else layer, cost, {p: _bytes(network.variables[p]) for p in weights})


def _units(work: Sequence[Work], opened: set[str]) -> list[Work]:
    """An op of no unit, or of a later call of one, counts for the newest unit before it."""
    units: dict[str, Work] = {}
    newest, seen = Work(""), set[str]()
    for each in work:
        layer = next((p for p in _prefixes(each.layer) if p not in opened), "")
        if layer and layer not in units:
            newest = units[layer] = (
                Work(layer) if units else Work(layer, newest.cost, newest.weights)
            )
        newest.cost += each.cost
        newest.weights |= {path: size for path, size in each.weights.items() if path not in seen}
        seen.update(each.weights)
    return list(units.values()) or [newest]


def _named(network: Network, pattern: str, called: Sequence[str], whole: set[str]) -> str:
    """The first layer to run of those that match."""
    matched = set(map(scopes.as_read_back, network.matching(pattern, "pipeline_cuts")))
    if (first := next((layer for layer in called if layer in matched), None)) is None:
        raise UsageError(
            f"--pipeline_cuts: {pattern!r} is the whole model, or a layer that computes nothing in "
            "training. Name the next layer that does."
        )
    if around := whole.intersection(_prefixes(first)[:-1]):
        raise UsageError(
            f"--pipeline_cuts: {first} is inside {around.pop()}, which --remat recomputes as a "
            "whole. Cut before or after that."
        )
    return first


def _given(units: Sequence[Work], firsts: Sequence[str], starts: Sequence[str]) -> list[int]:
    edges = [0]
    for first, pattern in zip(firsts, starts, strict=True):
        edge = next(n for n, unit in enumerate(units) if first in _prefixes(unit.layer))
        if edge <= edges[-1]:
            raise UsageError(
                f"--pipeline_cuts: {pattern!r} does not come after {units[edges[-1]].layer}, which "
                "begins the stage before. Name the layers in the order in which they run."
            )
        edges.append(edge)
    return [*edges, len(units)]


def _balanced(unit_costs: Sequence[float], stages: int) -> list[int]:
    """The edges of the stages whose costs have the least sum of fourth powers."""
    before = np.cumsum([0.0, *unit_costs]) / (sum(unit_costs) or 1)
    penalty = (before[None, :] - before[:, None]) ** 4
    penalty[np.tril_indices(len(before))] = np.inf  # no stage is empty
    best, choices = penalty[0], []
    for _ in range(stages - 1):
        options = best[:, None] + penalty
        best = options.min(axis=0)
        choices.append(options.argmin(axis=0))
    edges = [len(unit_costs)]
    for choice in reversed(choices):
        edges.append(int(choice[edges[-1]]))
    return [0, *edges[::-1]]


def _cut(by_stage: Sequence[Sequence[Work]], block_bytes: float) -> Cut:
    stage_of_block: list[int] = []
    layers: dict[str, int] = {}
    weights: dict[str, int] = {}
    held: collections.Counter[int] = collections.Counter()
    for stage, units in enumerate(by_stage):
        for unit in units:
            size = held[len(stage_of_block) - 1]
            is_full = min(size, unit.bytes) > block_bytes / 16 and size + unit.bytes > block_bytes
            if unit is units[0] or is_full:
                stage_of_block.append(stage)
            block = layers[unit.layer] = len(stage_of_block) - 1
            weights |= dict.fromkeys(unit.weights, block)
            held[block] += unit.bytes
    cost = sum(unit.cost for units in by_stage for unit in units) or 1
    stages = tuple(
        Stage(
            tuple(unit.layer for unit in units),
            sum(unit.cost for unit in units) / cost,
            sum(unit.bytes for unit in units),
        )
        for units in by_stage
    )
    return Cut(stages, tuple(stage_of_block), layers, weights)


@functools.lru_cache(maxsize=10_000)
def _prefixes(layer: str) -> tuple[str, ...]:
    """The layers around it, the outermost first, and then itself."""
    parts = layer.split("/") if layer else []
    return tuple("/".join(parts[: n + 1]) for n in range(len(parts)))


def _bytes(variable: Any) -> int:
    return variable.shape.num_elements() * tf.as_dtype(variable.dtype).size
