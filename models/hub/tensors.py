"""A model's safetensors files, from which one tensor is read at a time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from trainer import UsageError

from ...input import hub

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Tensors:
    def __init__(self, files: Iterable[Path]) -> None:
        try:
            import safetensors
        except ImportError:
            raise hub.needs_extra("A safetensors file") from None
        self._open, self._files = safetensors.safe_open, dict[str, Path]()
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in files:
            try:
                with self._open(path, "np") as file:
                    own = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            except (safetensors.SafetensorError, OSError) as error:
                raise UsageError(f"{path} cannot be read ({error}). Download it again.") from None
            self.shapes |= own
            self._files |= dict.fromkeys(own, path)

    @classmethod
    def of(cls, model: str) -> "Tensors":
        if single := hub.optional(model, SINGLE):
            return cls([single])
        names = set(hub.settings(model, INDEX).get("weight_map", {}).values())
        return cls(hub.file(model, name) for name in sorted(names or [SINGLE]))

    def read(self, name: str) -> np.ndarray:
        """The file is opened anew, or the pages that were read would count as this process's."""
        with self._open(self._files[name], "np") as file:
            return file.get_tensor(name)
