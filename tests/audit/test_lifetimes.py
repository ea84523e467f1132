"""The peaks of small graphs, worked out by hand in units of one matrix."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from trainer.audit.execution import Execution
from trainer.audit.lifetimes import Lifetimes
from trainer.audit.program import Program

SIDE = 512
UNIT = SIDE * SIDE * 4


def peaks(function, compiled=False):
    """By device. The argument is on GPU:0, and is not counted."""
    kept = tf.Variable(0.0)
    traced = tf.function(lambda x: kept.assign(tf.reduce_sum(function(x))), autograph=False)
    concrete = traced.get_concrete_function(tf.TensorSpec([SIDE, SIDE]))
    execution = Execution(Program(concrete, ["GPU:0"], "GPU:0", compiled, {}), {})
    held = {}
    for buffer in Lifetimes(execution).buffers:
        own = held.setdefault(buffer.device, np.zeros(len(execution.order)))
        own[buffer.start : buffer.end + 1] += buffer.bytes
    return {device: round(own.max() / UNIT) for device, own in held.items() if own.max() >= UNIT}


def chain(x, length):
    for _ in range(length):
        x = x @ x
    return x


def widened(x):
    """It takes 8 units for a moment, and gives a scalar."""
    return tf.reduce_sum(tf.tile(x, [8, 1]))


def test_a_tensor_is_freed_after_its_last_user():
    assert peaks(lambda x: chain(x, 6)) == {"GPU:0": 2}


def test_views_take_nothing_and_an_elementwise_op_writes_over_its_input():
    assert peaks(lambda x: tf.tanh(tf.reshape(tf.identity(x @ x), [-1])) * 2) == {"GPU:0": 1}


@pytest.mark.parametrize("length", [3, 7])
def test_a_backward_pass_keeps_every_activation(length):
    def gradient(x):
        y = x
        for _ in range(length):
            y = tf.tanh(y @ tf.stop_gradient(x))
        return tf.gradients(y, x, x)[0]

    assert peaks(gradient) == {"GPU:0": length + 1}


def test_xla_stores_only_what_it_cannot_fuse():
    assert peaks(widened) == {"GPU:0": 8}
    assert peaks(widened, compiled=True) == {}
    assert peaks(lambda x: tf.reduce_sum(tf.tile(x, [8, 1]) @ x), compiled=True) == {"GPU:0": 16}


def test_a_program_holds_its_inputs_and_its_results_all_the_time():
    def called(compiled):
        inner = tf.function(lambda x: chain(x, 5), jit_compile=compiled, autograph=False)
        return peaks(lambda x: inner(x @ x))

    assert (called(False), called(True)) == ({"GPU:0": 2}, {"GPU:0": 4})


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_only_a_control_dependency_keeps_two_calls_apart(wrap):
    def twice(x, in_turn):
        first = wrap(widened)(x)
        with tf.control_dependencies([first] if in_turn else []):
            return first + wrap(widened)(x)

    assert peaks(lambda x: twice(x, False)) == {"GPU:0": 16}
    assert peaks(lambda x: twice(x, True)) == {"GPU:0": 8}


def test_a_loop_holds_one_turn_and_what_every_turn_reads():
    def looped(x):
        fixed = x @ x

        def body(turn, total):
            return turn + 1, total + widened(fixed @ x)

        return tf.while_loop(lambda turn, _: turn < 100, body, [0, 0.0])[1]

    assert peaks(looped) == {"GPU:0": 1 + 1 + 8}


def test_a_list_has_an_item_for_every_turn():
    def collected(x):
        def body(turn, items):
            return turn + 1, items.write(turn, x @ x)

        empty = tf.TensorArray(tf.float32, 20, element_shape=x.shape)
        return tf.while_loop(lambda turn, _: turn < 20, body, [0, empty])[1].read(0)

    assert peaks(collected) == {"GPU:0": 21}


def test_another_device_gets_one_copy_however_many_ops_take_it():
    def sent(x):
        y = x @ x
        with tf.device("GPU:1"):
            return tf.reduce_sum(y) + tf.reduce_max(y)

    assert peaks(sent) == {"GPU:0": 1, "GPU:1": 1}


@pytest.mark.parametrize(("seed", "compiled"), list(itertools.product(range(3), (False, True))))
def test_in_any_graph_a_product_has_its_inputs_when_it_runs(seed, compiled):
    random = np.random.default_rng(seed)

    def tangled(x):
        made = [x @ x]
        for _ in range(30):
            left, right = (made[index] for index in random.integers(len(made), size=2))
            made.append(left @ right if random.random() < 0.6 else tf.tanh(left + right))
        return tf.add_n(made[-8:])

    concrete = tf.function(tangled, autograph=False).get_concrete_function(tf.TensorSpec([8, 8]))
    execution = Execution(Program(concrete, ["GPU:0"], "GPU:0", compiled, {}), {})
    buffers = {buffer.tensor: buffer for buffer in Lifetimes(execution).buffers}
    products = [op for op in execution.order if op.type == "MatMul"][1:]
    assert products
    for op in products:
        for tensor in op.inputs:
            assert buffers[tensor].start <= execution.time[op] <= buffers[tensor].end
