"""Texts for the preset that times an embedding's placement, so that it needs no download."""

import numpy as np

_VOCABULARY, _WORDS = 50_000, 20
_TELLING = (20, 21)


def data(rows: int = 20_000) -> tuple[np.ndarray, np.ndarray]:
    """A text is positive if it holds one of two words.

    Words follow Zipf's law, so a batch repeats rows of the table as real text does.
    """
    odds = 1 / np.arange(1, _VOCABULARY + 1)
    words = np.random.default_rng(0).choice(_VOCABULARY, (rows, _WORDS), p=odds / odds.sum())
    texts = np.array([" ".join(f"w{word}" for word in text) for text in words.tolist()])
    return texts, np.asarray(np.isin(words, _TELLING).any(1), np.int64)
