"""Made-up inputs, on which an export must give what `predict` gives."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.assembly.trained import Trained
from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.serving.names import CLASS_ID, CLASS_NAME, PROBABILITIES
from trainer.serving.predictor import Predictor, as_array
from trainer.serving.table_inputs import TableInputs

_TEXTS = ("Is this the one?", "", "WIN £100 now!!! Call 0800 123", "café, naïve", "no " * 300)
# The largest difference that rounding explains, as a share of an output's largest value.
_TOLERANCE = {"float64": 1e-6, "float32": 1e-3, "mixed_float16": 2e-2, "mixed_bfloat16": 1e-1}


def for_each_input(spec: DataSpec, make: Callable[[str | None, tuple[int, ...], str], Any]) -> Any:
    """`make(name, shape, dtype)` in the structure of the inputs. A lone input has no name."""
    if not isinstance(spec.input_shape, dict):
        return make(None, spec.input_shape, spec.input_dtype)
    return {key: make(key, shape, spec.input_dtype[key]) for key, shape in spec.input_shape.items()}


class Probes:
    """Make them before the export: an error in the task's own code then keeps its traceback."""

    def __init__(
        self, trained: Trained, precision: str, seed: int, table: TableInputs | None = None
    ) -> None:
        random = np.random.default_rng(0)

        def draw(_: str | None, shape: tuple[int, ...], dtype: str) -> np.ndarray:
            size = (len(_TEXTS), *(trained.length if n is None else n for n in shape))
            if dtype == "string":
                return np.resize(np.array(_TEXTS, object), size)
            if "float" in dtype:
                return random.random(size).astype(dtype)
            # Whole numbers other than pixels may be rows of a table whose size is not known.
            return random.integers(256 if dtype == "uint8" and shape[1:] else 2, size=size).astype(
                dtype
            )

        if table:
            self._inputs, read = table.made_up(len(_TEXTS), random)
        else:
            self._inputs = read = for_each_input(trained.spec, draw)
        self._expected, self._tolerance = Predictor(trained, seed)(read), _TOLERANCE[precision]

    def check(self, exported: Callable[[Any], Mapping[str, tf.Tensor]], remedy: str) -> None:
        """Tries two sizes of batch."""
        for rows in (len(_TEXTS), 1):
            found = exported(
                tf.nest.map_structure(lambda x, n=rows: tf.constant(x[:n]), self._inputs)
            )
            for name, tensor in found.items():
                expected = self._expected[name]
                if not self._agree(name, as_array(tensor), expected[:rows], expected):
                    raise UsageError(
                        f"Nothing was exported: for a batch of {rows}, the export's {name!r} "
                        f"differs from that of `predict`. {remedy}"
                    )

    def _agree(self, name: str, found: np.ndarray, expected: np.ndarray, whole: np.ndarray) -> bool:
        if found.shape != expected.shape:
            return False
        if expected.dtype.kind == "f":
            scale = np.abs(whole[np.isfinite(whole)]).max(initial=0)
            return np.allclose(found, expected, 0, self._tolerance * scale, equal_nan=True)
        # Rounding may tip a choice between classes. Their probabilities are compared.
        chances = re.sub(f"({CLASS_ID}|{CLASS_NAME})$", PROBABILITIES, name)
        is_choice = chances != name and chances in self._expected
        return is_choice or np.array_equal(found, expected)
