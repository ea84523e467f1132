"""A ResNet-18 for 32x32 pictures and a U-Net for 64x64 ones, in stock layers as a user has them."""

from typing import Any

import keras
from keras import layers

from benchmarks.peers.serving import RESNET_WIDTHS, UNET_WIDTHS


def _normed(x: Any, filters: int, size: int = 3, stride: int = 1) -> Any:
    x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
    return layers.BatchNormalization()(x)


def resnet18(spec: Any = None) -> keras.Model:
    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(_normed(inputs, RESNET_WIDTHS[0]))
    for width in RESNET_WIDTHS:
        stride = 1 if width == x.shape[-1] else 2
        branch = _normed(layers.ReLU()(_normed(x, width, 3, stride)), width)
        x = layers.ReLU()(layers.Add()([branch, x if stride == 1 else _normed(x, width, 1, 2)]))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def unet(spec: Any = None) -> keras.Model:
    def block(x: Any, width: int) -> Any:
        return layers.ReLU()(_normed(layers.ReLU()(_normed(x, width)), width))

    x = inputs = keras.Input((64, 64, 3))
    skips = []
    for width in UNET_WIDTHS[:-1]:
        skips.append(block(x, width))
        x = layers.MaxPool2D()(skips[-1])
    x = block(x, UNET_WIDTHS[-1])
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(10, 1)(x))


NETWORKS = {"resnet18": resnet18, "unet": unet}
