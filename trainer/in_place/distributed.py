"""`trainer.distribute`: the step under any strategy, for a loop of the user's own."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.assembly import phases
from trainer.assembly.evaluating import evaluator_of
from trainer.base import fit_internals
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.data import ArraySplit, Examples
from trainer.engine.loss.model_steps import AsGiven
from trainer.in_place import batches
from trainer.in_place.batches import Batch
from trainer.in_place.saving import RunFolder
from trainer.in_place.stepper import Stepper, Trainable
from trainer.input.sources.given_arrays import examples_of


def distribute(model: Trainable | Callable[[], Trainable], **flags: Any) -> "Distributed":
    """Returns an object whose `train_on_batch` takes the model's step on the devices of `flags`.

    The model is trained in place. Its weights are current whenever they are read, and what is
    assigned to them or to its optimizer counts from the next step on.

    Args:
        model: A compiled Keras model, whose `train_step` and optimizer are used as they are. Or a
            `Task`, which is updated as the flags say. Or a function that returns either, and is
            called once the devices are set up, as a cluster needs; see `Distributed.model`.
        **flags: Those of `Config` for placement, the runtime, workers and execution, with
            `grad_accum`, `seed`, `eager`, `trace_steps` and `keep_checkpoints`. With `run_dir`, a
            run that was saved there is resumed. A `Task` also takes the flags of its optimizer.

    Raises:
        UsageError: A flag does not apply, or the run folder holds another model.
    """
    if "steps_per_loop" in flags:
        raise UsageError("`steps_per_loop` does not apply: each call takes one step.")
    return Distributed(model, flags)


class Distributed:
    """What `distribute` returns. It is a context manager, which closes it.

    A batch may have any size. In a cluster, every worker makes the same calls with the same batch.
    """

    def __init__(
        self, model: Trainable | Callable[[], Trainable], flags: Mapping[str, Any]
    ) -> None:
        self._stepper = stepper = Stepper(model, flags)
        self._model = stepper.task.model if isinstance(stepper.task, AsGiven) else None
        self._folder = RunFolder(stepper) if stepper.runtime.config.run_dir else None
        self._closer = weakref.finalize(self, _close, self._folder, stepper)
        self._logs: dict[str, Any] = {}
        self._evaluators: dict[int, Any] = {}  # a task's, by the rows of a batch

    @property
    def model(self) -> keras.Layer:
        """The model that is trained."""
        return self._stepper.task.model

    @property
    def step(self) -> int:
        """The steps taken so far, with those of a run that was resumed."""
        return self._stepper.step

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Takes one step on a global batch, and returns its loss and metrics as Keras does."""
        if class_weight is not None:
            if sample_weight is not None:
                raise UsageError("Give `sample_weight` or `class_weight`, and not both.")
            sample_weight = fit_internals.class_weights_by_row(y, class_weight)
        if self._model:
            data = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
            variant, (tallies,) = self._stepper.train(batches.flattened(data))
            self._logs = self._stepper.logs_of(variant).of_step(tallies)
        else:
            variant, sums = self._stepper.train(Batch(self._stored(x, y, sample_weight)))
            self._logs = phases.metrics_of(variant.built.updates, sums)
        return self._returned(self._logs, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Returns a batch's loss and metrics, from the first tower."""
        if self._model:
            return self._model.test_on_batch(x, y, sample_weight, return_dict=return_dict)
        stepper, split = self._stepper, ArraySplit(self._stored(x, y, sample_weight))
        stepper.build_for(Batch(split.take(np.arange(len(split)))))
        if len(split) not in self._evaluators:
            config = rules.with_values(
                stepper.runtime.config, batch_size=len(split), eval_batch_size=len(split)
            )
            runtime = stepper.runtime._replace(config=config)
            self._evaluators[len(split)] = evaluator_of(runtime, stepper.network, stepper.spec)
        with stepper.runtime.modes():
            figures = self._evaluators[len(split)].evaluate(split, "test")
        return self._returned({n: v for n, v in figures.items() if n != "examples"}, return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """Returns the model's outputs as arrays, or those of a task's `predict`."""
        if self._model:
            return self._model.predict_on_batch(x)
        task, inputs = self._stepper.task, self._stored(x, None, None).map(tf.constant).inputs
        return tf.nest.map_structure(np.asarray, task.predict(task.prepare(inputs)))

    def save(self) -> None:
        """Writes a checkpoint, the weights and the last step's record to `run_dir`."""
        if not self._folder:
            raise UsageError("There is no run folder to save to. Give `distribute` a `run_dir`.")
        if self._logs:
            self._folder.record(self._logs, {})
            self._logs = {}
        self._folder.save({})

    def close(self) -> None:
        """Unlocks the run folder, and leaves the cluster. The model stays usable."""
        self._closer()

    def __enter__(self) -> "Distributed":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stored(self, x: Any, y: Any, weights: Any) -> Examples:
        given = keras.utils.pack_x_y_sample_weight(x, y, weights)
        return self._stepper.storer(examples_of(given, "The batch", rows=0))

    def _returned(self, logs: Mapping[str, Any], as_dict: bool) -> Any:
        if as_dict:
            return dict(logs)
        if self._model:
            return fit_internals.in_order(self._model, logs)
        return list(logs.values()) if len(logs) > 1 else next(iter(logs.values()))


def _close(folder: RunFolder | None, stepper: Stepper) -> None:
    if folder:
        folder.close()
    stepper.close()
