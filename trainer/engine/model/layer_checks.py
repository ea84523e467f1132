"""Refuses layers that would train wrongly in silence."""

from collections.abc import Iterable, Mapping, Sequence

import keras

from trainer.base import keras_internals
from trainer.base.errors import UsageError


def check_backend(model: keras.Layer) -> None:
    """Before the model's first call, which would fail inside PyTorch."""
    for layer in keras_internals.layers_in(model):
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            raise UsageError(
                f"The layer {layer.name} wraps a PyTorch module, which Keras runs only on its "
                "PyTorch backend, and training here runs on TensorFlow. Write it with Keras layers "
                "or `keras.ops`, and copy its weights over with `set_weights`."
            )


def check_layers(layers: Iterable[keras.Layer], micro_batches: int) -> None:
    layers = list(layers)
    for layer in layers:
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise UsageError(
                f"The layer {layer.name} has stateful=True, and a row of one batch is not "
                "continued by that row of the next: examples are shuffled, and evaluation has "
                "other batches. Drop that and train on longer sequences. Or, with a generator "
                "that keeps the rows in order, hold the state in `Task.row_state` and call the "
                "layer with `initial_state` and return_state=True."
            )
    if micro_batches > 1 and not any(getattr(layer, "mask_zero", False) for layer in layers):
        for layer in filter(_pads_to_longest, layers):
            raise UsageError(
                f"The layer {layer.name} pads to the longest text of each micro-batch, and nothing "
                "masks the padding, so the result would depend on --towers and --grad_accum. Set "
                "its output_sequence_length, or mask_zero=True on the embedding."
            )
    weights = (weight for layer in layers for weight in layer.trainable_weights)
    if micro_batches > 1 and (path := _overwritten(weights)):
        raise UsageError(
            f"{path} is overwritten by its gradient, as a float8 layer's scales are, and the "
            f"values of {micro_batches} micro-batches would be added up. Train on one tower with "
            "--grad_accum=1, or use --precision=mixed_bfloat16 in place of float8."
        )


def check_synchronized(layers: Sequence[keras.Layer], grad_accum: int) -> None:
    if layers and grad_accum > 1:
        raise UsageError(
            f"The batch norm {layers[0].name} is synchronised, so it needs all micro-batches at "
            f"once, and --grad_accum={grad_accum} runs them in turn: they would have to run again "
            "for every such layer. Use --grad_accum=1 with more towers, or GroupNormalization."
        )


def check_overwritten(weights: Iterable[keras.Variable], flags: Mapping[str, object]) -> None:
    """`flags` has those that rescale gradients or average weights, with whether each is in use."""
    used = [name for name, value in flags.items() if value]
    if used and (path := _overwritten(weights)):
        raise UsageError(
            f"{path} is overwritten by its gradient, as a float8 layer's scales are, and "
            f"{used[0]} would change that value. Drop it, or train without float8."
        )


def _pads_to_longest(layer: keras.Layer) -> bool:
    if not isinstance(layer, keras.layers.TextVectorization):
        return False
    config = layer.get_config()
    is_padded = config["output_mode"] == "int" and config["split"] and not config["ragged"]
    return bool(is_padded) and config["output_sequence_length"] is None


def _overwritten(weights: Iterable[keras.Variable]) -> str | None:
    return next((weight.path for weight in weights if weight.overwrite_with_gradient), None)
