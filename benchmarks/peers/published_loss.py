"""Trains the recipe of `--config=shakespeare` in PyTorch, and scores it in two ways.

    PYTHON_WITH_TORCH -m benchmarks.peers.published_loss tiny_shakespeare.txt

We report the loss of the whole validation text. nanoGPT's published figure is the loss of 20 random
batches of it, so the table also gives how far such an estimate strays.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers import gpt_recipe as recipe
from benchmarks.peers import gpt_torch

_STEPS, _WARM_UP, _LAST_RATE, _ESTIMATE_BATCHES = 2000, 100, 0.0001, 20


def _windows(ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return ids[starts[:, None] + np.arange(recipe.CONTEXT + 1)]


def _rate(step: int) -> float:
    if step < _WARM_UP:
        return recipe.RATE * (step + 1) / (_WARM_UP + 1)
    left = (1 + math.cos(math.pi * (step - _WARM_UP) / (_STEPS - _WARM_UP))) / 2
    return _LAST_RATE + left * (recipe.RATE - _LAST_RATE)


def _trained(ids: np.ndarray, seed: int) -> gpt_torch.Weights:
    training = gpt_torch.Training(recipe.first_weights(seed))
    random = np.random.default_rng([seed, 1])
    for step in range(_STEPS):
        starts = random.integers(len(ids) - recipe.CONTEXT, size=recipe.BATCH)
        training.step(_windows(ids, starts), _rate(step))
    return training.weights


@torch.no_grad()
def _losses(weights: gpt_torch.Weights, ids: np.ndarray) -> np.ndarray:
    """Of each window, with the windows end to end."""
    windows = _windows(ids, np.arange(0, len(ids) - recipe.CONTEXT, recipe.CONTEXT))
    rows = torch.from_numpy(windows).split(1)
    return np.array([gpt_torch.loss(weights, row, recipe.HEADS) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    _, ids = np.unique(list(options.text.read_text("utf-8")), return_inverse=True)
    train, validation = np.split(ids, [int(0.9 * len(ids))])
    print("| Seed | Loss of the whole text | Standard error of 20 batches |\n|---|---|---|")
    for seed in range(options.seeds):
        losses = _losses(_trained(train, seed), validation)
        error = losses.std() / math.sqrt(_ESTIMATE_BATCHES * recipe.BATCH)
        print(f"| {seed} | {losses.mean():.3f} | {error:.3f} |", flush=True)


if __name__ == "__main__":
    main()
