"""Refuses a task that would train wrongly in silence."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.base import keras_internals
from trainer.base.errors import UsageError
from trainer.classification import Head
from trainer.data import DataSpec
from trainer.engine.loss import compile_settings
from trainer.task import Task

_OWN_LOSS = "compile the model with a loss, or return a trainer.Task with its own `loss`"
_RESHAPING = (
    "Identity",
    "IdentityN",
    "Cast",
    "Reshape",
    "Transpose",
    "Squeeze",
    "ExpandDims",
    "StridedSlice",
)
_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D")


def overrides(task: Task, method: str) -> bool:
    """A plain value under the name of a hook is no override."""
    own = getattr(task, method)
    return callable(own) and getattr(own, "__func__", None) is not getattr(Task, method)


def check_keras_loss(model: keras.Layer, labels: Any) -> None:
    if keras_internals.compiled_loss(model) is None or compile_settings.overrides(
        model, "compute_loss"
    ):
        return
    if labels is None:
        raise UsageError(
            "The model is compiled with a loss, and the data has no labels. Give it some, which "
            "for an autoencoder are the inputs, or return a trainer.Task with its own `loss`."
        )


def check_probabilities(model: keras.Layer, outputs: Any) -> None:
    """Refuses a compiled cross-entropy that would take logits for probabilities."""
    if compile_settings.overrides(model, "compute_loss"):
        return
    takers = [
        output for output, takes in compile_settings.probability_losses(model, outputs) if takes
    ]
    is_alone = takers and tf.is_tensor(outputs)
    if (is_alone and compile_settings.ends_linearly(model)) or any(map(_is_affine, takers)):
        raise UsageError(
            "The compiled loss takes probabilities, and the model's last layer has no softmax or "
            "sigmoid. Add one, or make the loss with from_logits=True."
        )


def check_classifier(task: Task, spec: DataSpec, heads: Sequence[Head], relabelled: bool) -> None:
    """Checks that the default loss suits these labels and outputs."""
    for head in heads:
        labels, outputs = head.labels, head.logits
        if labels is None:
            raise UsageError(
                "A plain model is trained on cross-entropy, and the data has no labels. Name them "
                "with --label_column, or return a trainer.Task with its own `loss`."
            )
        if outputs is None:
            raise UsageError(
                f"The model has no output called {head.name!r}, as these labels are. Name its last "
                "layers like the labels, or return a dict of outputs."
            )
        if not labels.dtype.is_integer and not (relabelled and head.fits and head.is_soft):
            raise UsageError(
                "A plain model is trained on cross-entropy, and these labels are real numbers, not "
                f"classes. For regression, {_OWN_LOSS}."
            )
        if not head.fits:
            got = outputs.shape if tf.is_tensor(outputs) else type(outputs).__name__
            raise UsageError(
                f"The model gives {got} for labels of shape {labels.shape}. "
                f"Give one logit a class on the last axis, {_OWN_LOSS}."
            )
        if max(outputs.shape[-1], 2) < (spec.num_classes or 0):
            raise UsageError(
                f"The model gives {outputs.shape[-1]} logits, and the data has {spec.num_classes} "
                "classes. End it with Dense(spec.num_classes)."
            )


def check_logits(task: Task, heads: Sequence[Head]) -> None:
    """Refuses to train the default cross-entropy on probabilities."""
    for head in heads:
        plain = not overrides(task, "forward") and not head.name
        if _is_squashed(head.logits) or (
            plain and compile_settings.ends_in_probabilities(task.model)
        ):
            raise UsageError(
                "The model's last layer gives probabilities, and the loss takes logits. "
                f"Drop its softmax or sigmoid, {_OWN_LOSS}."
            )


@contextlib.contextmanager
def integer_labels_hinted(task: Task, spec: DataSpec) -> Iterator[None]:
    """Tells why labels are floats, should the task's loss fail on them."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if labels_become_floats(task, spec):
            error.add_note(
                "These labels have several integers an example, and reach a task's own loss as "
                "floats. Set `integer_labels = True` on the task to get them as integers."
            )
        raise


def labels_become_floats(task: Task, spec: DataSpec) -> bool:
    """Whether integer labels that are not known to be classes are taken for regression targets."""
    return spec.float_targets and overrides(task, "loss") and not task.integer_labels


def _is_squashed(outputs: tf.Tensor) -> bool:
    if tf.executing_eagerly():
        return keras_internals.keeps_logits(outputs)
    return _made_by(outputs) in ("Softmax", "Sigmoid")


def _is_affine(outputs: Any) -> bool:
    """Whether the graph ends in a product and a bias, as a layer with no activation does."""
    if _made_by(outputs) not in ("AddV2", "Add"):
        return _made_by(outputs) == "BiasAdd"
    products, biases = _unshaped(outputs).op.inputs
    return _made_by(products) in _PRODUCTS and _unshaped(biases).shape.rank == 1


def _made_by(tensor: Any) -> str | None:
    return _unshaped(tensor).op.type if tf.is_symbolic_tensor(tensor) else None


def _unshaped(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _RESHAPING:
        tensor = tensor.op.inputs[0]
    return tensor
