"""A sharded run's state is put together from its rows, and taken apart again."""

import keras
import numpy as np
import tensorflow as tf

from trainer import Task
from trainer.devices.layout import Layout
from trainer.engine.model.network import Network
from trainer.engine.whole_state import WholeState
from trainer.strategies.sharded import Shard, Sharded
from trainer.strategies.strategy import Options


def test_a_shard_is_not_taken_for_one_whose_name_ends_its_own():
    def dense(width):
        layers = [keras.Input((4,)), keras.layers.Dense(width, use_bias=False, name="dense")]
        return keras.Sequential(layers, name="net")

    task = Task(dense(2))
    task.teacher = dense(3)
    network = Network(task)
    whole = network.values()
    assert list(whole) == ["net/dense/kernel", "task.teacher/net/dense/kernel"]
    shards = {
        path: [
            Shard(path, rows, tf.TensorSpec([2, value.shape[1]]), "CPU:0", None)
            for rows in (range(2), range(2, 4))
        ]
        for path, value in whole.items()
    }
    parts = {s.name: s.part_of(whole[path]) for path, own in shards.items() for s in own}
    state = WholeState(network, shards, Sharded(Options("auto"), Layout(("CPU:0",), 1, (), "")))
    np.testing.assert_equal(state.joined(parts), whole)
    np.testing.assert_equal(state.own_part(whole, {n: v.shape for n, v in parts.items()}), parts)
