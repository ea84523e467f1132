"""The task interface: what a model's file tells the engine. A task never names a device."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer import classification, structures
from trainer.data import Split
from trainer.global_batch import GlobalBatch
from trainer.randomness import ExampleDraws


@dataclass(frozen=True)
class Batch:
    """The examples that a task's hooks work on: one micro-batch, or one evaluation batch.

    A training step cuts its global batch into `replicas x grad_accum` micro-batches. Write the
    hooks as for the whole of it: what they compute across rows is computed across all of its rows.
    Every tensor here has one row an example. The trainer makes the batch.

    Attributes:
        inputs: A tensor, or a dict of them, as `Task.prepare` returned it. In training, the hooks
            that follow `Task.augment` see the augmented inputs.
        labels: int64 class numbers or float targets, or a dict of them by output. None if the data
            has no labels. See `Task.integer_labels` for several integers an example.
        training: A Python bool: True in a training step and False in evaluation.
        ids: Each example's row in its split, as int64.
        epochs: The epoch in which each example was drawn, from 0, as int64. 0 in evaluation.
        random: Random numbers that depend on the seed, the epoch and the example, and not on how
            the batch was cut or where it runs. `uniform(shape, low, high)`, `normal(shape)` and
            `integers(high, shape)` each return one array of `shape` for every example, and each
            call draws anew. Use them in place of `tf.random`.
        state: These rows of each array of `Task.row_state`, by name. Assign a tensor of the same
            shape and type to an entry to keep it for the next step. It is empty in evaluation.
        sample_weights: Those of the data, or None. The step multiplies the loss by them, so a
            task's `loss` must not. They are here for metrics.
        num_classes: As in `DataSpec`.
    """

    inputs: Any
    labels: Any
    training: bool
    ids: tf.Tensor
    epochs: tf.Tensor
    random: ExampleDraws
    state: dict[str, tf.Tensor]
    sample_weights: Any = None
    num_classes: int | None = None
    _whole: GlobalBatch | None = None  # None if these rows are all

    @property
    def positions(self) -> tf.Tensor:
        """Each example's row in what `gather` returns, as int64."""
        return self._global.positions

    def gather(self, values: Any) -> tf.Tensor:
        """Returns these values for all examples of the global batch, in its order.

        Gradients flow back through it to every micro-batch. With --grad_accum, the micro-batches
        run once more for each round of gathers and sums, forward or backward. In evaluation, the
        global batch is the evaluation batch, of --batch_size rows unless --eval_batch_size is set.

        Args:
            values: A tensor of numbers with a row for each example of this batch.
        """
        return self._global.gather(values)

    def sum(self, values: Any) -> tf.Tensor:
        """Returns the sum of these values over all examples of the global batch.

        It equals `tf.reduce_sum(batch.gather(values), axis=0)`, and sends less between devices.

        Args:
            values: A tensor of numbers with a row for each example of this batch.
        """
        return self._global.sum(values)

    @property
    def _global(self) -> GlobalBatch:
        return self._whole or GlobalBatch(self.ids.shape[0], self.ids.shape[0])

    def with_inputs(self, inputs: Any) -> "Batch":
        """Returns a batch with these inputs, which shares every other field with this one."""
        return dataclasses.replace(self, inputs=inputs)

    def with_labels(self, labels: Any) -> "Batch":
        """Returns a batch with these labels, which shares every other field with this one."""
        return dataclasses.replace(self, labels=labels)


@dataclass(frozen=True)
class Group:
    """Trainable variables with an optimizer, learning rate or weight decay of their own.

    Return groups from `Task.groups`, as in `[Group("*/bias", decay_scale=0)]`. A variable belongs
    to the first group that matches it. One that matches none follows the run's flags.

    Attributes:
        match: A pattern for the variable's path, such as "logits/kernel", or for part of it, such
            as a layer's name; or a function that takes a Keras variable and returns a bool. * and ?
            are wildcards. A pattern that matches no variable left by the earlier groups is tried on
            their layers' paths, such as "block2/attention", and is then a `UsageError`.
        optimizer: A Keras optimizer class, or a function that makes an optimizer, but not an
            instance. It is called with the keyword `learning_rate`, which it must pass on, and may
            be called many times. None means the run's: --optimizer, or the compiled one.
        rate_scale: A factor on the scheduled rate, also if that comes from `compile`. Records show
            the rate before this factor.
        decay_scale: A factor on the weight decay, likewise. 0 turns it off for these variables.
    """

    match: str | Callable[[keras.Variable], bool]
    optimizer: Callable[..., keras.Optimizer] | None = None
    rate_scale: float = 1.0
    decay_scale: float = 1.0


@dataclass(frozen=True)
class Phase:
    """One of several updates in a step, such as a GAN's critic's. Return them from `Task.phases`.

    Each phase works on the step's global batch, and sees the weights that the one before it left.
    It has its own optimizer state, count of updates, clipping, loss scale and random draws. Sample
    and class weights multiply its loss.

    Attributes:
        name: An identifier. The phase's results are recorded as NAME_loss and NAME_METRIC.
        loss: A function of a `Batch` that runs the model and returns what `Task.loss` would. To
            report metrics too, it returns a dict with that as "loss", and what `Task.metrics`
            would under other names. It is traced as the task's hooks are.
        variables: What it trains: a layer of the task's model, one of its variables, a pattern as
            in `Group.match`, or a list of these. The other weights get no gradient from it.
        optimizer: As in `Group`. None means the run's. The task's `groups` take precedence.
        rate_scale: A factor on the scheduled --learning_rate.
        every: It runs only in the steps whose number, from 1, is a multiple of this.
        repeats: How often it runs in such a step, on the same examples and with new draws.
    """

    name: str
    loss: Callable[[Batch], Any]
    variables: Any
    optimizer: Callable[..., keras.Optimizer] | None = None
    rate_scale: float = 1.0
    every: int = 1
    repeats: int = 1


class Task:
    """A Keras model and how to train it.

    A model's function may return a plain Keras model, which is trained as `Task(model)`: with the
    loss, metrics and optimizer that `compile` gave it, by its own `train_step` if it has one or, if
    it is not compiled, as a classifier that gives logits. For anything else, return a subclass that
    overrides the hooks that differ.

    | When | Hooks |
    |---|---|
    | Before the first step | `encode`, `initialize`, `phases`, `groups`, `row_state` |
    | For each micro-batch | `prepare`, `augment`, `forward`, `loss`, `metrics`, in that order |
    | After each step | `after_update` |
    | For each evaluation | the same without `augment`, and then `summarize` |
    | Between epochs or steps | those of `callbacks` |
    | For each record, and at the end | `on_record`; `figures` |
    | In `predict` and `export` | `encode`, `prepare`, `predict` |

    The hooks of a micro-batch, and `predict`, are traced into a graph without AutoGraph. Their
    Python code runs only while tracing, so they hold TensorFlow or Keras ops, keep no Python state
    and do not branch on a tensor with `if`. A task never names a device.

    Args:
        model: A Keras model or layer. It must own every variable that is to be trained. Other
            layers that the task keeps, such as a teacher, are placed and saved, and never trained.

    Attributes:
        model: That model.
        label_smoothing: The value of --label_smoothing, which the default `loss` applies.
        integer_labels: Whether a task with its own `loss` gets labels of several integers an
            example, such as tags or pixel masks, as int64. By default it gets them as floats, as
            targets for regression, unless the data declares them to be classes.
        export_refusal: None, or a message that says why the task cannot be exported and what to
            do. `export` then stops with that message.
    """

    label_smoothing = 0.0
    integer_labels = False
    export_refusal: str | None = None
    _raw_pixels: Collection[str] = ()  # the inputs whose bytes stay; "" for the only one
    _preprocess_texts: Callable[..., Any] | None = None  # set if the model has a preprocessor
    _has_all_weights = False  # whether no first call is needed to make any
    _runs_train_step = False  # whether the model's `train_step` is the step

    def __init__(self, model: keras.Layer) -> None:
        self.model = model

    def encode(self, inputs: Any) -> Any:
        """Turns raw inputs into the form in which they are stored, such as text into token ids.

        It runs on the host, on many examples at a time, and not again in each epoch. So it must
        draw no random numbers, and must give every example the same shape.

        Args:
            inputs: A tensor, or a dict of them, with one row an example.

        Returns:
            A tensor or array, or a dict of them, with the same rows. By default, `inputs`.
        """
        return inputs

    def prepare(self, inputs: Any) -> Any:
        """Turns stored inputs into the model's, for every batch in training and afterwards.

        Args:
            inputs: A batch of what `encode` returned, as tensors.

        Returns:
            What becomes `batch.inputs`. By default, uint8 tensors of three or more axes, counting
            the batch's, become floats, and the rest is unchanged. Pictures are divided by 255,
            unless this method is not overridden and the model expects 0 to 255. See --pixels.
        """

        def scale(path: tuple[Any, ...], tensor: tf.Tensor) -> tf.Tensor:
            is_raw = structures.key_at(path) in self._raw_pixels
            if (
                tensor.dtype != "uint8"
                or len(tensor.shape) <= 2
                or (is_raw and self._runs_train_step)
            ):
                return tensor
            pixels = keras.ops.cast(tensor, keras.config.floatx())
            return pixels if is_raw else pixels / 255

        scaled = [scale(*each) for each in keras.tree.flatten_with_path(inputs)]
        return keras.tree.pack_sequence_as(inputs, scaled)

    def augment(self, batch: Batch) -> Any:
        """Changes a training batch at random. It runs before any --augment.

        Args:
            batch: A micro-batch with prepared inputs. Draw from `batch.random`, so that the result
                is the same on any devices and after a resume.

        Returns:
            The new inputs, which by default are `batch.inputs`. To change the labels too, as MixUp
            does, return `batch.with_inputs(...).with_labels(...)`. The default loss takes labels
            that are a probability for each class.
        """
        return batch.inputs

    def forward(self, batch: Batch) -> Any:
        """Runs the model on a batch, in training and in evaluation.

        Args:
            batch: The batch. Pass `batch.training` on to the model.

        Returns:
            The `outputs` of `loss` and `metrics`: a tensor, or any nest of them. Half-precision
            tensors are cast to float32 on the way. By default, the model's output for the inputs.
        """
        return self.model(batch.inputs, training=batch.training)

    def loss(self, batch: Batch, outputs: Any) -> Any:
        """Computes each example's loss, in training and in evaluation.

        Do not take the mean. The step multiplies by any sample and class weights, takes the mean
        over the global batch, and adds the model's own `losses`, such as its regularisers, once.

        If this method is not overridden, a compiled model's loss or its `compute_loss` is used in
        its place, and a Keras mask on the outputs makes the mean one over all real positions.
        --label_smoothing brings the default back. In an override, `super().loss` is always the
        default, and not the compiled loss.

        Args:
            batch: The batch, with its `labels`.
            outputs: What `forward` returned.

        Returns:
            A tensor of shape (rows,); any other shape is a `UsageError`. Or a pair of tensors
            `(values, weights)` with a row an example and any further axes, such as a loss and a
            mask for each token: the step divides the sum of their products by the sum of the
            weights over the global batch. No gradient flows through the weights.

            By default, a tensor with the cross-entropy of logits against class labels, with
            `label_smoothing` in training. A single logit is that of class 1 of two. Labels with
            more axes, as of a sequence, are averaged within each example, padding left out. Labels
            in a dict go to the outputs of the same names, whose losses are added.
        """
        smoothing = self.label_smoothing if batch.training else 0.0
        heads = classification.heads(self.model, batch.labels, outputs)
        return tf.add_n([head.mean_by_example(head.cross_entropy(smoothing)) for head in heads])

    def metrics(self, batch: Batch, outputs: Any) -> Mapping[str, Any]:
        """Computes what is reported beside the loss, in training and in evaluation.

        Training records hold each metric's mean. An evaluation hands all values to `summarize`.
        If this method is not overridden, a compiled model's metrics are reported too.

        Args:
            batch: The batch, with its `labels`.
            outputs: What `forward` returned.

        Returns:
            Tensors of shape (rows,), under any names but "loss". In evaluation they may have more
            axes after the first. A value may also be a pair `(values, weights)`, as for `loss`, or
            a Keras metric that is an attribute of the task and that this method has updated. By
            default, "accuracy" if the outputs are logits for class labels, and otherwise nothing.
        """
        heads = classification.scored_heads(self.model, batch.labels, outputs, batch.num_classes)
        return {head.metric_name: head.mean_by_example(head.correct()) for head in heads}

    def summarize(self, values: Mapping[str, np.ndarray], split: str) -> Mapping[str, float]:
        """Turns the values of a whole evaluation into its results, in NumPy.

        Override it for a score that is not a mean over examples, such as F1 or AUC. Before the
        first step it is tried on a sample. What that call does to the weights and to the task's
        attributes is taken back.

        Args:
            values: "loss" and each of `metrics`, with one row for each example of the split.
                Weighted ones are scaled so that their mean is the weighted mean. Keras's stateful
                metrics are not among them, and are added to the results.
            split: "validation" or "test". In training, validation data is evaluated first.

        Returns:
            Numbers by name, which are recorded and which --best_metric can name. By default, the
            mean of each array.
        """
        return {name: float(np.mean(array, dtype=np.float64)) for name, array in values.items()}

    def predict(self, inputs: Any) -> Any:
        """Computes what the `predict` command writes and an exported model returns.

        Args:
            inputs: A batch of inputs, after `encode` and `prepare`.

        Returns:
            A tensor, or a dict of them, with one row an example. By default, the model's output
            with `training=False`, and not that of `forward`.
        """
        return self.model(inputs, training=False)

    def phases(self) -> list[Phase]:
        """Declares several updates a step. It is called at each start, and for `eval`.

        Each phase's `loss` takes the place of `forward`, `loss` and `metrics` in training. It does
        in evaluation too, with a call of `summarize` for each phase, unless `loss` is overridden.

        Returns:
            `Phase`s in the order in which they run. By default none, which means one update of all
            trainable weights.
        """
        return []

    def after_update(self, step: tf.Tensor) -> None:
        """May assign to weights at the end of each step, as for a target network.

        It is traced into the step. It may read any weight and `assign` to any, and sees no data.

        Args:
            step: The number of the step that is ending, from 1, as an int64 tensor.
        """

    def groups(self) -> list[Group]:
        """Says which variables are updated in a way of their own. It is called at each start.

        Returns:
            `Group`s, of which the first that matches a variable wins. By default, none.
        """
        return []

    def row_state(self, batch_size: int) -> Mapping[str, np.ndarray]:
        """Declares state that each row of the global batch keeps from one step to the next.

        The persistent chains of an RBM are an example. The state belongs to a position in the
        batch and not to an example. Hooks reach it as `batch.state`, and checkpoints hold it.

        Args:
            batch_size: The size of the global batch.

        Returns:
            The first values by name, each with `batch_size` rows. By default, none.
        """
        return {}

    def initialize(self, train: Split) -> None:
        """May set weights from the data, as `adapt` does in Keras. By default it does nothing.

        It runs eagerly at every start, when the model is built and the step is not yet traced.
        The weights of a checkpoint or of --init_from are loaded after it, and so take precedence.

        Args:
            train: The training examples after `encode` and before `prepare`. For generated data,
                it holds the first batch, and for a tf.data pipeline its first pass.
        """

    def callbacks(self) -> list[keras.callbacks.Callback]:
        """Gives Keras callbacks, which run as in `fit`. It is called at each start.

        They may set the learning rate, assign to weights and stop the run, and checkpoints hold
        their state. In a cluster they run on the chief, whose decisions all workers follow. Only
        training runs them: `verify`, `audit` and `bench` do not.

        An epoch ends with the step that draws its last example, and then has a record and an
        evaluation, unless --eval_every=0. `on_train_begin` runs at a resume too. `on_train_end`
        does not run at --stop_after or a signal. Weights that it sets are evaluated again, and are
        the run's result. A run that a callback stopped stays stopped when it is resumed. A rate
        that is set replaces --learning_rate, so warm-up and `rate_scale` still multiply it.

        Returns:
            Instances such as `keras.callbacks.EarlyStopping`, or of your own subclass. By default,
            none.
        """
        return []

    def on_record(self, record: dict[str, Any]) -> None:
        """Sees each record before it is written to metrics.jsonl. By default it does nothing.

        It runs in Python between steps, and in a cluster on the chief alone. What it assigns to a
        variable reaches every tower, and checkpoints hold the task's attributes that it changes.

        Args:
            record: The step, the training means and any evaluation's results. Entries that are
                added to it are written too, and must be values that JSON can hold.
        """

    def figures(self) -> Mapping[str, np.ndarray]:
        """Draws pictures for the report, when the run ends or reaches --stop_after.

        It runs eagerly on the chief, with the averaged weights if --ema is set. An error here
        draws a warning and does not fail the run.

        Returns:
            Images by title, of shape (height, width) or (height, width, 3), as uint8 or as floats
            from 0 to 1. By default, none.
        """
        return {}
