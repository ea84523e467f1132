"""`tf.distribute.MirroredStrategy`: its variables, its replicas and its cross-device ops."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from trainer.config.schema import Config
from trainer.devices.layout import Layout
from trainer.engine import scopes
from trainer.strategies.strategy import Result, Strategy

_CROSS_DEVICE_OPS = {
    "add_n": tf.distribute.ReductionToOneDevice,
    "nccl": tf.distribute.NcclAllReduce,
    "hierarchical": tf.distribute.HierarchicalCopyAllReduce,
}


class Mirrored(Strategy):
    """The update runs outside the strategy's scope, where Keras would reduce a second time."""

    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(config, layout)
        self._strategy = tf.distribute.MirroredStrategy(
            self.devices, _CROSS_DEVICE_OPS[self.reduce]()
        )
        self._mirrored: dict[str, tf.Variable] = {}

    def place(self, values: Mapping[str, np.ndarray]) -> dict[str, list[tf.Variable]]:
        with self._strategy.scope():
            self._mirrored |= {key: tf.Variable(value, name=key) for key, value in values.items()}
        return {
            key: list(self._strategy.experimental_local_results(self._mirrored[key]))
            for key in values
        }

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        results: dict[int, Result] = {}

        def on_replica() -> None:
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group))
            with tf.name_scope(scopes.tower(replica)):
                results[replica] = work(replica)

        self._strategy.run(tf.autograph.experimental.do_not_convert(on_replica))
        return [results[replica] for replica in sorted(results)]

    def all_reduce(
        self, terms: Mapping[str, list[tf.Tensor]], gradients: bool
    ) -> dict[str, list[tf.Tensor]]:
        if self.reduce == "hierarchical" and len(self.devices) % 2:
            terms = {key: self._last_moved_back(copies) for key, copies in terms.items()}
        totals = {}
        # NCCL packs a batch into one tensor, which needs one type.
        for dtype in dict.fromkeys(copies[0].dtype for copies in terms.values()):
            keys = [key for key, copies in terms.items() if copies[0].dtype == dtype]
            pairs = [(self._per_replica(terms[key]), self._mirrored[key]) for key in keys]
            reduced = self._strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
            for key, total in zip(keys, reduced, strict=True):
                totals[key] = list(self._strategy.experimental_local_results(total))
        return totals

    def _last_moved_back(self, terms: list[tf.Tensor]) -> list[tf.Tensor]:
        """TensorFlow's hierarchy has two equal halves, and leaves an odd last term out."""
        with tf.device(self.devices[-2]):
            both = terms[-2] + terms[-1]
        with tf.device(self.devices[-1]):
            return [*terms[:-2], both, tf.zeros_like(terms[-1])]

    def _per_replica(self, tensors: list[tf.Tensor]) -> tf.distribute.DistributedValues:
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: tensors[context.replica_id_in_sync_group]
        )
