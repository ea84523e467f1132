"""Decides which inputs of bytes the default `Task.prepare` divides by 255.

The data decides before the model is built, as `Task.initialize` may call `prepare`. The model then
has its say, once that hook has adapted its layers. A run records the result, and keeps to it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer import structures
from trainer.assembly import phases
from trainer.base.device_names import HOST
from trainer.config import rules
from trainer.config.schema import Config
from trainer.data import DataSpec, Examples
from trainer.engine import pixels
from trainer.engine.loss import model_steps
from trainer.engine.loss.task_checks import overrides
from trainer.engine.model.network import Network
from trainer.input.sources import byte_arrays
from trainer.run_folder.json_files import ANY_KEY
from trainer.task import Task

SCALE, RAW = "scale", "raw"
# Until the model is asked, a rule is `scale unless` and some of these words.
_EXCEPTIONS = {
    "rescaled": (pixels.is_rescaled, "as the model rescales them itself"),
    "expected": (pixels.reaches_layer_for_bytes, "as a layer of the model expects that"),
}
_FOR_PICTURES = " ".join([SCALE, "unless", *_EXCEPTIONS])


class PixelScale:
    """`rules` has a word for each input of bytes with two or more axes; "" is the only input."""

    def __init__(self, task: Task, sample: Examples, rules: Mapping[str, str], why: str) -> None:
        self._task, self._sample = task, sample
        self.rules = {name: rules.get(name) or rules[ANY_KEY] for name in _byte_inputs(sample)}
        self._reasons = dict.fromkeys(self.rules, why)
        pixels.leave_raw(task, self.raw)

    @classmethod
    def recorded(cls, task: Task, sample: Examples, rules: Mapping[str, str]) -> "PixelScale":
        return cls(task, sample, rules, "as the run began")

    @classmethod
    def by_data(
        cls, config: Config, task: Task, sample: Examples, layout: Mapping[str, Any]
    ) -> "PixelScale":
        if config.pixels != "auto":
            chosen = cls(task, sample, {ANY_KEY: config.pixels}, "by --pixels")
            if not chosen.in_words:
                rules.refuse_if_given(
                    config,
                    "pixels",
                    "the default `prepare` gets no bytes of two or more axes",
                )
            return chosen
        if task._preprocess_texts:
            return cls(task, sample, {ANY_KEY: RAW}, "for the model's preprocessor")
        if model_steps.is_used(task, training=True):
            why = "as `fit` would give them to `train_step`; --pixels=scale divides them by 255"
            return cls(task, sample, {ANY_KEY: RAW}, why)
        decoded = {name for name, how in layout.get("pictures", {}).items() if "is_mask" not in how}
        found = {
            name: _FOR_PICTURES if name in decoded or byte_arrays.are_pictures(array) else RAW
            for name, array in _byte_inputs(sample).items()
        }
        chosen = cls(task, sample, found, "as they are pictures; --pixels=raw keeps them")
        why = "as they are not plainly pictures; --pixels=scale divides them by 255"
        chosen._reasons |= dict.fromkeys(chosen.raw, why)
        return chosen

    @property
    def raw(self) -> frozenset[str]:
        return frozenset(name for name, rule in self.rules.items() if rule == RAW)

    def settle(self, network: Network, spec: DataSpec) -> None:
        """Asks the model about each picture, which leaves only `SCALE` and `RAW`."""

        def holds(test: Callable[..., bool], name: str) -> bool:
            return any(test(view, spec, self._sample, name) for view in phases.views_of(network))

        for name, rule in self.rules.items():
            self.rules[name], *words = rule.split()
            for test, why in (_EXCEPTIONS[word] for word in words if word in _EXCEPTIONS):
                if holds(test, name):
                    self.rules[name], self._reasons[name] = RAW, why
                    break
        pixels.leave_raw(self._task, self.raw)

    @property
    def in_words(self) -> list[str]:
        """A line for each input that the default `prepare` gets to see."""
        done = {SCALE: "are divided by 255", RAW: "stay 0 to 255"}
        return [
            f"the bytes{f' of {name}' if name else ''} {done[rule]}, {self._reasons[name]}"
            for name, rule in self.rules.items()
            if self._matters(name)
        ]

    def _matters(self, name: str) -> bool:
        if not overrides(self._task, "prepare"):
            return True
        results, inputs = [], self._sample.map(lambda array: array[:1]).inputs
        white = np.full_like(inputs[name] if name else inputs, 255)
        for raw in ({name}, set()):
            pixels.leave_raw(self._task, raw)
            with tf.device(HOST):
                given = tf.nest.map_structure(
                    tf.constant, inputs | {name: white} if name else white
                )
                results.append(
                    tf.nest.flatten(
                        self._task.prepare(structures.nested(given)), expand_composites=True
                    )
                )
        pixels.leave_raw(self._task, self.raw)
        return not all(map(np.array_equal, *results))


def _byte_inputs(sample: Examples) -> dict[str, np.ndarray]:
    inputs = sample.inputs if isinstance(sample.inputs, dict) else {"": sample.inputs}
    return {name: a for name, a in inputs.items() if a.dtype == np.uint8 and a.ndim > 2}
