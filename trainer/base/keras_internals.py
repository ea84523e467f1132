"""The private parts of Keras's masks, losses, metrics and layers.

tests/base/test_keras_internals.py pins each one.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking
from keras.src.losses import loss as keras_loss

from trainer.base import patches


def mask_of(tensor: Any) -> tf.Tensor | None:
    return masking.get_keras_mask(tensor)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    masking.set_keras_mask(tensor, mask)


def keeps_logits(tensor: Any) -> bool:
    """Whether it came from Keras's softmax or sigmoid, which leave their input on their output."""
    return hasattr(tensor, "_keras_logits")


def compiled_loss(model: keras.Layer) -> Any:
    """The `loss` that `compile` was given, or None."""
    return None if getattr(model, "_compile_loss", None) is None else model.loss


def has_compiled_metrics(model: keras.Layer) -> bool:
    return getattr(model, "_compile_metrics", None) is not None


def compiled_metrics(model: keras.Layer) -> list[keras.Metric]:
    """The objects that `compile` was given. `model.metrics` hides them until the first update."""
    held = getattr(model, "_compile_metrics", None)
    given = () if held is None else (held._user_metrics, held._user_weighted_metrics)
    return [metric for metric in keras.tree.flatten(given) if isinstance(metric, keras.Metric)]


def metrics_inside(metric: keras.Metric) -> list[keras.Metric]:
    """Those that `compile` keeps in this one, or else itself."""
    return metric.metrics if type(metric).__name__ == "CompileMetrics" else [metric]


def sign_of(metric: keras.Metric) -> float:
    """1 if Keras's callbacks take more of it for better, -1 if less, and 0 if it does not say."""
    return {"up": 1.0, "down": -1.0}.get(getattr(metric, "_direction", ""), 0.0)


def forget_loss_and_metrics(model: keras.Layer) -> None:
    """Leaves a model as if it had no `compile`, and no loss, metrics or steps of its own."""
    if isinstance(model, keras.Model):
        names = "compute_loss", "compute_metrics", "train_step", "test_step"
        own = {name: getattr(keras.Model, name) for name in names}
        vars(model).update({name: method.__get__(model) for name, method in own.items()})
        vars(model).update(compiled=False, _compile_loss=None, _compile_metrics=None)


def layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, and all that are inside it at any depth."""
    return layer._flatten_layers()


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, w: Any, training: bool) -> Any:
    """Calls the model's `compute_loss`, which may be from before that took `training`."""
    return model._compute_loss(x, y, y_pred, w, training=training)


def regularisation_losses(model: keras.Layer) -> list[tf.Tensor]:
    """Those of `model.losses` that depend on the weights alone."""
    return model._get_regularization_losses()


def total_weight(weights: Any, mask: Any, dtype: Any) -> tf.Tensor:
    """What a Keras loss with the reduction `mean_with_sample_weight` divides by."""
    return tf.reduce_sum(tf.cast(keras_loss.apply_mask(weights, mask, dtype, "sum"), dtype))


def loss_reduction_wrapped(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, a Keras loss ends with `wrapper(reduced, values, sample_weight, mask, reduction)`."""

    def wrapped(
        reduce: Any, values: Any, sample_weight: Any, mask: Any, reduction: Any, dtype: Any
    ) -> Any:
        reduced = reduce(values, sample_weight, mask, reduction, dtype)
        return wrapper(reduced, values, sample_weight, mask, reduction)

    return patches.LOSS_REDUCTION.wrapped(wrapped)


def added_losses_mapped(
    function: Callable[[keras.Layer, tf.Tensor], tf.Tensor],
) -> contextlib.AbstractContextManager[None]:
    """Inside, `add_loss` keeps `function(layer, term)` in place of each term."""

    def mapped(add_loss: Any, layer: keras.Layer, loss: Any) -> None:
        terms = keras.tree.flatten(loss)
        add_loss(layer, [function(layer, t) if tf.is_tensor(t) else t for t in terms])

    return patches.ADD_LOSS.wrapped(mapped)


def added_losses_kept(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Keras forgets a layer's `add_loss` terms when it is called again. Inside, it keeps them."""
    model._clear_losses()
    return patches.CLEAR_LOSSES.replaced(lambda layer: None)


@contextlib.contextmanager
def batch_moments_replaced(layer: keras.Layer, moments: Callable[..., Any]) -> Iterator[None]:
    """Inside, this batch norm takes its mean and variance from `moments(inputs, mask)`."""
    vars(layer)["_moments"] = moments
    try:
        yield
    finally:
        del vars(layer)["_moments"]


def metric_variables_made_eagerly(
    on_made: Callable[[keras.Variable], None],
) -> contextlib.AbstractContextManager[None]:
    """Lets a metric that waits for its first update make its variables while that is traced."""

    def eagerly(add_variable: Any, /, *args: Any, **kwargs: Any) -> keras.Variable:
        with _outside_the_trace():
            variable = add_variable(*args, **kwargs)
        on_made(variable)
        return variable

    return patches.METRIC_VARIABLE.wrapped(eagerly)


@contextlib.contextmanager
def automatic_names_kept() -> Iterator[None]:
    """After it, Keras goes on numbering layers from where it was, whatever was cleared inside."""
    counts = global_state.get_global_attribute("object_name_uids")
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", counts)


@contextlib.contextmanager
def _outside_the_trace() -> Iterator[None]:
    """Inside, ops run eagerly and Keras's variables have their own values."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with tf.init_scope():
            yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def settings_of(holder: keras.Layer | keras.Variable) -> dict[str, Any]:
    """Its public attributes, and its own `trainable`, which is stored under a private name."""
    if isinstance(holder, keras.Variable):
        return {"_trainable": holder._trainable}
    of_fit = ("history", "stop_training", "stop_evaluating", "stop_predicting", "built")
    return {
        name: value
        for name, value in vars(holder).items()
        if name == "_trainable"
        or not (name[0] == "_" or name in of_fit or name.endswith("_function"))
    }


def set_plainly(holder: keras.Layer | keras.Variable, name: str, value: Any) -> None:
    """One of `settings_of`, with no effect on the layers inside."""
    object.__setattr__(holder, name, value)


def own_kernel(layer: keras.Layer) -> keras.Variable:
    """That of a dense layer, without its adapter."""
    return layer._kernel


@contextlib.contextmanager
def optimizer_hidden(model: keras.Model) -> Iterator[None]:
    """Inside, loading a file leaves the compiled optimizer's count and rate as they are."""
    optimizer = vars(model).pop("optimizer", None)
    try:
        yield
    finally:
        if optimizer is not None:
            vars(model)["optimizer"] = optimizer
