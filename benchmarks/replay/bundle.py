"""The file that `export` writes and `run` reads: an .npz of arrays and a JSON index."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Weights = dict[str, np.ndarray]  # by variable path, in Keras's layouts
MIXED, FLOAT32 = "mixed_bfloat16", "float32"
RESIDENT, FED = "resident", "feed"


def thinned(weights: Weights, stride: int) -> Weights:
    if stride == 1:
        return weights
    return {path: w.ravel()[::stride] if w.ndim > 1 else w for path, w in weights.items()}


@dataclass
class Program:
    """One step. Its arguments are an input window's tensors, and then `state`."""

    precision: str
    input: str
    text: str  # StableHLO, as TensorFlow wrote it
    window_steps: int
    state: list[np.ndarray]  # first values
    weights: dict[str, int]  # the place of each weight in `state`


@dataclass
class Bundle:
    description: str
    programs: list[Program]
    inputs: np.ndarray  # images, or the tokens of a corpus
    labels: np.ndarray | None  # a corpus has none
    ids: np.ndarray  # (steps, batch): the example in each row of each step
    epochs: np.ndarray  # (steps, batch)
    recipe: dict[str, Any]  # what PyTorch needs to take the same steps
    first: Weights
    reached: dict[str, list[Weights]]  # by precision: TensorFlow's after each of the first steps
    stride: int = 1  # `reached` has only every so many values of a matrix

    def examples(self, ids: np.ndarray) -> list[np.ndarray]:
        if self.labels is not None:
            return [self.inputs.take(ids, axis=0), self.labels[ids]]
        windows = np.lib.stride_tricks.sliding_window_view(self.inputs, self.recipe["context"])
        return [windows[starts].astype(np.int64) for starts in (ids, ids + 1)]

    def save(self, path: Path) -> None:
        """Equal arrays are stored once, as the programs share their weights and data."""
        arrays: dict[str, Any] = {}

        def stored(array: np.ndarray) -> dict[str, str]:
            content = f"{array.dtype}{array.shape}".encode() + array.tobytes()
            name = hashlib.sha256(content).hexdigest()
            arrays[name] = array
            return {"array": name}

        index = json.dumps(dataclasses.asdict(self), default=stored)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            np.savez_compressed(file, index=np.frombuffer(index.encode(), np.uint8), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Bundle":
        with np.load(path) as arrays:
            fields = json.loads(
                arrays["index"].tobytes(),
                object_hook=lambda found: arrays[found["array"]] if "array" in found else found,
            )
        return cls(**fields | {"programs": [Program(**each) for each in fields["programs"]]})
