"""Pins the private parts of TensorFlow in trainer/base/xla_internals.py that no other test does."""

import tensorflow as tf

from trainer.base import xla_internals


def test_a_function_is_lowered_whatever_the_place_of_its_variables():
    variable, spec = tf.Variable([1.0, 2.0]), tf.TensorSpec((3, 2), tf.float16)
    function = tf.function(lambda v, x: v * tf.cast(x, v.dtype), jit_compile=True, autograph=False)
    traced = function.get_concrete_function(variable, spec)
    raw = xla_internals.lowered(traced.function_def, [variable.handle, spec], "CPU:0")
    shapes = xla_internals.parse_module(raw).host_program_shape
    assert [(xla_internals.type_name(s), xla_internals.bytes_of(s)) for s in shapes.parameters] == [
        ("F16", 12),
        ("F32", 8),
    ]
    assert xla_internals.bytes_of(shapes.result) == 24
