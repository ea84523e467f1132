"""All around cuDNN's kernel, which needs a card: its call beside JAX's, its masks and its check."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.benchmarks import peers
from tests.kernels import reference
from trainer.kernels import cudnn_attention, keras_attention
from trainer.kernels.choice import TOWERS, Kernels
from trainer.kernels.cudnn_attention import Case, FusedAttention

JAX_CALLS = """
import jax, jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

fused.check_cudnn_version = lambda: 91000
fused.check_compute_capability = lambda _: True
fused.is_cuda_compute_capability_equal = lambda _: False
backward = fused._dot_product_attention_bwd_cuda_lowering

def without_the_bias_s_gradient(context, *operands, variadic_args, **options):
    found = backward(context, *operands, variadic_args=(variadic_args[0], False), **options)
    return (*found, operands[3]) if variadic_args[1] else found

lower = fused.mlir.register_lowering
lower(fused._dot_product_attention_bwd_p, without_the_bias_s_gradient, platform="cuda")
for causal, bias in ((True, None), (False, (2, 1, 6, 10))):
    def both(q, k, v, d, b):
        kind = fused.MaskType.CAUSAL if causal else fused.MaskType.NO_MASK
        f = lambda *x: fused.dot_product_attention(*x, b, scale=0.25, mask_type=kind)
        result, back = jax.vjp(f, q, k, v)
        return result, back(d)
    q, k = jnp.ones((2, 6, 4, 8), "bfloat16"), jnp.ones((2, 10, 2, 8), "bfloat16")
    traced = jax.jit(both).trace(q, k, k, q, bias and jnp.ones(bias, "bfloat16"))
    print(traced.lower(lowering_platforms=("cuda",)).as_text())
"""


def stand_in(case, operands, backward):
    """What cuDNN is documented to compute, from the operands in the order that it takes them."""
    query, key, value = (tf.cast(each, tf.float32) for each in operands[:3])
    with tf.GradientTape() as tape:
        tape.watch([query, key, value])
        keys, values = (tf.repeat(x, case.query[2] // case.key[2], 2) for x in (key, value))
        scores = tf.einsum("btnh,bsnh->bnts", query, keys) * case.scale
        scores += tf.cast(operands[5 if backward else 3], tf.float32) if case.bias else 0
        scores += np.where(np.tri(*scores.shape[2:]) + (not case.causal), 0, -np.inf)
        result = tf.einsum("bnts,bsnh->btnh", tf.nn.softmax(scores), values)
    if backward:
        found = tape.gradient(result, [query, key, value], tf.cast(operands[4], tf.float32))
        return [tf.stop_gradient(tf.cast(each, case.dtype)) for each in found]
    return [tf.stop_gradient(tf.cast(result, case.dtype)), tf.reduce_logsumexp(scores, -1)]


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(cudnn_attention, "call", stand_in)
    return Kernels(xla_gpus=frozenset([TOWERS]), fused=FusedAttention((9, 0), "CPU:0"))


def traced(kernels, function, *operands):
    def run(*operands):
        with kernels.installed(), keras_attention.installed([]):
            return function(*operands)

    return tf.function(run, autograph=False)(*operands)


@pytest.mark.parametrize("as_keras", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_masks_and_grouped_heads_reach_the_kernel_rightly(kernels, seed, as_keras):
    operands, options, allowed = reference.case(seed, size=8)
    operands = [tf.cast(each, tf.float16) for each in operands]
    exact = [np.float64(each) for each in operands]
    random = np.random.default_rng(seed)
    upstream, *directions = (random.normal(size=x.shape) for x in (exact[0], *exact))

    def both_passes(*own):
        result = trainer.attention(*own, **options) if not as_keras else keras_op(*own, allowed)
        return result, tf.gradients(result, own, tf.cast(upstream, tf.float16))

    def wanted(*own):
        return reference.attention(*own, allowed, empty_is_mean=as_keras)

    result, gradients = traced(kernels, both_passes, *operands)
    assert kernels.fused.cases
    np.testing.assert_allclose(result, wanted(*exact), atol=3e-3)
    slope = sum(np.sum(np.float64(g) * d) for g, d in zip(gradients, directions, strict=True))
    assert slope == pytest.approx(reference.slope(wanted, exact, upstream, directions), abs=0.05)


def keras_op(query, key, value, allowed):
    return keras.ops.dot_product_attention(query, key, value, mask=allowed)


def test_a_gradient_penalty_has_plain_attention_s_gradient(kernels):
    def penalty(x):
        inner = tf.gradients(trainer.attention(x, x, x, causal=True) ** 2, x)[0]
        return tf.gradients(inner**2, x)[0]

    x = tf.cast(reference.case(0, size=8)[0][0] / 2, tf.float16)
    found, wanted = traced(kernels, penalty, x), traced(Kernels(), penalty, tf.cast(x, tf.float64))
    assert kernels.fused.cases
    assert np.linalg.norm(np.float64(found) - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "capability", "is_fused"),
    [
        ((1, 4, 1, 256), "bfloat16", {}, (9, 0), True),
        ((1, 4, 1, 256), "bfloat16", {}, (8, 0), False),
        ((1, 4, 1, 12), "bfloat16", {}, (9, 0), False),
        ((1, 4, 1, 8), "float32", {}, (9, 0), False),
        ((1, 4, 1, 8), "bfloat16", {"dropout": 0.1, "seed": 1}, (9, 0), False),
        ((1, 5, 1, 8), "bfloat16", {"mask": np.ones((1, 1, 5), bool)}, (9, 0), False),
        ((1, 1026, 1, 8), "float16", {"mask": np.ones((1, 1, 1026), bool)}, (9, 0), False),
    ],
)
def test_it_is_used_only_where_it_applies(kernels, shape, dtype, options, capability, is_fused):
    own = Kernels(xla_gpus=kernels.xla_gpus, fused=FusedAttention(capability, None))
    traced(own, lambda x: trainer.attention(x, x, x, **options), tf.ones(shape, dtype))
    assert bool(own.fused.cases) == is_fused


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda case, backward: case, None),
        (lambda case, backward: case._replace(causal=False), "gives a result that is"),
        (lambda c, backward: c._replace(scale=c.scale * (1 + backward / 4)), "gives a gradient"),
    ],
)
def test_a_kernel_that_is_off_is_found_and_dropped(kernels, monkeypatch, capsys, fault, words):
    def faulty(case, operands, backward):
        return stand_in(fault(case, backward), operands, backward)

    monkeypatch.setattr(cudnn_attention, "call", faulty)
    (x, *_), _, _ = reference.case(0, size=8)
    half = tf.cast(x, tf.bfloat16)
    result = kernels.checked(
        lambda: traced(kernels, lambda x: trainer.attention(x, x, x, causal=True), half)
    )
    warned = capsys.readouterr().err
    assert (words in warned and not kernels.fused.cases) if words else kernels.fused.cases
    wanted = reference.attention(*[np.float64(half)] * 3, np.tri(x.shape[1], dtype=bool))
    np.testing.assert_allclose(np.float64(result), wanted, atol=0.03)


def test_a_single_query_is_checked_too(kernels):
    query, key = tf.ones([2, 1, 2, 8], tf.bfloat16), tf.ones([2, 6, 2, 8], tf.bfloat16)
    kernels.checked(lambda: traced(kernels, lambda q, k: trainer.attention(q, k, k), query, key))
    assert [case.query for case in kernels.fused.cases] == [(2, 1, 2, 8)]


def custom_calls(text):
    """Each call's target, types and layouts, and its settings."""
    pattern = r'custom_call @"?(__cudnn[$\w]+)"?\((.*?)\) (\{.*?\]\s*\}) : (\(.*?\) -> \(.*?\))'
    for target, _, attributes, types in re.findall(pattern, text, re.DOTALL):
        quoted = re.search(r'backend_config = "(.*?[^\\])",', attributes)[1]
        settings = json.loads(quoted.replace("\\22", '"').replace('\\"', '"'))
        layouts = re.findall(r"dense<\[?([\d, ]+)\]?>", attributes)
        yield (target, types, layouts), settings["cudnn_fmha_backend_config"]


def is_within(own, others):
    if isinstance(own, dict):
        return all(is_within(value, others[key]) for key, value in own.items())
    return list(map(str, np.ravel(own))) == list(map(str, np.ravel(others)))


def test_the_calls_are_those_that_jax_makes():
    peers.skip_without("jax")
    done = peers.run_in_peers(JAX_CALLS)
    assert done.returncode == 0, done.stderr
    ours = []
    for causal, bias in ((True, None), (False, (2, 1, 6, 10))):
        case = Case(tf.bfloat16, (2, 6, 4, 8), (2, 10, 2, 8), 0.25, causal, bias)
        q, k, b = (tf.TensorSpec(shape, tf.bfloat16) for shape in (case.query, case.key, bias))
        statistics, given = tf.TensorSpec((2, 4, 6)), [b] * bool(bias)
        ours += custom_calls(cudnn_attention.module(case, [q, k, k, *given], [q, statistics]))
        backward = [q, k, k, statistics, q, *given, q]
        ours += custom_calls(cudnn_attention.module(case, backward, [q, k, k]))
    theirs = {call[0]: (call, settings) for call, settings in custom_calls(done.stdout)}
    assert len(ours) == len(theirs) == 4
    for call, settings in ours:
        assert call == theirs[call[0]][0] and is_within(settings, theirs[call[0]][1])
