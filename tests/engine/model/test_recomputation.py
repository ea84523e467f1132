import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.engine.keras_models import IDS, Y, assert_close, opened, ours, stack, stock
from trainer import UsageError
from trainer.base import internals
from trainer.engine.model import recomputation

slow = pytest.mark.slow


class Block(keras.Layer):
    """It draws, has state, adds a loss, and closes over an activation."""

    def __init__(self, wrap):
        super().__init__(name="block")
        self.wrap, self.dense = wrap, layers.Dense(4, "tanh", name="inner")
        self.norm, self.dropout = layers.BatchNormalization(momentum=0.5), layers.Dropout(0.4)

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        skip = tf.sin(x)

        def block(x, training):
            hidden = self.wrap(self.dense)(x)
            self.add_loss(0.1 * tf.reduce_mean(hidden**2))
            return self.dropout(self.norm(hidden, training=training), training=training) * skip

        return self.wrap(block)(x, training=training)


def with_block(wrap):
    return lambda: stack(layers.Dense(4), Block(wrap), layers.Dropout(0.2), layers.Dense(3))


@pytest.mark.parametrize(
    "flags",
    [
        {},
        pytest.param({"towers": 2, "grad_accum": 2, "batch_size": 12, "xla": "on"}, marks=slow),
        pytest.param({"place": "inner=CPU:1", "xla": "auto"}, marks=slow),
    ],
)
def test_a_recomputed_block_trains_as_the_plain_one(flags):
    assert_close(ours(with_block(keras.remat), **flags), ours(with_block(lambda f: f), **flags))


@slow
@pytest.mark.parametrize("xla", ["off", "on"])
def test_a_remat_scope_keeps_masks_loops_and_dropout(xla):
    def model(mode):
        with keras.RematScope(mode):
            made = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(4, "tanh")]
            made += [layers.GRU(3, dropout=0.3), layers.Dense(3)]
        return stack(*made, shape=(5,), dtype="int64")

    full, plain = (ours(lambda m=mode: model(m), (IDS, Y), xla=xla) for mode in ("full", None))
    assert_close(full, plain)


def test_a_method_can_be_decorated_once_and_for_all():
    class Decorated(layers.Dense):
        def call(self, x):
            return self.block(x)

        @tf.recompute_grad
        def block(self, x):
            return tf.tanh(x @ self.kernel + self.bias)

    assert_close(
        ours(lambda: stack(Decorated(4), layers.Dense(3))),
        stock(lambda: stack(layers.Dense(4, "tanh"), layers.Dense(3))),
    )


@pytest.mark.parametrize("xla", [False, True])
def test_the_optimised_program_computes_the_block_twice(xla):
    @tf.function(jit_compile=xla, autograph=False)
    def slope(x):
        y = recomputation.call(lambda x: tf.tanh(2 * tf.tanh(x)), x)
        with recomputation.backward_pass(pytest.fail):
            return tf.gradients(tf.reduce_sum(y**2), x)[0]

    x = tf.linspace(-1.0, 1.0, 50)
    if xla:
        assert slope.experimental_get_compiler_ir(x)("optimized_hlo").count(" tanh(") >= 4
    else:
        with internals.placed_graphs() as graphs:
            slope(x)
        nodes = [node for part in graphs[0].partition_graphs for node in part.node]
        assert sum(node.op.endswith("Tanh") for node in nodes) == 4
    inner = np.tanh(x)
    outer = np.tanh(2 * inner)
    assert_close([slope(x)], [4 * outer * (1 - outer**2) * (1 - inner**2)])


class Halved(layers.Dense):
    """Its weights get half of their true gradients, by a tape that calls the layer again."""

    watches = True

    def call(self, x):
        @tf.custom_gradient
        def halved(x):
            def backward(upstream, variables=None):
                with tf.GradientTape() as tape:
                    tape.watch([x, *variables] if self.watches else x)
                    y = x @ self.kernel + self.bias
                of_x, of_weights = tape.gradient(y, [x, variables], upstream)
                return of_x, [None if each is None else each / 2 for each in of_weights]

            return x @ self.kernel + self.bias, backward

        return halved(x)


def test_a_custom_gradient_reaches_the_weights_that_it_closes_over():
    def model():
        return stack(layers.Dense(4), Halved(3))

    assert_close(ours(model, towers=3), stock(model))


def test_a_custom_gradient_that_leaves_out_a_weight_is_refused():
    class Unwatched(Halved):
        watches = False

    with pytest.raises(UsageError, match=r"tape.watch"), opened(lambda: stack(Unwatched(3))):
        pass
