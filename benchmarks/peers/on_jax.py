"""Serves JAX: resident data, donated buffers, and where it pays the whole loop under one `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.peers import gpt_jax, serving
from benchmarks.peers.serving import BATCH, Run

_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "mlp": [(784, 128), (128, 10)],
    "cifar_cnn": [(5, 5, 3, 64), (5, 5, 64, 64), (2304, 384), (384, 192), (192, 10)],
}


def _features(weights: Any, x: Any) -> Any:
    def conv(x: Any, kernel: Any, bias: Any) -> Any:
        return jax.nn.relu(
            lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            + bias
        )

    def pool(x: Any) -> Any:
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    def norm(x: Any) -> Any:
        band = abs(np.arange(64)[:, None] - np.arange(64)) <= serving.LRN_RADIUS
        return (
            x * (1 + (x * x) @ (band * serving.LRN_ALPHA).astype(np.float32)) ** -serving.LRN_BETA
        )

    return pool(norm(conv(norm(pool(conv(x, *weights[0]))), *weights[1]))).reshape(len(x), -1)


def _loss(weights: Any, x: Any, labels: Any) -> Any:
    if x.ndim == 4:
        x, weights = _features(weights, x), weights[2:]
    for kernel, bias in weights[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    scores = jax.nn.log_softmax(x @ weights[-1][0] + weights[-1][1])
    return -jnp.take_along_axis(scores, labels[:, None], 1).mean()


def loop(model: str) -> Run:
    if model == "gpt":
        return gpt_jax.loop()
    random = np.random.default_rng(0)
    data: Any = [jnp.asarray(array) for array in serving.floats(model)]
    order = jnp.asarray(random.permutation(len(data[1])).reshape(-1, BATCH[model]))
    weights: Any = [
        (jnp.asarray(random.normal(0, 0.03, s), jnp.float32), jnp.zeros(s[-1]))
        for s in _SHAPES[model]
    ]
    state = weights, jax.tree.map(jnp.zeros_like, weights)

    def step(state: Any, number: Any, data: Any) -> Any:
        rows = order[number % len(order)]
        gradients = jax.grad(_loss)(state[0], data[0][rows], data[1][rows])
        velocities = jax.tree.map(lambda v, g: serving.MOMENTUM * v + g, state[1], gradients)
        return jax.tree.map(lambda w, v: w - serving.RATE * v, state[0], velocities), velocities

    one = jax.jit(step, donate_argnums=0)
    many = jax.jit(
        lambda state, n, data: lax.fori_loop(0, n, lambda i, s: step(s, i, data), state),
        donate_argnums=0,
    )

    def run(steps: int) -> None:
        nonlocal state
        if model == "mlp":
            state = many(state, steps, data)
        else:  # XLA's convolutions crawl inside a loop on a CPU
            for number in range(steps):
                state = one(state, number, data)
        jax.block_until_ready(state)

    return run


if __name__ == "__main__":
    serving.serve({"JAX, jitted": loop})
