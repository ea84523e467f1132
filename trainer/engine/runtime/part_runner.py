"""Runs the parts of micro-batches on their devices, with the weights that each takes."""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import scopes
from trainer.engine.graph import partition
from trainer.engine.graph.partition import Part, Partitioned
from trainer.engine.graph.subgraphs import Values
from trainer.engine.runtime.weights import WeightReader

Stages = Sequence[Sequence[str]]  # each one's device on each replica of this process


class Call(NamedTuple):
    """One micro-batch on its way through its parts."""

    function: Partitioned
    values: Values
    number: Any = None  # in the global batch: an int, or in a loop a tensor


class PartRunner:
    """Serves one wave of micro-batches, or one batch of an evaluation.

    TensorFlow would run any op whose inputs are there, and so would start every micro-batch and
    fetch every weight at once. If it is `paced`, control dependencies keep each stage to the order
    in which its parts are run here.
    """

    def __init__(
        self,
        reader: WeightReader,
        functions: Iterable[Partitioned],
        stages: Stages | None = None,
        first_replica: int = 0,
        *,
        paced: bool = False,
        keeps_weights: bool = True,
    ) -> None:
        """`functions` has one for each size of micro-batch. With no `stages`, a replica's parts
        run on the caller's device. Unless it `keeps_weights`, each part fetches its own anew."""
        self._reader, self._functions = reader, list(functions)
        self._stages, self._first_replica = stages, first_replica
        self._paced, self._keeps_weights = paced, keeps_weights
        # These two are by stage and replica.
        self._kept: dict[tuple[int, int], dict[str, tf.Tensor]] = collections.defaultdict(dict)
        self._last: dict[tuple[int, int], list[tf.Operation]] = collections.defaultdict(list)
        # For each stage, what ends its latest two parts. Weights come while the part before runs.
        self._recent: dict[int, collections.deque[list[tf.Operation]]] = collections.defaultdict(
            lambda: collections.deque([[], []], 2)
        )

    def receive(self, replica: int, weights: Mapping[str, tf.Tensor]) -> None:
        """Takes the weights that were sent ahead to a replica."""
        self._kept[0, replica].update(weights)

    def run(self, number: int, calls: Mapping[int, Call]) -> None:
        """Runs a part for one call on each of these replicas. Global sums are the caller's job."""
        of_each_size = [function.parts[number] for function in self._functions]
        stage = of_each_size[0].stage
        devices = {n: self._stages[stage][n] if self._stages else "" for n in calls}
        self._look_up(number, calls, devices)
        if not any(part.segments for part in of_each_size):
            return
        paths = {path for part in of_each_size for path in part.weights.values()}
        weights = self._weights(paths, stage, devices)
        self._recent[stage].append([])
        for replica, call in calls.items():
            part = call.function.parts[number]
            call.values.update({name: weights[replica][p] for name, p in part.weights.items()})
            with self.on(stage, replica, call.number):
                self._compute(part, replica, call.values)

    def also_wait_for(self, tensors: Sequence[Any], stage: int, replica: int | None = None) -> None:
        """They belong to the stage's latest part. A replica's next part waits for its own."""
        if not (tensors and self._paced and self._stages):
            return
        with tf.device(self._stages[stage][replica or 0]), tf.control_dependencies(tensors):
            done = tf.no_op("done")
        self._recent[stage][-1].append(done)
        if replica is not None:
            self._last[stage, replica].append(done)

    @contextlib.contextmanager
    def on(self, stage: int, replica: int, micro_batch: Any = None) -> Iterator[None]:
        """Gives ops a replica's device and name scope."""
        if not self._stages:
            yield
            return
        scope = scopes.tower(self._first_replica + replica)
        if self._paced and isinstance(micro_batch, int):
            scope += f"/{scopes.micro_batch(micro_batch)}"
        with tf.device(self._stages[stage][replica]), tf.name_scope(scope):
            yield

    def _compute(self, part: Part, replica: int, values: Values) -> None:
        for segment in part.segments:
            with tf.control_dependencies(self._last[part.stage, replica]):
                made = segment.run(values)
            if not self._paced:
                continue
            # A call that is inlined is over only when each of its outputs is there.
            made = [tensor for tensor in made if tensor.dtype.is_floating]
            with tf.device(segment.device) if segment.device else contextlib.nullcontext():
                ends = [tf.identity(t) for t in (made[:1] if segment.is_compiled else made)]
            if ends:
                self._last[part.stage, replica] = []
                self.also_wait_for(ends, part.stage, replica)

    def _look_up(self, number: int, calls: Mapping[int, Call], devices: Mapping[int, str]) -> None:
        part = self._functions[0].parts[number]
        for n, lookup in enumerate(part.lookups):
            own = {r: call.function.parts[number].lookups[n] for r, call in calls.items()}
            ids = {r: call.values[own[r].ids.name] for r, call in calls.items()}
            most = max(f.parts[number].lookups[n].ids.shape.num_elements() for f in self._functions)
            with tf.name_scope("forward"), self._when_due(part.stage):
                for replica, rows in self._reader.rows(lookup.table, ids, devices, most).items():
                    calls[replica].values[own[replica].rows] = rows

    def _weights(
        self, paths: Collection[str], stage: int, devices: Mapping[int, str]
    ) -> Mapping[int, Mapping[str, tf.Tensor]]:
        with tf.name_scope("aggregate" if self._paced else "forward"):
            if not self._keeps_weights:
                with self._when_due(stage):
                    return self._reader.read(dict.fromkeys(devices, paths), devices)
            kept = {replica: self._kept[stage, replica] for replica in devices}
            missing = {replica: {*paths} - own.keys() for replica, own in kept.items()}
            for replica, weights in self._reader.read(missing, devices).items():
                kept[replica].update(weights)
            return kept

    def _when_due(self, stage: int) -> contextlib.AbstractContextManager[Any]:
        return tf.control_dependencies(self._recent[stage][0])


def run_once(
    function: Partitioned,
    reader: WeightReader,
    stages: Stages | None,
    replica: int,
    *arguments: Any,
) -> Any:
    """What a function of the weights and these arguments gives, if it needs no global sums.

    It runs on one replica's `stages`, or with none on the caller's device.
    """
    runner = PartRunner(reader, [function], stages, paced=bool(stages), keeps_weights=False)
    call = Call(function, function.given(dict.fromkeys(function.weights), *arguments))
    for number in range(len(function.parts)):
        runner.run(number, {replica: call})
    return tf.nest.map_structure(lambda key: partition.result(key, call.values), function.results)
