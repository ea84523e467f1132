"""The private parts of Keras's `fit` that `trainer.fit` shares, so that arguments mean the same.

tests/in_place/test_fit.py compares each with `fit` itself.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays

are_arrays = can_convert_arrays
# The attributes of the `TensorBoard` callback that have to do with its open files.
TENSORBOARD_FILES = (
    *("_writers", "_summary_module", "_prev_summary_state", "_batch_trace_context"),
    *(
        "_log_write_dir",
        "_train_dir",
        "_val_dir",
        "_called_in_fit",
        "_is_tracing",
        "_profiler_started",
    ),
)


def split_off_validation(arrays: Any, share: float) -> tuple[Any, Any]:
    return array_slicing.train_validation_split(arrays, validation_split=share)


def epoch_iterator(**arguments: Any) -> Any:
    """It takes the data arguments of `fit`."""
    return TFEpochIterator(distribute_strategy=tf.distribute.get_strategy(), **arguments)


def all_rows(x: Any, y: Any, sample_weight: Any, class_weight: Any) -> Any:
    """Arrays as one batch, with the types and the sample weights that `fit` would give them."""
    rows = keras.tree.flatten(x)[0].shape[0]
    given = epoch_iterator(
        x=x, y=y, sample_weight=sample_weight, class_weight=class_weight, batch_size=rows
    )
    return next(iter(given.data_adapter.get_numpy_iterator()))


def class_weights_by_row(y: Any, class_weight: Mapping[int, float]) -> Any:
    return data_adapter_utils.class_weight_to_sample_weights(y, class_weight)


def in_order(model: keras.Model, logs: Mapping[str, Any]) -> Any:
    """The logs as `train_on_batch` gives them without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


def should_evaluate(model: keras.Model, epoch: int, validation_freq: Any) -> bool:
    return model._should_eval(epoch, validation_freq)


def restored_epoch(model: keras.Model) -> int | None:
    """The epoch that a `BackupAndRestore` callback has brought the model back to."""
    return model._initial_epoch


def profiles(callback: keras.callbacks.TensorBoard) -> bool:
    return callback._should_trace
