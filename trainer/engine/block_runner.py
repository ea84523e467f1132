"""Runs the parts of `Blocks` on their stages' devices, each when its turn has come.

TensorFlow would run any op whose inputs are there, and so would start every micro-batch and fetch
every weight at once. Control dependencies keep it to the order in which the parts are given here.
"""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import scopes
from trainer.engine.blocks import Blocks
from trainer.engine.cut import Cut
from trainer.engine.fetching import Fetcher
from trainer.engine.subgraphs import Optimize, Values


class Call(NamedTuple):
    """One micro-batch on its way through the blocks."""

    blocks: Blocks
    values: Values
    number: Any = None  # an int, or in a loop a tensor

    def result(self, traced: Any) -> Any:
        """The value of one of `blocks.results`."""
        return tf.nest.map_structure(lambda t: self.values[t.name], traced, expand_composites=True)


class BlockRunner:
    """Serves one step, or one batch of an evaluation."""

    def __init__(
        self,
        fetcher: Fetcher,
        stages: Sequence[Sequence[str]],
        first: int,
        sizes: Iterable[Blocks],
        keeps_weights: bool,
    ) -> None:
        """`first` is the number of this worker's first replica, and `sizes` has all traces."""
        self._fetcher, self._stages, self._first = fetcher, stages, first
        self._sizes, self._keeps_weights = list(sizes), keeps_weights
        self._kept: dict[tuple[int, int], dict[str, tf.Tensor]] = collections.defaultdict(dict)
        self._last: dict[tuple[int, int], list[tf.Operation]] = collections.defaultdict(list)
        # For each stage, what ends its latest two parts. Weights come while one part before runs.
        self._recent = [collections.deque[list[tf.Operation]]([[], []], 2) for _ in stages]

    def run(self, number: int, calls: Mapping[int, Call]) -> None:
        """Runs a part for one call on each of these replicas."""
        part = self._sizes[0].parts[number]
        devices = {replica: self._stages[part.stage][replica] for replica in calls}
        for n, lookup in enumerate(part.lookups):
            own = {r: call.blocks.parts[number].lookups[n] for r, call in calls.items()}
            ids = {r: call.values[own[r].ids.name] for r, call in calls.items()}
            most = max(b.parts[number].lookups[n].ids.shape.num_elements() for b in self._sizes)
            with tf.name_scope("forward"), self._when_due(part.stage):
                for replica, rows in self._fetcher.rows(lookup.table, ids, devices, most).items():
                    calls[replica].values[own[replica].rows] = rows
        if part.segment is None:
            return
        weights = self._weights(part.weights.values(), part.stage, devices)
        self._recent[part.stage].append([])
        for replica, call in calls.items():
            _, _, taken, segment, *_ = call.blocks.parts[number]
            assert segment
            call.values.update({name: weights[replica][path] for name, path in taken.items()})
            with self.on(part.stage, replica, call):
                with tf.control_dependencies(self._last[part.stage, replica]):
                    made = segment.run(call.values)
                # A call that is inlined is over only when each of its outputs is there.
                made = [tensor for tensor in made if tensor.dtype.is_floating]
                if ends := [tf.identity(t) for t in (made[:1] if segment.is_compiled else made)]:
                    self._last[part.stage, replica] = []
                    self.also_wait_for(ends, part.stage, replica)

    def also_wait_for(self, tensors: Sequence[Any], stage: int, replica: int | None = None) -> None:
        """They belong to the stage's latest part. A replica's next part waits for its own."""
        if not tensors:
            return
        with tf.device(self._stages[stage][replica or 0]), tf.control_dependencies(tensors):
            done = tf.no_op("done")
        self._recent[stage][-1].append(done)
        if replica is not None:
            self._last[stage, replica].append(done)

    @contextlib.contextmanager
    def on(self, stage: int, replica: int, call: Call) -> Iterator[None]:
        scope = scopes.tower(self._first + replica)
        if isinstance(call.number, int):
            scope += f"/{scopes.micro_batch(call.number)}"
        with tf.device(self._stages[stage][replica]), tf.name_scope(scope):
            yield

    def _weights(
        self, paths: Iterable[str], stage: int, devices: Mapping[int, str]
    ) -> Mapping[int, Mapping[str, tf.Tensor]]:
        with tf.name_scope("aggregate"):
            if not self._keeps_weights:
                with self._when_due(stage):
                    return self._fetcher.weights(paths, devices)
            kept = {replica: self._kept[stage, replica] for replica in devices}
            missing = set(paths).difference(*kept.values())
            for replica, weights in self._fetcher.weights(missing, devices).items():
                kept[replica].update(weights)
            return kept

    def _when_due(self, stage: int) -> contextlib.AbstractContextManager[Any]:
        return tf.control_dependencies(self._recent[stage][0])


@dataclass(frozen=True)
class InBlocks:
    """How any traced function of the model's weights runs block by block."""

    cut: Cut
    tables: Collection[str]  # those of which only the rows that are looked up travel
    fetcher: Fetcher
    stages: Sequence[Sequence[str]]  # each one's device on each replica

    def blocks(self, traced: Any, compiled: Any = None, optimize: Optimize | None = None) -> Blocks:
        return Blocks(self.cut, self.tables, traced, compiled, optimize)

    def run(self, blocks: Blocks, replica: int, *arguments: Any) -> Any:
        """What a function with no global sums gives, on the stages of one replica."""
        runner = BlockRunner(self.fetcher, self.stages, 0, [blocks], keeps_weights=False)
        call = Call(blocks, blocks.begin(*arguments))
        for number in range(len(blocks.parts)):
            runner.run(number, {replica: call})
        return blocks.end(call.values)
