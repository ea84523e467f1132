"""A TensorFlow training loop with explicit placement. `__all__` is the whole public API."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.base import keras_hub_internals as _keras_hub
from trainer.base.errors import RunError, UsageError

if TYPE_CHECKING:
    from trainer.cli.commands.train import train
    from trainer.config.schema import Config
    from trainer.data import Dataset, DataSpec, Examples, Generated, Split
    from trainer.in_place.distributed import distribute
    from trainer.in_place.fitting import fit
    from trainer.kernels.attention import attention
    from trainer.serving.loading import load
    from trainer.task import Batch, Group, Phase, Task

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "Config",
    "DataSpec",
    "Dataset",
    "Examples",
    "Generated",
    "Group",
    "Phase",
    "RunError",
    "Split",
    "Task",
    "UsageError",
    "attention",
    "distribute",
    "fit",
    "load",
    "train",
]

# A checkout keeps models/, input/ and configs/ beside this package; a wheel has them inside it.
_root = Path(__file__).resolve().parent.parent
if not (_root / "trainer" / "models").is_dir():
    __path__.append(str(_root))

# Imported on first use, so that `import trainer` does not load TensorFlow.
_HOMES = {
    "trainer.cli.commands.train": ["train"],
    "trainer.config.schema": ["Config"],
    "trainer.data": ["DataSpec", "Dataset", "Examples", "Generated", "Split"],
    "trainer.in_place.distributed": ["distribute"],
    "trainer.in_place.fitting": ["fit"],
    "trainer.kernels.attention": ["attention"],
    "trainer.serving.loading": ["load"],
    "trainer.task": ["Batch", "Group", "Phase", "Task"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")


_keras_hub.mend_on_import()
