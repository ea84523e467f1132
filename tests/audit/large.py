"""Models whose memory can be worked out by hand."""

import keras
from keras import layers

REPEATS, WIDTH = 100, 64


def repeating(spec, blocks=6):
    """Each of its layers gives REPEATS x WIDTH floats an example."""
    inputs = keras.Input(spec.input_shape)
    x = layers.RepeatVector(REPEATS)(layers.Dense(WIDTH)(inputs))
    for number in range(blocks):
        dense = [layers.Dense(WIDTH, "tanh", use_bias=False) for _ in range(4)]
        x = keras.Sequential(dense, name=f"unit_{number}")(x)
    return keras.Model(inputs, layers.Dense(spec.num_classes)(layers.GlobalAvgPool1D()(x)))


def flat(spec, nested=False):
    """A transformer in which only the attention has layers inside, and most memory is elsewhere."""
    inputs = keras.Input(spec.input_shape)
    repeated = layers.RepeatVector(REPEATS)(layers.Dense(WIDTH)(inputs))
    x = rows = keras.Input((REPEATS, WIDTH)) if nested else repeated
    for _ in range(4):
        x = layers.Add()([x, layers.MultiHeadAttention(1, 8)(x, x)])
        x = layers.Add()([x, layers.Dense(WIDTH)(layers.Dense(8 * WIDTH, "gelu")(x))])
    if nested:
        x = keras.Model(rows, x, name="encoder")(repeated)
    return keras.Model(inputs, layers.Dense(spec.num_classes)(layers.GlobalAvgPool1D()(x)))


def heavy(spec, blocks=8, width=512):
    """Nearly all of its memory is weights, their gradients and the optimizer's state."""
    x = inputs = keras.Input(spec.input_shape)
    for _ in range(blocks + 1):
        x = layers.Dense(width, "tanh")(x)
    return keras.Model(inputs, layers.Dense(spec.num_classes)(layers.Dropout(0.1)(x)))
