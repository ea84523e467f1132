"""Continues a text with a model that was trained on a corpus, one token at a time."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.assembly.experiment import Experiment
from trainer.assembly.trained import Trained
from trainer.base.errors import UsageError
from trainer.input import vocabulary
from trainer.input.stored import Storer
from trainer.input.windows import Windows
from trainer.models.hub.causal import CausalModel
from trainer.randomness import LayerDraws
from trainer.report.sample import Sample
from trainer.serving.names import LOGITS, OUTPUTS, PROBABILITIES, TEMPERATURE, TOKENS
from trainer.serving.predictor import Predictor

_MOST_OFF_A_MESH = 1 << 28  # weights
_PROMPT_TOKENS = 32  # of the report's sample


class NoNextToken(UsageError):
    """The model's outputs are not a score for each token at each position."""


class _Cached:
    """Gives the next logits of a pretrained model, from the keys and values that it has kept."""

    def __init__(self, trained: Trained, size: int) -> None:
        network, self._size = trained.network, size
        model: CausalModel = network.task.model
        self._model, self._device = model, trained.runtime.strategy.devices[0]
        self._caches, self._seen, self._dropped = model.empty_caches(), 0, 0

        def decoded(tokens: tf.Tensor, caches: Any) -> Any:
            with network.tracing({}, LayerDraws(lambda: tf.constant(0, tf.int64))):
                return model.decoded(tokens, caches)

        cache = tf.TensorSpec([1, None, *self._caches[0][0].shape[2:]], model.compute_dtype)
        specs = tf.TensorSpec([1, None], tf.int64), [(cache, cache)] * len(self._caches)
        self._function = tf.function(decoded, specs, autograph=False)

    def __call__(self, tokens: list[int]) -> np.ndarray:
        """Each call has the tokens of the one before, and more."""
        if len(tokens) - self._dropped > (longest := self._model.shape.positions):
            self._dropped = self._seen = len(tokens) - (longest // 2 if self._seen else longest)
            self._caches = self._model.empty_caches()
        with tf.device(self._device):
            new = tf.constant([tokens[self._seen :]], tf.int64)
            logits, self._caches = self._function(new, self._caches)
        self._seen = len(tokens)
        return logits.numpy().astype(np.float64)[: self._size]


class Sampler:
    def __init__(self, trained: Trained, seed: int, size: int) -> None:
        """The vocabulary has so many tokens."""
        self._random, self._size = np.random.default_rng(seed), size
        self._next: Callable[[list[int]], np.ndarray] = self._next_logits
        if isinstance(trained.network.task.model, CausalModel):
            self._next = _Cached(trained, size)
        else:
            self._predictor, (self._context,) = Predictor(trained, seed), trained.spec.input_shape

    def continued(
        self,
        prompt: Sequence[int],
        count: int = TOKENS,
        temperature: float = TEMPERATURE,
        top_k: int | None = None,
        end: int | None = None,
    ) -> list[int]:
        """The prompt and `count` tokens more, or those before `end`.

        A temperature of 0 takes the likeliest each time.
        """
        tokens = list(prompt)
        for _ in range(count):
            if (token := draw(self._next(tokens), temperature, top_k, self._random)) == end:
                break
            tokens.append(token)
        return tokens

    def _next_logits(self, tokens: list[int]) -> np.ndarray:
        # The zeros after a short text change nothing, as no position may look ahead.
        seen, window = tokens[-self._context :], np.zeros((1, self._context), np.int64)
        window[0, : len(seen)] = seen
        outputs = self._predictor(window)
        name = next((n for n in (LOGITS, PROBABILITIES, OUTPUTS) if n in outputs), min(outputs))
        shape = outputs[name].shape
        if shape[:-1] != (1, self._context) or shape[-1] < self._size:
            raise NoNextToken(
                f"The model gives {name!r} of shape {shape[1:]} for a window, and sampling needs "
                f"({self._context}, {self._size}): a logit for each token at each position. Have "
                'the task\'s `predict` return those as {"logits": ...}.'
            )
        scores = outputs[name][0, len(seen) - 1].astype(np.float64)
        if np.isnan(scores).any():
            raise NoNextToken("The model's outputs are not numbers. Use an earlier --checkpoint.")
        # A task with a loss of its own does not say which of the two it gives.
        is_softmax = name == OUTPUTS and scores.min() >= 0 and abs(scores.sum() - 1) < 1e-2
        with np.errstate(divide="ignore"):
            logits = np.log(scores) if name == PROBABILITIES or is_softmax else scores
        return logits[: self._size]


def draw(
    logits: np.ndarray, temperature: float, top_k: int | None, random: np.random.Generator
) -> int:
    """One token from the softmax of the `top_k` largest logits over the temperature."""
    likeliest = np.argsort(-logits, kind="stable")[:top_k]
    noise = random.gumbel(size=len(likeliest))
    return int(likeliest[np.argmax(logits[likeliest] + temperature * noise)])


def for_report(experiment: Experiment) -> Sample | None:
    """Continues the opening of the held-out text. None unless it is a language model that the
    host can hold."""
    config, data = experiment.config, experiment.data
    size = sum(weight.shape.num_elements() for weight in experiment.network.weights.values())
    if not data.context or (experiment.strategy.store and size > _MOST_OFF_A_MESH):
        return None
    splits = (*data.held_out().values(), data.dataset.train)
    text = next(split for split in splits if isinstance(split, Windows))
    storer = Storer(experiment.task, config.precision)
    trained = Trained(experiment.network, data.spec, storer, experiment.runtime, experiment.step)
    prompt = text.tokens[: min(_PROMPT_TOKENS, text.context)].tolist()
    count = _PROMPT_TOKENS if isinstance(experiment.task.model, CausalModel) else TOKENS
    try:
        with experiment.averaged_weights():
            tokens = Sampler(trained, config.seed, data.spec.num_classes or 0).continued(
                prompt, count
            )
    except NoNextToken:  # a task may learn something else from a corpus
        return None
    known = vocabulary.saved_in(data.layout)
    whole = known.decode(tokens)
    # A prompt may end within a character or a word, and then reads otherwise alone.
    opening = os.path.commonprefix([whole, known.decode(prompt)])  # noqa: RUF071
    return Sample(experiment.step, TEMPERATURE, opening, whole.removeprefix(opening))
