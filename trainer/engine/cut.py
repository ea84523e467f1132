"""Cuts a model's layers, in the order in which they run, into stages and those into blocks.

A stage has a device of its own. A block is one program each way, and under `sharded` it is what a
device has the weights of at one time.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import scopes
from trainer.base.errors import UsageError
from trainer.engine import costs
from trainer.engine.network import Network

# A block has about this share of the weights, unless that is too little to be worth a program.
_BLOCKS, SMALLEST_BLOCK_BYTES = 16, 1 << 20
OF_WEIGHTS_ALONE = ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze", "Transpose")


@dataclass
class _Unit:
    """A layer that is not cut."""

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

    def stage_of(self, weight: str) -> int:
        return self.stage_of_block[self.block_of_weight.get(weight, 0)]

    def block_of(self, op: tf.Operation) -> int | None:
        """That of its layer, if the layer is within one block."""
        prefixes = _prefixes(scopes.origin(op.name).layer or "")
        return next((self.block_of_layer[p] for p in prefixes if p in self.block_of_layer), None)


def weight_arguments(traced: Any) -> dict[str, str]:
    """The path of each weight by the name of its tensor. They are a trace's first arguments."""
    first = traced.structured_input_signature[0][0]
    names = (tensor.name for tensor in traced.graph.inputs)
    return dict(zip(names, sorted(getattr(first, "weights", first)), strict=False))


def choose(network: Network, traces: Iterable[Any], stages: int, starts: Sequence[str] = ()) -> Cut:
    """`starts` has a pattern for each later stage's first layer. Without, it balances them."""
    work = [each for traced in traces for each in _work(network, traced)]
    called = list(dict.fromkeys(p for each in work for p in _prefixes(each.layer)))
    whole = set(map(scopes.as_read_back, network.recomputed))
    firsts = [_named(network, pattern, called, whole) for pattern in starts]
    opened = {outer for first in firsts for outer in _prefixes(first)[:-1]}
    can_open = {outer for layer in called for outer in _prefixes(layer)[:-1]} - whole
    while True:
        units = _units(work, opened)
        cost, size = sum(unit.cost for unit in units), sum(unit.bytes for unit in units)
        most_cost = cost / (2 * stages) if stages > 1 and not starts else cost
        block_bytes = max(size / _BLOCKS, SMALLEST_BLOCK_BYTES)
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


def _work(network: Network, traced: Any) -> list[_Unit]:
    """Each op of a forward pass, with its layer or an empty name."""
    weights, found = weight_arguments(traced), []
    model = {scopes.as_read_back(p) for p, v in network.layers.items() if v is network.task.model}
    for op, cost in costs.of_forward_ops(traced.graph).items():
        paths = [weights[tensor.name] for tensor in op.inputs if tensor.name in weights]
        if op.type in OF_WEIGHTS_ALONE and op.inputs[0].name in weights:
            weights[op.outputs[0].name] = paths[0]
        elif op.type != "Placeholder":
            layer = scopes.origin(op.name).layer
            sizes = {path: _bytes(network.variables[path]) for path in paths}
            found.append(_Unit("" if layer is None or layer in model else layer, cost, sizes))
    return found


def _units(work: Sequence[_Unit], opened: set[str]) -> list[_Unit]:
    """An op of no unit, or of a later call of one, counts for the newest unit before it."""
    units: dict[str, _Unit] = {}
    newest, seen = _Unit(""), set[str]()
    for each in work:
        layer = next((p for p in _prefixes(each.layer) if p not in opened), "")
        if layer and layer not in units:
            newest = units[layer] = (
                _Unit(layer) if units else _Unit(layer, newest.cost, newest.weights)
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


def _given(units: Sequence[_Unit], firsts: Sequence[str], starts: Sequence[str]) -> list[int]:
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


def _cut(by_stage: Sequence[Sequence[_Unit]], block_bytes: float) -> Cut:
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
