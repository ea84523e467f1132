"""Reads a model's config.json, and refuses whatever our layers would not compute as it says."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer import UsageError

_LLAMAS = ("llama", "mistral", "qwen2")
# Settings that would change the arithmetic, each with the values that are followed here.
_OF_GPT2 = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_OF_LLAMA = {"hidden_act": ("silu",), "partial_rotary_factor": (1,), "rope_interleaved": (False,)}


@dataclass(frozen=True)
class Architecture:
    is_gpt2: bool
    vocabulary: int
    width: int
    hidden: int  # of a block's perceptron
    layers: int
    heads: int
    key_heads: int
    head_size: int
    positions: int  # the longest context
    epsilon: float
    is_tied: bool  # whether the table of tokens also gives the logits
    biased: tuple[str, ...] = ()  # the projections of a Llama that have a bias
    window: int | None = None  # of sliding attention
    frequencies: tuple[float, ...] = ()  # of rotary positions
    dropouts: tuple[float, float, float] = (0, 0, 0)  # of embeddings, attention, and residuals


def of(config: Mapping[str, Any], name: str) -> Architecture:
    kind = config.get("model_type")
    if kind != "gpt2" and kind not in _LLAMAS:
        named = (config.get("architectures") or [kind])[0]
        raise UsageError(
            f"{name} is a {named}, and the architectures here are GPT-2, Llama, Mistral and Qwen2. "
            "Use one of those, or build it in Keras and name it as FILE.py:NAME."
        )
    followed = {**(_OF_GPT2 if kind == "gpt2" else _OF_LLAMA), "quantization_config": (None,)}
    for key, values in followed.items():
        if config.get(key) is not None and config[key] not in values:
            raise _unsupported(name, f"{key}={config[key]!r:.60}")
    try:
        return _gpt2(config) if kind == "gpt2" else _llama(config, name)
    except KeyError as error:
        raise UsageError(f"The config.json of {name} has no {error}. Save it again.") from None


def _gpt2(config: Mapping[str, Any]) -> Architecture:
    width, heads = config["n_embd"], config["n_head"]
    return Architecture(
        True,
        config["vocab_size"],
        width,
        config.get("n_inner") or 4 * width,
        config["n_layer"],
        heads,
        heads,
        width // heads,
        config["n_positions"],
        config.get("layer_norm_epsilon", 1e-5),
        config.get("tie_word_embeddings", True),
        dropouts=(*(config.get(f"{n}_pdrop", 0.1) for n in ("embd", "attn", "resid")),),
    )


def _llama(config: Mapping[str, Any], name: str) -> Architecture:
    kind, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim") or width // heads
    biased = ["q_proj", "k_proj", "v_proj"] if kind == "qwen2" else []
    if kind == "llama" and config.get("attention_bias"):
        biased += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if kind == "llama" and config.get("mlp_bias"):
        biased += ["gate_proj", "up_proj", "down_proj"]
    if kind == "qwen2" and config.get("use_sliding_window"):
        raise _unsupported(name, "use_sliding_window=true")
    return Architecture(
        False,
        config["vocab_size"],
        width,
        config["intermediate_size"],
        config["num_hidden_layers"],
        heads,
        config.get("num_key_value_heads") or heads,
        size,
        config["max_position_embeddings"],
        config.get("rms_norm_eps", 1e-6),
        config.get("tie_word_embeddings", False),
        tuple(biased),
        config.get("sliding_window", 4096) if kind == "mistral" else None,
        tuple(_frequencies(config, size, name)),
        (0, config.get("attention_dropout", 0), 0),
    )


def _frequencies(config: Mapping[str, Any], size: int, name: str) -> np.ndarray:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10_000)
    plain = float(base) ** -(np.arange(0, size, 2) / size)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind in ("default", "linear") and rope.get("partial_rotary_factor", 1) == 1:
        return plain / (rope["factor"] if kind == "linear" else 1)
    if kind != "llama3":
        raise _unsupported(name, f"rotary positions of the kind {kind!r}")
    # Slow waves are stretched by the factor, fast ones stay, and those between are blended.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / rope["factor"])


def _unsupported(name: str, what: str) -> UsageError:
    return UsageError(f"{name} has {what}, which is not followed here. Use another model.")
