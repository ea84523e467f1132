"""Each private API that we use. One of these fails when TensorFlow or Keras changes it."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from trainer.base import graph_internals, internals


@pytest.mark.slow
def test_something_can_be_done_just_before_the_runtime_starts():
    program = """
import tensorflow as tf
from trainer.base import internals
with internals.before_runtime_starts(lambda: print("started:", internals.runtime_started())):
    print("inside")
    print(len(tf.data.Dataset.range(3)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["inside", "started: False", "3"]


def test_the_global_seed_is_seen():
    with internals.global_seed_kept():
        for seed in (None, 0):
            tf.random.set_seed(seed)
            assert internals.has_global_seed() == (seed is not None)


def test_the_runtime_is_started_by_an_op():
    tf.constant(1) + 1
    assert internals.runtime_started() is True


def test_placed_graphs_are_those_of_the_call_alone():
    @tf.function
    def crossing(x):
        with tf.device("CPU:1"):
            x = tf.sin(x)
        with tf.device("CPU:2"):
            return tf.atan2(x, x)

    x = tf.constant(1.0)
    with internals.placed_graphs() as graphs:
        crossing(x)
    nodes = [node for graph in graphs for part in graph.partition_graphs for node in part.node]
    assert {node.op: node.device[-5:] for node in nodes}.items() >= {
        ("Sin", "CPU:1"),
        ("Atan2", "CPU:2"),
    }
    assert any(node.op == "_Send" for node in nodes)
    tf.function(tf.tan)(x)
    with internals.placed_graphs() as later:
        pass
    assert later == []


def test_the_kernel_registry_knows_gpus_without_one():
    assert {"CPU", "GPU"} <= {
        kernel.device_type for kernel in internals.registered_kernels("MatMul")
    }


def test_a_variable_moves_and_its_twin_is_apart():
    variable = keras.Variable(np.ones(2, "float32"), name="v")
    twin = internals.twin(variable, tf.Variable([5.0, 5.0]))
    internals.rehome(variable, home := tf.Variable([2.0, 2.0]))
    variable.assign_add([1, 1])
    assert (list(home.numpy()), list(twin.numpy()), twin.path) == ([3, 3], [5, 5], variable.path)


def test_sublayers_are_the_direct_ones():
    inner = keras.Sequential([keras.layers.ReLU()])
    assert internals.sublayers(keras.Sequential([inner])) == [inner]


def test_keras_layers_draw_through_the_replaced_functions():
    dropout, ones = keras.layers.Dropout(0.5), tf.ones(50)
    with internals.keras_random_replaced({"dropout": lambda x, *a, **k: 7 * x}, lambda _: "seed"):
        assert dropout(ones, training=True)[0] == 7 and dropout.seed_generator.next() == "seed"
    assert set(dropout(ones, training=True).numpy()) == {0, 2}


def test_a_recurrent_layer_can_be_traced_as_for_a_gpu():
    layer = keras.layers.GRU(2)
    layer.build((1, 3, 1))

    def ops():
        traced = tf.function(lambda x: layer(x)).get_concrete_function(tf.TensorSpec((1, 3, 1)))
        return {op.type for op in traced.graph.get_operations()}

    with internals.keras_sees_gpu():
        assert "CudnnRNNV3" in ops()
    assert "CudnnRNNV3" not in ops()


def test_a_function_knows_the_variables_that_it_reads():
    variable, seen = tf.Variable(1.0, trainable=False), []

    @tf.function
    def reads():
        result = tf.function(lambda: variable + 1)()
        seen.extend(internals.variables_read(tf.compat.v1.get_default_graph()))
        return result

    reads()
    assert len(seen) == 1 and seen[0] is variable


def test_a_function_can_be_told_of_a_variable():
    variable = tf.Variable(1.0)
    (known,) = tf.function(lambda: internals.note_read(variable)).get_concrete_function().variables
    assert known is variable


def test_deterministic_kernels_are_turned_off_again():
    def draws_with_no_seed():  # which deterministic kernels refuse
        return tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32)

    with internals.deterministic_kernels(), pytest.raises(tf.errors.InvalidArgumentError):
        draws_with_no_seed()
    assert draws_with_no_seed().shape == (1,)


def test_a_graph_is_optimised_apart_from_any_run():
    function = tf.function(lambda x: tf.add(tf.sin(x), tf.sin(x), name="sum"))
    definition = function.get_concrete_function(tf.TensorSpec([2])).graph.as_graph_def()
    nodes = internals.optimized_for_cpu(definition, ["x", "sum"]).node
    assert [node.op for node in nodes].count("Sin") == 1 and not any(n.device for n in nodes)


def test_a_backward_op_asks_for_its_forward_op_s_device():
    @tf.function
    def slope(x):
        with tf.device("CPU:1"):
            y = tf.sin(x)
        return internals.gradients_beside_their_ops(y, [x], name="backward")

    (cosine,) = (
        op for op in slope.get_concrete_function(tf.ones(1)).graph.operations if op.type == "Cos"
    )
    assert cosine.device == "/device:CPU:1" and "_class" not in cosine.node_def.attr


def test_a_peer_check_fails_outside_a_cluster():
    """tests/strategies/test_multi_worker.py has it, and `no_cluster_supervision`, in a cluster."""
    with pytest.raises((ValueError, tf.errors.OpError)):
        internals.check_peer("/job:worker/replica:0/task:1", 0.1)


def test_loops_tell_their_iterations():
    @tf.function(autograph=False)
    def counted():
        graph = tf.compat.v1.get_default_graph()

        def index(_):
            return tf.cast(graph_internals.iterations(graph)[0], tf.float32)

        with graph_internals.vectorized_maps_counted():
            return tf.map_fn(index, tf.zeros(3)), tf.vectorized_map(index, tf.zeros(3))

    assert np.array_equal(counted(), [[0, 1, 2]] * 2)


def test_custom_gradients_can_be_intercepted_and_told_from_recomputation():
    functions, seen = (tf.recompute_grad(tf.sin), tf.custom_gradient(lambda x: (x, tf.cos))), []

    def call(function, args, kwargs):
        seen.append(graph_internals.to_recompute(function))
        return graph_internals.with_custom_gradient(function, args, kwargs)

    with graph_internals.custom_gradients_replaced(call):
        tf.function(lambda x: [f(x) for f in functions], autograph=False)(tf.ones(1))
    assert seen == [tf.sin, None]


def test_reads_of_trainable_variables_are_seen():
    trained, frozen = tf.Variable(1.0), tf.Variable(1.0, trainable=False)
    with graph_internals.trainable_reads() as read:
        tf.add(trained, frozen)
    assert len(read) == 1 and read[0] is trained


def test_an_op_can_be_copied_and_its_user_rewired():
    @tf.function
    def rewired(x, y):
        negated = tf.negative(x)
        result = tf.square(negated) + negated
        copy = graph_internals.copy_of(negated.op, [y], "again")
        graph_internals.replace_input(result.op, 1, copy.outputs[0])
        return result

    assert rewired(tf.constant(3.0), tf.constant(5.0)) == 4


def test_a_mask_can_be_handed_on():
    masked = keras.layers.Masking()(tf.constant([[[2.0], [0.0]]]))
    handed = internals.with_mask_of(masked, masked + 0)
    assert keras.layers.GlobalAveragePooling1D()(handed) == 2
    chances = keras.activations.softmax(tf.constant([[0.0, 100.0]]))
    handed = internals.with_mask_of(chances, chances + 0)
    assert keras.losses.sparse_categorical_crossentropy(tf.constant([0]), handed) == 100


def test_a_layer_s_casting_can_be_kept_for_later():
    class Keeps(keras.layers.Dense):
        def call(self, x):
            kept.append(internals.autocast_as_now())
            return x

    kept, layer = [], Keeps(1, dtype="mixed_float16")
    layer(tf.ones((1, 1)))
    with kept[0]:
        assert layer.kernel.value.dtype == tf.float16
        assert internals.storage_of(layer.kernel).dtype == tf.float32


def test_keras_s_bookkeeping_is_told_from_a_layer_s_own_attributes():
    class Own(keras.Layer):
        def call(self, x):
            self._mine = 1
            return x

    (layer := Own())(tf.ones(1))
    private = [name for name in vars(layer) if name.startswith("_")]
    assert [name for name in private if not internals.is_keras_own(name)] == ["_mine"]
