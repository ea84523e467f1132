"""A corpus as examples: windows on one array of token ids, and the ends that are held out."""

import functools
import hashlib
from dataclasses import replace

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Dataset, Examples, Split

VALIDATION_SHARE = 0.1  # unless --validation_split says otherwise


class Windows(Split):
    """Each example is `context` tokens, and its labels are the tokens that follow each of them.

    For training, a window starts at every token. For evaluation they lie end to end, so that each
    token is predicted once.
    """

    def __init__(self, tokens: np.ndarray, context: int, overlapping: bool) -> None:
        self.tokens, self.context = tokens, context
        self._stride = 1 if overlapping else context

    def __len__(self) -> int:
        return (len(self.tokens) - 1 - self.context) // self._stride + 1

    @property
    def end_to_end(self) -> int:
        """How many windows the text makes with no overlap, which is the length of an epoch."""
        return (len(self.tokens) - 1) // self.context

    def take(self, rows: np.ndarray) -> Examples:
        windows = self._view(self.tokens)[rows]
        return Examples(windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64))

    def all_labels(self) -> np.ndarray:
        return self._view(self.tokens.astype(np.int64))[:, 1:]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.tokens.data).hexdigest()[:16]

    def _view(self, tokens: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(tokens, self.context + 1)[:: self._stride]


def hold_out(dataset: Dataset, test_share: float, validation_share: float) -> Dataset:
    """Cuts the test text from the end, and then the validation text from what is left.

    Each is rounded up to whole windows, so that no token of it is left out or counted twice.
    """
    for name, share in (("test", test_share), ("validation", validation_share)):
        train = dataset.train
        assert isinstance(train, Windows)
        if not share:
            continue
        tokens, context = train.tokens, train.context
        cut = len(tokens) - int(np.ceil(share * len(tokens) / context)) * context
        if cut <= context:
            raise UsageError(
                f"{dataset.name} is too short to hold out {share:g} of it as {name} text and still "
                f"train on a window of {context:,} tokens. Give more text, or lower --context."
            )
        # The last token of the training text is the input from which the first one is predicted.
        held = {name: Windows(tokens[cut - 1 :], context, overlapping=False)}
        dataset = replace(dataset, train=Windows(tokens[:cut], context, overlapping=True), **held)  # type: ignore[arg-type]
    return dataset
