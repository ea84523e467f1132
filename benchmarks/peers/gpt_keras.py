"""`gpt` with Keras's own layers, and with its own loop, to tell what each of ours gains."""

import keras
import tensorflow as tf
from trainer.models import gpt
from trainer.models.text.transformer import Positions

from benchmarks.peers import gpt_recipe as recipe
from benchmarks.peers.keras_fit import Clock
from benchmarks.peers.serving import Run
from trainer import DataSpec

_STEPS_PER_EXECUTION = 4


def stock(spec: DataSpec) -> keras.Model:
    def norm(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.LayerNormalization(epsilon=1e-5, center=False)(x)

    width, heads = recipe.WIDTH, recipe.HEADS
    embedding = keras.layers.ReversibleEmbedding(spec.num_classes, width)
    tokens = keras.Input(spec.input_shape, dtype="int64")
    x = Positions()(embedding(tokens))
    for _ in range(recipe.LAYERS):
        normed = norm(x)
        attention = keras.layers.MultiHeadAttention(heads, width // heads, use_bias=False)
        x += attention(normed, normed, use_causal_mask=True)
        hidden = keras.layers.Dense(4 * width, "gelu", use_bias=False)(norm(x))
        x += keras.layers.Dense(width, use_bias=False)(hidden)
    return keras.Model(tokens, embedding(norm(x), reverse=True))


def fit(_: str) -> Run:
    shape = (recipe.CONTEXT,)
    made = gpt.build(DataSpec(shape, recipe.VOCABULARY, "int64", shape, label_dtype="int64")).model
    optimizer = keras.optimizers.AdamW(
        recipe.RATE, recipe.DECAY, *recipe.BETAS, recipe.EPSILON, global_clipnorm=recipe.CLIP_NORM
    )
    optimizer.exclude_from_weight_decay(var_names=["gain"])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    made.compile(optimizer, loss, jit_compile=True, steps_per_execution=_STEPS_PER_EXECUTION)
    windows, clock = recipe.batches(), Clock()
    batches = tf.data.Dataset.from_tensor_slices((windows[..., :-1], windows[..., 1:]))
    batches = batches.repeat().prefetch(tf.data.AUTOTUNE)

    def run(steps: int) -> float:
        done = -(-steps // _STEPS_PER_EXECUTION) * _STEPS_PER_EXECUTION
        made.fit(batches, steps_per_epoch=done, shuffle=False, verbose=0, callbacks=[clock])
        return clock.seconds * steps / done

    return run
