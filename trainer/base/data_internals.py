"""The private parts of tf.data, and of Keras's reading of a `PyDataset`, that we use.

tests/input/test_pipelines.py pins each.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

_SHUFFLE_STATE = b"epoch_num_random_samples"  # the key under which each shuffle counts its passes


def inputs_of(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(stage._inputs())


def kind_of(stage: tf.data.Dataset) -> str:
    """Such as `Shuffle`, `PaddedBatch` or `TFRecord`."""
    return type(stage).__name__.lstrip("_").partition("Dataset")[0]


def functions_of(stage: tf.data.Dataset) -> list[Any]:
    """The concrete functions that a stage such as `map` was given."""
    return [each.function for each in stage._functions()]


def is_new_each_pass(stage: tf.data.Dataset) -> bool:
    """Whether it is a shuffle or a `Dataset.random` that draws anew for each iterator."""
    own = vars(stage)
    return bool(own.get("_reshuffle_each_iteration") or own.get("_rerandomize"))


def may_reorder(stage: tf.data.Dataset) -> bool:
    """Whether it was given deterministic=False."""
    if kind_of(stage) != "ParallelInterleave":
        return vars(stage).get("_deterministic") == "false"
    graph = tf.compat.v1.GraphDef.FromString(stage._as_serialized_graph().numpy())
    return any(
        "deterministic" in n.attr and n.attr["deterministic"].s == b"false" for n in graph.node
    )


def pads_with_zeros(stage: tf.data.Dataset) -> bool:
    values = tf.nest.flatten(vars(stage).get("_padding_values", ()))
    return all(value.numpy() in (0, b"") for value in values)


def state_of(iterator: tf.data.Iterator, shuffles: int) -> bytes | None:
    """An iterator's checkpoint, unless that lacks the state of some of so many shuffles.

    It lacks that of each shuffle whose pass has ended, or has not begun.
    """
    policy = tf.data.experimental.ExternalStatePolicy.FAIL.value
    saved = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=policy
    )
    state = tf.io.serialize_tensor(saved).numpy()
    return state if state.count(_SHUFFLE_STATE) >= shuffles else None


def restore(iterator: tf.data.Iterator, state: bytes) -> None:
    saved = tf.io.parse_tensor(state, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=saved)


def of_py_dataset(source: keras.utils.PyDataset, shuffle: bool, seed: int) -> tf.data.Dataset:
    """Each pass is an epoch as `fit` reads it. Under seed 0 the batches come in that order too."""
    adapter = PyDatasetAdapter(source, shuffle=shuffle)
    adapter._epoch = seed << 16
    begin = functools.cache(adapter.on_epoch_end)  # as `fit` and `evaluate` do, once

    def batches() -> Iterator[Any]:
        begin()
        adapter._within_epoch = False  # the last reading may have been cut short
        adapter.on_epoch_begin()
        try:
            yield from map(keras.tree.lists_to_tuples, adapter._get_iterator())
        finally:
            if adapter.enqueuer:
                adapter.enqueuer.stop()
        adapter.on_epoch_end()

    def opened(spec: Any) -> Any:
        is_dense = isinstance(spec, tf.TensorSpec)
        return tf.TensorSpec([None] * spec.shape.rank, spec.dtype) if is_dense else spec

    count = source.num_batches
    numbers = itertools.islice(itertools.count(), min(2, 2 if count is None else count))
    first = [keras.tree.lists_to_tuples(adapter._standardize_batch(source[n])) for n in numbers]
    if not first:
        return tf.data.Dataset.range(0)
    specs = keras.tree.map_structure(opened, data_adapter_utils.get_tensor_spec(first))
    made = tf.data.Dataset.from_generator(batches, output_signature=specs)
    known = tf.data.INFINITE_CARDINALITY if count is None else count
    return made.apply(tf.data.experimental.assert_cardinality(known))
