"""A Llama's training step written plainly in JAX: mixed bfloat16, recomputed blocks and AdamW."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_ROWS = ("data", "fsdp")
_BY_OUTPUTS, _BY_INPUTS = ("fsdp", "model"), ("model", "fsdp")


def compiled(
    config: Mapping[str, Any],
    devices: Sequence[Any],
    sizes: Mapping[str, int],
    rows: int,
    length: int,
) -> Any:
    """`config` is the Hub's config.json, and `sizes` has the axes data, fsdp and model."""
    names = (*_ROWS, "model")
    mesh = Mesh(np.reshape(devices, [sizes.get(name, 1) for name in names]), names)
    width, hidden = config["hidden_size"], config["intermediate_size"]
    heads, tokens = config["num_attention_heads"], config["vocab_size"]

    def array(shape: Sequence[int], axes: Sequence[Any] = (), dtype: str = "float32") -> Any:
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes))
        )

    def by_rows(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(_ROWS)))

    @jax.checkpoint
    def block(x: jax.Array, w: Any) -> jax.Array:
        normed = _norm(x, w["first"])
        q, k, v = (_times(normed, w[name]).reshape(rows, length, heads, -1) for name in "qkv")
        mixed = jax.nn.dot_product_attention(_turned(q), _turned(k), v, is_causal=True)
        x = by_rows(x + _times(mixed.reshape(x.shape), w["out"]))
        normed = _norm(x, w["second"])
        gated = jax.nn.silu(_times(normed, w["gate"])) * _times(normed, w["up"])
        return by_rows(x + _times(gated, w["down"]))

    def loss(w: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        x = by_rows(w["tokens"].astype(jnp.bfloat16)[inputs])
        for each in w["blocks"]:
            x = block(x, each)
        logits = _times(_norm(x, w["norm"]), w["head"].T).astype(jnp.float32)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, tokens)).sum(-1).mean()

    def step(w: Any, m: Any, v: Any, count: jax.Array, *batch: jax.Array) -> Any:
        value, g = jax.value_and_grad(loss)(w, *batch)
        scale = jnp.minimum(1, jax.lax.rsqrt(sum((x * x).sum() for x in jax.tree.leaves(g))))
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * scale * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * (scale * g) ** 2, v, g)
        rate = 5e-5 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        return (
            jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), w, m, v),
            m,
            v,
            value,
        )

    gain, table = array([width]), array([tokens, width], _BY_INPUTS)
    of_block = {name: array([width, width], _BY_OUTPUTS) for name in "qkv"}
    of_block |= {name: array([width, hidden], _BY_OUTPUTS) for name in ("gate", "up")}
    of_block |= {
        "out": array([width, width], _BY_INPUTS),
        "down": array([hidden, width], _BY_INPUTS),
    }
    of_block |= {"first": gain, "second": gain}
    blocks = [of_block] * config["num_hidden_layers"]
    weights = {"tokens": table, "head": table, "norm": gain, "blocks": blocks}
    ids, where = (
        array([rows, length], [_ROWS], "int32"),
        jax.tree.map(lambda x: x.sharding, weights),
    )
    function = jax.jit(step, donate_argnums=(0, 1, 2), out_shardings=(where, where, where, None))
    return function.lower(weights, weights, weights, array([]), ids, ids).compile()


def _times(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return x @ matrix.astype(x.dtype)


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5) * gain).astype(
        x.dtype
    )


def _turned(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cosines, sines = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cosines - second * sines, second * cosines + first * sines], -1)
