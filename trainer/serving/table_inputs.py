"""A table's features in stock Keras layers and ops, so that exports take its raw rows."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from trainer.data import DataSpec
from trainer.engine.loss.task_checks import overrides
from trainer.input.table_features import Features, features_in
from trainer.serving import date_ops
from trainer.serving.names import INPUTS
from trainer.task import Task

_CHARACTERS = [chr(code) for code in range(32, 127)]
_FIRST_ID = 2  # Before it are those of padding and of an unknown character.
_DATES = (
    *("2024-02-29", "", "11/12/1999 7:05\u202fPM", "3 Mar 2021", "2031-07-04T23:59:00", "2015-01"),
    *("Wednesday, September 25, 2024 11:30 p.m.", "2023-02-31", "2024-01-05 13:30 America/Juneau"),
)
_FLOAT32_DEVIATIONS = 1e3  # In a column that lies further from 0, float32 blurs the differences.


class TableInputs:
    """`spec` describes the raw rows: a matrix if all are numbers, and else a dict by column."""

    def __init__(self, features: Features, number_type: str) -> None:
        self._features = features
        offsets = np.multiply(features.means, features.factors)[: len(features.numbers)]
        is_fine = features.number_dates or (np.abs(offsets) > _FLOAT32_DEVIATIONS).any()
        self._dtype = "float64" if is_fine else number_type
        texts = [*features.text_dates, *features.categories]
        self.spec = DataSpec((len(features.numbers),), None, self._dtype)
        if texts:
            dtypes = dict.fromkeys(features.numbers, self._dtype) | dict.fromkeys(texts, "string")
            self.spec = DataSpec(dict.fromkeys(dtypes, ()), None, dtypes)
        self._lookups = {}
        for name, known in features.positions.items():
            known = {f" {text}": at for text, at in known.items()} | known  # As after ", ".
            lookup = keras.layers.StringLookup(vocabulary=list(known), oov_token=" [unseen] ")
            self._lookups[name] = lookup, np.array([-1, *known.values()])
        if features.text_dates:
            self._characters = keras.layers.TextVectorization(
                standardize=None,
                split="character",
                output_sequence_length=date_ops.WIDTH,
                vocabulary=_CHARACTERS,
            )

    def __call__(self, raw: Any) -> Any:
        """The features of a batch of tensors, or of symbols."""
        ops, features, numbers = keras.ops, self._features, raw
        if features.numbers:
            if isinstance(raw, Mapping):
                numbers = ops.stack([raw[name] for name in features.numbers], 1)
            numbers = ops.cast(numbers, "float64")
        text_dates = []
        for name, day_first in features.text_dates.items():
            codes = ops.cast(self._characters(raw[name]), "float64") + (32 - _FIRST_ID)
            text_dates.append(date_ops.of_codes(ops, codes, day_first))
        parts = []
        if features.means:
            parts = features.scaled(ops, features.quantities(ops, numbers, text_dates))
        for name, (lookup, positions) in self._lookups.items():
            position = ops.expand_dims(ops.take(positions, lookup(raw[name])), 1)
            parts.append(ops.equal(position, np.arange(len(features.categories[name]))))
        return ops.concatenate([ops.cast(part, "float32") for part in parts], 1)

    def made_up(self, rows: int, random: np.random.Generator) -> tuple[Any, np.ndarray]:
        """Raw rows with gaps and unseen categories, and the features that they get in training."""
        features, count = self._features, len(self._features.numbers)
        factors = np.array(features.factors[:count])
        spread = random.normal(size=(rows, count)) / np.where(factors, factors, 1)
        numbers = (features.means[:count] + spread).astype(self._dtype)
        numbers[:, features.number_dates] = 20240229
        numbers[-1] = np.nan
        texts = dict.fromkeys(features.text_dates, np.resize(np.array(_DATES, object), rows))
        for name, values in features.categories.items():
            texts[name] = np.array([*random.choice(values or [""], rows - 2), "unseen", ""], object)
            texts[name] = texts[name].astype(str).astype(object)
        read = {f"text:{name}": cells for name, cells in texts.items()}
        raw = dict(zip(features.numbers, numbers.T, strict=True)) | texts if texts else numbers
        return raw, features(read | {"numbers": numbers.astype(np.float64)})


def table_inputs_of(description: Mapping[str, Any]) -> TableInputs | None:
    layout = description["data"]["layout"]
    features = features_in(layout)
    return TableInputs(features, layout["number_type"]) if features else None


def on_raw_rows(task: Task, description: Mapping[str, Any]) -> keras.Layer:
    """The task's model, behind the table's features if it was trained on some."""
    if (table := table_inputs_of(description)) is None:
        return task.model
    shapes, dtypes = table.spec.input_shape, table.spec.input_dtype
    raw: Any
    if isinstance(shapes, dict):
        raw = {n: keras.Input((), dtype=dtypes[n], name=n.replace("/", "_")) for n in shapes}
    else:
        raw = keras.Input(shapes, dtype=dtypes, name=INPUTS)
    inputs = table(raw)
    if overrides(task, "encode") or overrides(task, "prepare"):
        steps = keras.layers.Lambda(
            lambda rows: task.prepare(task.encode(rows)), name="prepare", dtype="float32"
        )
        inputs = steps(inputs)
    return keras.Model(raw, task.model(inputs), name="table")
