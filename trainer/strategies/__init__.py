"""Where variables live, where a micro-batch runs, and how sums are taken. One file a strategy."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.strategies.strategy import Strategy


def named(name: str) -> type["Strategy"]:
    """`multi_worker` is the class MultiWorker in multi_worker.py."""
    module = importlib.import_module(f"{__name__}.{name}")
    return getattr(module, name.title().replace("_", ""))
