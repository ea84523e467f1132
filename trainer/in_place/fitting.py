"""`trainer.fit`: Keras's `Model.fit`, on the devices that the flags name."""

import contextlib
import contextvars
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from trainer.base import console, fit_internals, keras_hub_internals, patches
from trainer.base.errors import UsageError
from trainer.engine.loss import model_steps
from trainer.in_place import epochs as epoch_running
from trainer.in_place.saving import RunFolder
from trainer.in_place.stepper import Stepper
from trainer.training.callbacks.attributes import Attributes

_STEPPER = "_trainer_stepper"  # on a model: the flags of its last `fit`, and what that has traced
_PREPROCESSED = contextvars.ContextVar("preprocessed", default=False)
# These keep their state in files or in nothing, and so are made anew at a resume.
_NOT_SAVED = ("BackupAndRestore", "CSVLogger", "ProgbarLogger", "TensorBoard")


def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: str | int = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Sequence[int] = 1,
    **flags: Any,
) -> keras.callbacks.History:
    """Trains a compiled model in place, as `model.fit` would on one device with the same batches.

    Every argument up to `validation_freq` means what it does in `keras.Model.fit`. The model's own
    `train_step` and optimizer are used, so a second call goes on where the first one ended.

    Args:
        **flags: As for `distribute`, such as `towers=2`. With `run_dir`, each epoch is saved, and a
            new model resumes after the last epoch that is saved there.

    Returns:
        Keras's `History`.

    Raises:
        UsageError: A flag does not apply, or the model overrides `fit`.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "flags")}
    if not isinstance(model, keras.Model):
        raise UsageError("trainer.fit takes a Keras model. For a task, use trainer.distribute.")
    if keras_hub_internals.fit_only_preprocesses(model) and not _PREPROCESSED.get():
        return _beneath_own_fit(model, given, flags)
    stepper = _stepper_of(model, flags)
    model_steps.check_fit(stepper.task)
    if validation_split and validation_data is None:
        (x, y, sample_weight), validation_data = fit_internals.split_off_validation(
            (x, y, sample_weight), validation_split
        )
    source = epoch_running.source_of(
        stepper,
        x=x,
        y=y,
        sample_weight=sample_weight,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        shuffle=shuffle,
        class_weight=class_weight,
    )
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            callbacks,
            add_history=True,
            add_progbar=verbose != 0,
            verbose=verbose,
            epochs=epochs,
            steps=source.steps,
            model=model,
        )

    def validate(epoch: int) -> dict[str, Any]:
        if validation_data is None or not fit_internals.should_evaluate(
            model, epoch, validation_freq
        ):
            return {}
        held_x, held_y, weights = keras.utils.unpack_x_y_sample_weight(validation_data)
        size = validation_batch_size or batch_size
        evaluate = (
            functools.partial(keras.Model.evaluate, model)
            if _PREPROCESSED.get()
            else model.evaluate
        )
        with stepper.validating():
            return evaluate(
                held_x,
                held_y,
                size,
                verbose,
                weights,
                validation_steps,
                callbacks,
                return_dict=True,
            )

    with contextlib.ExitStack() as stack:
        folder = None
        if stepper.runtime.config.run_dir:
            folder = stack.enter_context(contextlib.closing(RunFolder(stepper)))
            source.on_batch = folder.begin_with
        if verbose and not stepper.is_built:
            console.say(
                f"devices  {', '.join(stepper.runtime.all_devices)} ({stepper.runtime.layout.note})"
            )
        run_epoch = epoch_running.EpochRunner(stepper, source, callbacks, folder)
        saved_callbacks = _begin(model, callbacks, folder)
        resumed = folder.resumed if folder else {}
        logs = resumed.get("logs")
        if resumed and resumed["epoch"] < epochs and not stepper.is_built:
            source.resume(resumed["starts"])
        source.starts = [*resumed.get("starts", ())]
        first = resumed.get("epoch") or fit_internals.restored_epoch(model) or initial_epoch
        for epoch in range(first, first if model.stop_training else epochs):
            model.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            trained = run_epoch()
            validated = validate(epoch)
            logs = trained | {f"val_{name}": value for name, value in validated.items()}
            callbacks.on_epoch_end(epoch, logs)
            if folder:
                added = {n: v for n, v in logs.items() if n.removeprefix("val_") not in validated}
                folder.record(trained | added, validated)
                state = {"epoch": epoch + 1, "stopped": model.stop_training, "logs": logs}
                state["starts"] = source.starts
                state["callbacks"] = [each.saved() for each in saved_callbacks]
                is_over = model.stop_training or epoch + 1 == epochs
                folder.save(state, "finished" if is_over else "stopped")
            if model.stop_training:
                break
        if isinstance(model.optimizer, keras.Optimizer) and model.optimizer.built and epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs=logs)
    return model.history


def _beneath_own_fit(
    model: keras.Model, given: Mapping[str, Any], flags: Mapping[str, Any]
) -> keras.callbacks.History:
    """A KerasHub task's `fit` preprocesses the data, and then calls ours in place of Keras's."""

    def ours(model: keras.Model, **kwargs: Any) -> keras.callbacks.History:
        token = _PREPROCESSED.set(True)
        try:
            return fit(model, **{**kwargs, **flags})
        finally:
            _PREPROCESSED.reset(token)

    with patches.FIT.replaced(ours):
        return model.fit(**{name: value for name, value in given.items() if value is not None})


def _stepper_of(model: keras.Model, flags: Mapping[str, Any]) -> Stepper:
    """A second call with the same flags traces nothing again."""
    wanted = dict(flags), model.run_eagerly
    earlier, stepper = vars(model).get(_STEPPER, (None, None))
    if earlier == wanted:
        return stepper
    if stepper:
        stepper.close()
    new = Stepper(model, flags)
    new.step = stepper.step if stepper else 0  # so that random layers go on to new numbers
    vars(model)[_STEPPER] = wanted, new
    return new


def _begin(model: keras.Model, callbacks: Any, folder: RunFolder | None) -> list[Attributes]:
    """Begins training, gives the callbacks any state that was saved, and returns what saves it."""
    not_saved = tuple(getattr(keras.callbacks, name) for name in _NOT_SAVED)
    own = [each for each in callbacks.callbacks if folder and not isinstance(each, not_saved)]
    attributes = [Attributes(each, set(map(id, model.weights))) for each in own]
    model.stop_training = False
    callbacks.on_train_begin()
    if folder and (resumed := folder.resumed):
        if len(resumed["callbacks"]) != len(attributes):
            raise UsageError("The run had other callbacks. Give the same, or another `run_dir`.")
        for each, saved in zip(attributes, resumed["callbacks"], strict=True):
            each.restore(saved)
        model.stop_training = resumed["stopped"]
    return attributes
