"""What the peers of `gpt` share: the sizes and settings of `--config=shakespeare`, and its data."""

from collections.abc import Iterable

import numpy as np

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, VOCABULARY = 4, 4, 128, 64, 12, 65
RATE, BETAS, EPSILON, DECAY, CLIP_NORM = 0.001, (0.9, 0.99), 1e-8, 0.1, 1.0


def blocks(paths: Iterable[str]) -> list[str]:
    return [f"block{number}" for number in range(sum(path.endswith("/qkv") for path in paths))]


def first_weights(seed: int = 0) -> dict[str, np.ndarray]:
    matrices = {"tokens/embeddings": (VOCABULARY, WIDTH), "positions/embeddings": (CONTEXT, WIDTH)}
    gains = ["norm/gain"]
    for block in (f"block{number}" for number in range(LAYERS)):
        gains += [f"{block}/attention_gain", f"{block}/mlp_gain"]
        for name, rows, columns in (
            ("qkv", 1, 3),
            ("projection", 1, 1),
            ("up", 1, 4),
            ("down", 4, 1),
        ):
            matrices[f"{block}/{name}"] = rows * WIDTH, columns * WIDTH
    random = np.random.default_rng(seed)
    weights = {path: random.normal(0, 0.02, shape) for path, shape in matrices.items()}
    for path in weights:
        if path.endswith(("projection", "down")):  # These add to the residual stream.
            weights[path] /= np.sqrt(2 * LAYERS)
    weights |= {path: np.ones(WIDTH) for path in gains}
    return {path: value.astype(np.float32) for path, value in weights.items()}


def batches() -> np.ndarray:
    """The peers are spared the cutting of windows and the schedule, which our step has."""
    return np.random.default_rng(0).integers(0, VOCABULARY, (1000, BATCH, CONTEXT + 1))
