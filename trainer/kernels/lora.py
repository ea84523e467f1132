"""A dense layer's adapter as two thin products, where Keras adds it to the whole kernel.

That sum would have a gradient of the kernel's size.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from trainer.base import keras_internals, patches


def installed() -> contextlib.AbstractContextManager[None]:
    return patches.DENSE.wrapped(_dense)


def _dense(
    stock: Callable[..., Any], layer: keras.Layer, inputs: Any, *more: Any, **named: Any
) -> Any:
    if not layer.lora_enabled or layer.quantization_mode:
        return stock(layer, inputs, *more, **named)
    first, second = (
        keras.ops.cast(factor, layer.compute_dtype)
        for factor in (layer.lora_kernel_a, layer.lora_kernel_b)
    )
    thin = keras.ops.matmul(inputs, first)
    if layer.lora_alpha != layer.lora_rank:
        thin *= layer.lora_alpha / layer.lora_rank
    x = keras.ops.matmul(inputs, keras_internals.own_kernel(layer)) + keras.ops.matmul(thin, second)
    return layer.activation(x if layer.bias is None else x + layer.bias)
