"""The weights that --lora freezes, of which a checkpoint holds only a checksum each."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from trainer.base.errors import UsageError
from trainer.run_folder import checkpoint_keys

Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class BaseWeights:
    checksums: Mapping[str, int]  # by path
    is_kept: bool  # whether the run folder has one copy. If not, the model's own files have them.

    @classmethod
    def of(
        cls, frozen: Iterable[str], view: Callable[[str], np.ndarray], is_kept: bool
    ) -> "BaseWeights":
        return cls({path: _checksum(view(path)) for path in frozen}, is_kept)

    @classmethod
    def saved_in(cls, values: Values) -> "BaseWeights":
        checksums = {path: int(value) for path, value in checkpoint_keys.base_in(values).items()}
        return cls(checksums, not checksums.keys().isdisjoint(checkpoint_keys.weights_in(values)))

    def unchanged_in(self, values: Values) -> dict[str, np.ndarray]:
        """Among a checkpoint's values, by path. A hook or the forward pass may have set one."""
        weights = checkpoint_keys.weights_in(values)
        return {p: weights[p] for p, own in self.checksums.items() if _checksum(weights[p]) == own}


def left_to_the_model(
    values: Values, paths: Collection[str], view: Callable[[str], np.ndarray]
) -> list[str]:
    """The paths of the weights that a checkpoint lacks. It checks the model's, by `view`."""
    checksums, weights = checkpoint_keys.base_in(values), checkpoint_keys.weights_in(values)
    missing = [path for path in checksums if path not in weights]
    for path in missing:
        if path not in paths or _checksum(view(path)) != checksums[path]:
            raise UsageError(
                f"The run holds only adapters, and was trained on another {path} than this model "
                "has. Give --model the revision or the folder that the run's flags.cfg names."
            )
    return missing


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
