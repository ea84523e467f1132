"""`tf.distribute.MirroredStrategy`: its variables, its replicas and its cross-device ops."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import scopes
from trainer.devices.layout import Layout
from trainer.strategies.buckets import Bucket
from trainer.strategies.strategy import Options, Result, Strategy

_CROSS_DEVICE_OPS = {
    "add_n": tf.distribute.ReductionToOneDevice,
    "ordered": tf.distribute.ReductionToOneDevice,  # which is never called
    # With no packs of their own, as the tensors come in buckets.
    "nccl": lambda: tf.distribute.NcclAllReduce(num_packs=0),
    "hierarchical": lambda: tf.distribute.HierarchicalCopyAllReduce(num_packs=0),
}


class Mirrored(Strategy):
    """The update runs outside the strategy's scope, where Keras would reduce a second time."""

    def __init__(self, options: Options, layout: Layout) -> None:
        super().__init__(options, layout)
        self._by_stage = [
            tf.distribute.MirroredStrategy(devices, _CROSS_DEVICE_OPS[self.reduce]())
            for devices in self.stages
        ]
        self._on_devices: dict[tuple[str, ...], tf.Variable] = {}  # any variable of each stage

    def place(
        self, values: Mapping[str, np.ndarray], stage: int = 0
    ) -> dict[str, list[tf.Variable]]:
        strategy = self._by_stage[stage]
        with strategy.scope():
            made = {path: tf.Variable(value, name=path) for path, value in values.items()}
        self._on_devices |= {tuple(self.stages[stage]): variable for variable in made.values()}
        return {path: list(strategy.experimental_local_results(v)) for path, v in made.items()}

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        if tf.executing_eagerly():  # in a replica's context, Keras would divide its losses again
            return super().run(work)
        results: dict[int, Result] = {}

        def on_replica() -> None:
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group))
            with tf.name_scope(scopes.tower(replica)):
                results[replica] = work(replica)

        self._by_stage[0].run(tf.autograph.experimental.do_not_convert(on_replica))
        return [results[replica] for replica in sorted(results)]

    def all_reduce(self, bucket: Bucket, terms: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        variable = self._on_devices[bucket.first.homes]
        strategy = variable.distribute_strategy
        if self.reduce == "hierarchical" and len(terms) % 2:
            terms = _last_moved_back(terms, bucket.first.homes)
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: terms[context.replica_id_in_sync_group]
        )
        # `reduce_to` would swap NCCL for add_n on the CPUs that stand for GPUs in an audit.
        (total,) = strategy.extended.batch_reduce_to(
            tf.distribute.ReduceOp.SUM, [(spread, variable)]
        )
        return list(strategy.experimental_local_results(total))


def _last_moved_back(terms: Sequence[tf.Tensor], devices: Sequence[str]) -> list[tf.Tensor]:
    """TensorFlow's hierarchy has two equal halves, and leaves an odd last term out."""
    with tf.device(devices[-2]):
        both = terms[-2] + terms[-1]
    with tf.device(devices[-1]):
        return [*terms[:-2], both, tf.zeros_like(terms[-1])]
