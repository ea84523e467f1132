"""Tiny random models in the Hub's form, and their arithmetic in NumPy's float64."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

WORDS = ["<end>", "<user>", "<assistant>", "<system>", *"abcdefghijklmnopqrstuvwxyz", " ", "\n"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_LLAMA = {
    "vocab_size": 36,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gpt2": {"vocab_size": 36, "n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 64}
    | dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0),
    "llama": _LLAMA
    | {
        "tie_word_embeddings": True,
        "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64},
    },
    "qwen2": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 3},
}


def save(folder, kind, seed=0, **changes):
    """Gives the tensors."""
    config, random = CONFIGS[kind] | {"model_type": kind} | changes, np.random.default_rng(seed)
    tensors = {
        name: (random.normal(0, 0.3, shape) + ("ln_" in name or "norm" in name)).astype("float32")
        for name, shape in _shapes(kind, config).items()
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(WORDS)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tensors


def _shapes(kind, config):
    if kind == "gpt2":
        each = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32)}
        each |= {"mlp.c_proj": (32, 8), "ln_1": (8,), "ln_2": (8,)}
        own = {f"h.{n}.{name}": shape for n in (0, 1) for name, shape in each.items()} | {
            "ln_f": (8,)
        }
        found = {f"{name}.weight": shape for name, shape in own.items()}
        found |= {f"{name}.bias": shape[-1:] for name, shape in own.items()}
        return found | {"wte.weight": (36, 8), "wpe.weight": (64, 8)}
    each = {
        f"self_attn.{n}_proj.weight": (rows, 8) for n, rows in zip("qkv", (16, 8, 8), strict=True)
    }
    each |= {n.replace("weight", "bias"): s[:1] for n, s in each.items() if kind == "qwen2"}
    each |= {"self_attn.o_proj.weight": (8, 16), "mlp.down_proj.weight": (8, 12)}
    each |= {f"mlp.{n}_proj.weight": (12, 8) for n in ("gate", "up")}
    each |= {f"{n}_layernorm.weight": (8,) for n in ("input", "post_attention")}
    found = {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in each.items()}
    found |= {"model.embed_tokens.weight": (36, 8), "model.norm.weight": (8,)}
    return found | ({} if config.get("tie_word_embeddings") else {"lm_head.weight": (36, 8)})


def logits(kind, tensors, tokens):
    """For one document."""
    w = {
        n.removeprefix("transformer.").removeprefix("model."): np.float64(v)
        for n, v in tensors.items()
    }
    return _gpt2(w, tokens) if kind == "gpt2" else _llama(kind, w, tokens)


def _attended(q, k, v, window=None):
    distance = np.subtract.outer(*[np.arange(len(q))] * 2)
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[2])
    weights = np.exp(scores) * ((distance >= 0) & (distance < (window or len(q))))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v).reshape(len(q), -1)


def _gpt2(w, tokens):
    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for own in "h.0", "h.1":
        qkv = dense(norm(x, f"{own}.ln_1"), f"{own}.attn.c_attn").reshape(len(x), 3, 2, 4)
        x = x + dense(_attended(*qkv.swapaxes(0, 1)), f"{own}.attn.c_proj")
        h = dense(norm(x, f"{own}.ln_2"), f"{own}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(h, f"{own}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def _llama(kind, w, tokens):
    def dense(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-3) * w[f"{name}.weight"]

    speeds = np.array([1, 50**-0.5])
    if kind == "llama":  # the second wave's length lies between 64 / 4 and 64
        share = (64 * speeds[1] / (2 * np.pi) - 1) / (4 - 1)
        speeds[1] *= (1 - share) / 4 + share

    def turned(x):
        pairs = (x[..., :2] + 1j * x[..., 2:]) * np.exp(
            1j * np.arange(len(x))[:, None, None] * speeds
        )
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = w["embed_tokens.weight"][tokens]
    for own in "layers.0", "layers.1":
        h = norm(x, f"{own}.input_layernorm")
        q, k, v = (dense(h, f"{own}.self_attn.{n}_proj").reshape(len(x), -1, 4) for n in "qkv")
        mixed = _attended(turned(q), turned(k), v, CONFIGS[kind].get("sliding_window"))
        x = x + dense(mixed, f"{own}.self_attn.o_proj")
        h = norm(x, f"{own}.post_attention_layernorm")
        gate, up = dense(h, f"{own}.mlp.gate_proj"), dense(h, f"{own}.mlp.up_proj")
        x = x + dense(gate / (1 + np.exp(-gate)) * up, f"{own}.mlp.down_proj")
    return norm(x, "norm") @ w.get("lm_head.weight", w["embed_tokens.weight"]).T
