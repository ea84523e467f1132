"""`gpt` and its recipe in JAX: the whole loop under one `jit`, with donated buffers."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers import gpt_recipe as recipe
from benchmarks.peers.serving import Run


def _loss(weights: Any, windows: Any) -> Any:
    def norm(x: Any, path: str) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weights[path]

    table, (rows, context) = weights["tokens/embeddings"], windows[:, 1:].shape
    x = (table[windows[:, :-1]] + weights["positions/embeddings"]).reshape(rows * context, -1)
    for block in recipe.blocks(weights):
        qkv = norm(x, f"{block}/attention_gain") @ weights[f"{block}/qkv"]
        by_head = qkv.reshape(rows, context, 3, recipe.HEADS, -1).transpose(2, 0, 3, 1, 4)
        queries, keys, values = by_head
        scores = queries * queries.shape[-1] ** -0.5 @ keys.mT
        mixed = jax.nn.softmax(jnp.where(jnp.tri(context, dtype=bool), scores, -1e30)) @ values
        x += mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ weights[f"{block}/projection"]
        hidden = norm(x, f"{block}/mlp_gain") @ weights[f"{block}/up"]
        x += hidden * (0.5 + 0.5 * jax.lax.erf(hidden * 0.5**0.5)) @ weights[f"{block}/down"]
    scores = jax.nn.log_softmax(norm(x, "norm/gain") @ table.T)
    return -jnp.take_along_axis(scores, windows[:, 1:].reshape(-1, 1), 1).mean()


@functools.partial(jax.jit, donate_argnums=0)
def _step(state: Any, windows: Any) -> Any:
    (weights, means, squares, count), (beta_1, beta_2) = state, recipe.BETAS
    loss, gradients = jax.value_and_grad(_loss)(weights, windows)
    norm = jnp.sqrt(sum(jnp.sum(each**2) for each in gradients.values()))
    gradients = jax.tree.map(lambda g: g * jnp.minimum(recipe.CLIP_NORM / norm, 1), gradients)
    means = jax.tree.map(lambda m, g: beta_1 * m + (1 - beta_1) * g, means, gradients)
    squares = jax.tree.map(lambda s, g: beta_2 * s + (1 - beta_2) * g * g, squares, gradients)
    count += 1
    rate = recipe.RATE * jnp.sqrt(1 - beta_2**count) / (1 - beta_1**count)

    def moved(weight: Any, mean: Any, square: Any) -> Any:
        kept = 1 - recipe.RATE * recipe.DECAY * (weight.ndim == 2)
        return kept * weight - rate * mean / (jnp.sqrt(square) + recipe.EPSILON)

    return (jax.tree.map(moved, weights, means, squares), means, squares, count), loss


class Training:
    def __init__(self, first: Mapping[str, np.ndarray]) -> None:
        weights = {path: jnp.array(value) for path, value in first.items()}
        means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
        self.state = weights, means, squares, jnp.zeros((), jnp.float32)

    def step(self, windows: np.ndarray) -> Any:
        self.state, loss = _step(self.state, windows)
        return loss


@functools.partial(jax.jit, donate_argnums=0)
def _steps(state: Any, count: Any, batches: Any) -> Any:
    return jax.lax.fori_loop(0, count, lambda n, s: _step(s, batches[n % len(batches)])[0], state)


def loop() -> Run:
    """All steps are in one call, as a call for each would allocate its scratch memory anew."""
    training, batches = Training(recipe.first_weights()), jnp.asarray(recipe.batches())

    def run(steps: int) -> None:
        training.state = jax.block_until_ready(_steps(training.state, steps, batches))

    return run
