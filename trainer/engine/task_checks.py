"""Refuses a task that would train wrongly in silence."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.base import console, keras_internals, refusals
from trainer.base.errors import UsageError
from trainer.classification import Head
from trainer.data import DataSpec
from trainer.engine import compiled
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
_WARNED: weakref.WeakSet[keras.Layer] = weakref.WeakSet()  # a model is traced many times


def overrides(task: Task, method: str) -> bool:
    """A task may keep a plain value under the name of a hook that is newer than it is."""
    own = getattr(task, method)
    return callable(own) and getattr(own, "__func__", None) is not getattr(Task, method)


def check_steps(task: Task, began_earlier: bool) -> None:
    """A task with a loss of its own has taken the place of the model's steps."""
    for method in ("train_step", "test_step"):
        if compiled.overrides(task.model, method) and not (
            overrides(task, "loss") or overrides(task, "phases")
        ):
            if began_earlier:  # under a release that ignored it, whose runs must resume
                console.warn(f"The model's `{method}` is not called. A new run would be refused.")
                continue
            raise UsageError(
                f"The model overrides `{method}`, which only `fit` and `evaluate` call. Move its "
                "loss into `compute_loss`, or return a trainer.Task whose `forward`, `loss` and "
                "`metrics`, or whose `phases`, do what it did (docs/models.md)."
            )


def check_keras_loss(model: keras.Layer, labels: Any) -> None:
    if keras_internals.compiled_loss(model) is None or compiled.overrides(model, "compute_loss"):
        return
    if labels is None:
        raise UsageError(
            "The model is compiled with a loss, and the data has no labels. Give it some, which "
            "for an autoencoder are the inputs, or return a trainer.Task with its own `loss`."
        )
    last = model.layers[-1] if isinstance(model, keras.Sequential | keras.Function) else None
    is_linear = isinstance(last, keras.layers.Dense) and last.activation is keras.activations.linear
    if is_linear and compiled.output_kind(model) == "probabilities" and model not in _WARNED:
        _WARNED.add(model)
        console.warn(
            "The compiled loss takes probabilities, and the model's last layer has no "
            "softmax or sigmoid. If it gives logits, make the loss with from_logits=True."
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
        plain = not overrides(task, "forward") and not head.name
        if _is_squashed(outputs) or (plain and compiled.ends_in_probabilities(task.model)):
            refusals.current().refuse(
                "The model's last layer gives probabilities, and the loss takes logits. "
                f"Drop its softmax or sigmoid, {_OWN_LOSS}.",
                "they go on being taken for logits",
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
    while tf.is_symbolic_tensor(outputs) and outputs.op.type in _RESHAPING:
        outputs = outputs.op.inputs[0]
    return tf.is_symbolic_tensor(outputs) and outputs.op.type in ("Softmax", "Sigmoid")
