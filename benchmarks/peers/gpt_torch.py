"""`gpt` and its recipe in PyTorch: fused attention, layer norms and AdamW, and no data loader."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

from benchmarks.peers import gpt_recipe as recipe
from benchmarks.peers.serving import Run

Weights = Mapping[str, torch.Tensor]


def loss(weights: Weights, windows: torch.Tensor, heads: int) -> torch.Tensor:
    """The weights have our paths and layouts. A window is one token longer than the context."""

    def norm(x: torch.Tensor, path: str) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], weights[path])

    table = weights["tokens/embeddings"]
    x = functional.embedding(windows[:, :-1], table) + weights["positions/embeddings"]
    for block in recipe.blocks(weights):
        qkv = norm(x, f"{block}/attention_gain") @ weights[f"{block}/qkv"]
        by_head = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, 2))
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ weights[f"{block}/projection"]
        hidden = functional.gelu(norm(x, f"{block}/mlp_gain") @ weights[f"{block}/up"])
        x = x + hidden @ weights[f"{block}/down"]
    logits = functional.linear(norm(x, "norm/gain"), table)
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def adamw(
    weights: Weights, rate: float | torch.Tensor, epsilon: float, **options: bool
) -> torch.optim.AdamW:
    groups = [
        {"params": [w for w in weights.values() if w.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, recipe.DECAY), (1, 0.0))
    ]
    return torch.optim.AdamW(groups, rate, recipe.BETAS, epsilon, fused=True, **options)


class Training:
    def __init__(self, first: Mapping[str, np.ndarray], compiled: bool = False) -> None:
        self.weights = {path: torch.tensor(v, requires_grad=True) for path, v in first.items()}
        self._optimizer = adamw(self.weights, recipe.RATE, recipe.EPSILON)
        self._loss = torch.compile(loss, dynamic=False) if compiled else loss

    def step(self, windows: np.ndarray, rate: float = recipe.RATE) -> torch.Tensor:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.zero_grad()
        value = self._loss(self.weights, torch.from_numpy(windows), recipe.HEADS)
        value.backward()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), recipe.CLIP_NORM, foreach=True)
        self._optimizer.step()
        return value.detach()


def loop(compiled: bool) -> Run:
    training, batches = (
        Training(recipe.first_weights(), compiled),
        itertools.cycle(recipe.batches()),
    )
    return lambda steps: [training.step(windows) for windows in itertools.islice(batches, steps)]
