"""The order in which micro-batches run their parts: a loop, 1F1B or lockstep. It is plain Python.

- With one stage, each replica runs its micro-batches in a loop, and keeps nothing from one to the
  next. If they need global sums on their way, they run once more for each round of those.
- In a pipeline, each stage alternates between one micro-batch's forward pass and an earlier one's
  backward pass (1F1B). So stage s of n holds the activations of n - s micro-batches at most.
- Micro-batches that are all in flight and need global sums go part by part, in lockstep.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from trainer.batching import BatchSplit

# A pipeline drains after each wave of micro-batches, which idles it for one of these in so many.
# Longer waves would idle less, and start later, as the graph has a copy of the model for each.
WAVE_PER_STAGE = 16


class PartOutline(Protocol):
    @property
    def stage(self) -> int: ...
    @property
    def is_backward(self) -> bool: ...
    @property
    def marks(self) -> Sequence[object]: ...


class Waves(NamedTuple):
    """Consecutive micro-batches of a replica, as the iterations of one loop."""

    first: int  # the first micro-batch's index within its replica
    size: int  # the micro-batches of one iteration
    iterations: int


@dataclass(frozen=True)
class Sweep:
    """Takes every micro-batch of the step through these parts, which are the first of its own."""

    parts: Sequence[PartOutline]
    stages: int
    wave: int  # the most micro-batches of a replica that the graph holds at once
    apart: bool  # whether each replica runs by itself, and meets the others only at the end

    def order(self, micro_batches: int) -> list[tuple[int, int]]:
        """Each index in a wave with each part's number, in the order in which they start."""

        def start(pair: tuple[int, int]) -> int:
            index, part = pair[0], self.parts[pair[1]]
            delay = 2 * self.stages - 1 - part.stage if part.is_backward else part.stage
            return 2 * index + delay

        pairs = itertools.product(range(micro_batches), range(len(self.parts)))
        in_lockstep = any(part.marks for part in self.parts)
        return sorted(pairs, key=(lambda pair: pair[1]) if in_lockstep else start)

    def waves(self, split: BatchSplit, replicas: Iterable[int]) -> list[Waves]:
        """For replicas that run side by side. Within a loop, no micro-batch changes its size."""
        if self.wave == split.grad_accum:
            return [Waves(0, self.wave, 1)]
        edges = {split.grad_accum}
        for replica in replicas:
            first = split.numbers_of(replica).start
            edges.update(each.numbers.start - first for each in split.micro_batches_of(replica))
        found = []
        for start, stop in itertools.pairwise(sorted(edges)):
            whole, rest = divmod(stop - start, self.wave)
            found += [Waves(start, self.wave, whole), Waves(stop - rest, rest, 1)]
        return [each for each in found if each.size and each.iterations]


def sweeps(
    parts: Sequence[PartOutline], stages: int, grad_accum: int, sharded: bool, ordered: bool
) -> list[Sweep]:
    """Under `sharded` the replicas run side by side, as they fetch and sum block by block."""
    meetings = [number for number, part in enumerate(parts) if part.marks]
    if stages == 1 and not sharded and (grad_accum > 1 or not meetings):
        return [Sweep(parts[: end + 1], 1, 1, apart=True) for end in (*meetings, len(parts) - 1)]
    wave = WAVE_PER_STAGE * (stages - 1) or 1
    # A meeting needs all micro-batches at once, and the waves' sums would leave the fixed order.
    loops = grad_accum >= 2 * wave and not meetings and not ordered
    return [Sweep(parts, stages, wave if loops else grad_accum, apart=False)]
