"""Lets KerasHub 0.32 import beside Keras 3.16 and tokenizers 1.0, and tells its tasks from models.

Nothing here loads TensorFlow until KerasHub is imported.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_BYTE_PAIRS = "keras_hub.src.tokenizers.byte_pair_tokenizer"


def mend_on_import() -> None:
    if not any(isinstance(each, _Finder) for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def fit_only_preprocesses(model: Any) -> bool:
    """Whether its `fit` is that of KerasHub's tasks, which applies `preprocess_samples`."""
    own = getattr(model, "fit", None)
    is_theirs = getattr(own, "__module__", "").startswith("keras_hub.")
    return is_theirs and getattr(own, "__qualname__", "") == "PipelineModel.fit"


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name == "keras_hub.src":
            _restore_names()
        if name != _BYTE_PAIRS or not (
            spec := importlib.machinery.PathFinder.find_spec(name, path)
        ):
            return None
        assert spec.origin
        spec.loader = _BytePairLoader(name, spec.origin)
        return spec


class _BytePairLoader(importlib.machinery.SourceFileLoader):
    """The tokenizer's Python form is for tokenizers 0.x, so it takes its TensorFlow form."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if hasattr(module.pre_tokenizers, "ByteLevel"):
            return
        stock = module.BytePairTokenizer.__init__

        @functools.wraps(stock)
        def init(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs | {"_allow_python_workflow": False})

        module.BytePairTokenizer.__init__ = init


def _restore_names() -> None:
    """It imports these from where they were until Keras 3.16."""
    from keras.src import backend
    from keras.src.backend.common import masking

    for name in ("get_keras_mask", "set_keras_mask"):
        vars(backend).setdefault(name, getattr(masking, name))
