"""Takes steps on the caller's own model, whose variables it moves to the strategy's devices."""

import contextlib
import io
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from trainer.assembly import meetings, phases, runtime, scheduling, train_steps
from trainer.assembly.building import StepBuilder
from trainer.assembly.precision import Precision
from trainer.assembly.variants import Signature, Variant
from trainer.base import console, internals
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.cluster import discovery
from trainer.config import rules
from trainer.data import DataSpec
from trainer.engine.loop import Loop
from trainer.engine.loss import model_steps
from trainer.engine.model import layer_checks
from trainer.engine.model.network import Network
from trainer.engine.optim.guard import NotFinite
from trainer.engine.state import TrainState, new_variable
from trainer.in_place import batches, flags
from trainer.in_place.batches import Batch
from trainer.in_place.logs import LogReader
from trainer.in_place.resident import Indexed
from trainer.input import loading
from trainer.input.modes.given import Given
from trainer.input.stored import Storer
from trainer.step_input import Window
from trainer.task import Task

Trainable: TypeAlias = keras.Model | Task
_OWNER = "_trainer_placement"  # on a model, what stands for the latest placing of its variables


class Stepper:
    def __init__(
        self, model: Trainable | Callable[[], Trainable], given: Mapping[str, Any]
    ) -> None:
        """A function that builds the model is called once the devices are set up."""
        config, is_built = flags.config_of(None, given), isinstance(model, keras.Layer | Task)
        if discovery.is_wanted(config) and (is_built or config.strategy == "sharded"):
            raise UsageError(
                "In a cluster, give trainer.distribute a function that builds the model, as a "
                "worker must join before TensorFlow runs any op. Use `multi_worker` or `spmd`, "
                "as `sharded` leaves no worker with the whole model."
            )
        with contextlib.ExitStack() as stack:
            started = stack.enter_context(runtime.started(config))
            with started.new_variables():
                self.task = _task_of(model() if callable(model) and not is_built else model)
            config = flags.config_of(self.task.model, given)
            self._stack = stack.pop_all()
        self.runtime = started._replace(config=config, precision=Precision(config.precision))
        self.reseed(int(started.strategy.exchange(b"%d" % config.seed)[0]))
        self.step = 0  # steps done
        self._has_warned = False
        self._validation: Any  # a `MeshValidation`, once one is needed
        self.storer = Storer(self.task, self.runtime.config.precision)
        self.on_built: Callable[[Batch], None] = lambda batch: None  # once there is a `state`
        self.around_call: Callable[[int], Any] = lambda done: contextlib.nullcontext()
        self._forget()

    def reseed(self, seed: int) -> None:
        """Call it before the first step."""
        config = rules.with_values(self.runtime.config, seed=seed)
        self.runtime = self.runtime._replace(config=config)

    def close(self) -> None:
        store = self.runtime.strategy.store
        if store and self.runtime.strategy.workers > 1 and self.is_built:
            # The host takes each whole weight while the other workers can still hand theirs over.
            for variable in self.network.variables.values():
                store.adopt(variable.value).fetch(alone=False)
        self._stack.close()

    @property
    def state(self) -> TrainState:
        return self.latest.built.state

    @property
    def usual(self) -> Variant:
        """The step for full batches. The latest may be that of an epoch's short last one."""
        return [*self._resident.values(), *self._given.values(), self.latest][0]

    @property
    def is_built(self) -> bool:
        return self._builder is not None

    def logs_of(self, variant: Variant) -> LogReader:
        return self._logs[id(variant)]

    def train(self, batch: Batch) -> tuple[Variant, list[np.ndarray]]:
        """One step, and the tallies of each of its updates."""
        batch, variant = self._for_given(batch)
        if self.runtime.strategy.workers > 1 and (variant.is_alone or not variant.loop.function):
            self._check_same_on_workers(batch)
        return variant, self.run(variant, batch, variant.inputs.of_batch(batch.examples), 1)

    def build_for(self, batch: Batch) -> None:
        """Places the model, if no step has done so yet."""
        if not self.is_built:
            self._for_given(batch)

    def resident(self, batch: Batch) -> Variant:
        """The step that takes batches like this one from resident arrays."""
        self._check_current()
        if (signature := batch.signature) not in self._resident:
            self._resident[signature] = self._variant(batch, signature, Indexed)
        return self._resident[signature]

    def run(self, variant: Variant, like: Batch, window: Window, count: int) -> list[np.ndarray]:
        """`count` steps from a window of the variant's input, and the sum of their tallies."""
        self.latest, variant.inputs.current = variant, window
        if isinstance(self.task, model_steps.AsGiven):
            self.task.pack = like.pack
        with self.runtime.modes():
            if variant.loop.function is None:
                variant.loop.compile(window, _specs(window, variant))
            self._spread_first_copies()
            with self.around_call(self.step), self._as_keras_on_nan():
                variant.loop.run(window, self.step, count)
        self.step += count
        tallies = [each.counters.metrics.numpy() for each in self.state.updates]
        for each, taken in zip(self.state.updates, tallies, strict=True):
            each.counters.metrics.assign(np.zeros_like(taken), read_value=False)
        return tallies

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Inside, Keras's `evaluate` runs where the model's weights are."""
        if not ((store := self.runtime.strategy.store) and self.is_built):
            yield
            return
        from trainer.in_place.mesh_validation import MeshValidation  # which needs JAX

        self._validation = self._validation or MeshValidation(self.task.model, store)
        with self.runtime.modes(), self._validation.in_use():
            yield

    def at(self, done: int) -> tuple[None, Loop]:
        """For a timeline: no length bucket, and the loop that is running."""
        return None, self.latest.loop

    def _check_same_on_workers(self, batch: Batch) -> None:
        arrays = (
            repr(a.tolist()).encode() if a.dtype == object else a.tobytes()
            for a in batch.examples.arrays()
        )
        digest = repr(list(map(zlib.crc32, arrays))).encode()
        if len(set(self.runtime.strategy.exchange(digest))) > 1:
            raise UsageError(
                "The workers were given different batches. Give each the same global batch, of "
                "which it takes its own rows, and seed whatever shuffles the data."
            )

    def _for_given(self, batch: Batch) -> tuple[Batch, Variant]:
        self._check_current()
        if self.runtime.config.eager:  # which traces nothing, and so needs no bound
            signature = batch.signature
        else:
            batch, signature = batches.to_trace(batch, self._given)
        if signature not in self._given:
            self._given[signature] = self._variant(batch, signature, Given)
        return batch, self._given[signature]

    def _forget(self) -> None:
        self._builder: StepBuilder | None = None
        self._validation = None
        self._logs: dict[int, LogReader] = {}  # by the variant's id
        self._given: dict[Signature, Variant] = {}
        self._resident: dict[Signature, Variant] = {}

    def _check_current(self) -> None:
        """As in Keras, `compile` and `make_train_function(force=True)` have the step made anew."""
        if self._builder and self._marks != _marks_on(self.task.model):
            if not model_steps.is_used(self.task, training=True):
                raise UsageError(
                    "The task's model was compiled or distributed again, and this object holds the "
                    "state of its optimizer as it was. Call trainer.distribute anew."
                )
            self._forget()

    def _variant(self, batch: Batch, signature: Signature, mode: type[Given | Indexed]) -> Variant:
        is_first = self._builder is None
        if isinstance(self.task, model_steps.AsGiven):
            self.task.pack = batch.pack
        with self.runtime.modes():
            builder = self._builder or self._first_builder(batch)
            made = Variant.of(builder, self.runtime, self.storer, batch.examples, signature, mode)
        self.latest, updates = made, made.built.updates
        self._logs[id(made)] = LogReader(updates[0].traces.facts.loss)
        if made.inputs.plan.split.micro_batches > 1 and not self._has_warned:
            for line in meetings.of_batch_norm(updates):
                console.warn(f"{line.replace('--sync_batch_norm', 'sync_batch_norm=True')}.")
            self._has_warned = True
        if is_first:
            self._builder = builder
            self._take_over(batch)
        return made

    def _first_builder(self, batch: Batch) -> StepBuilder:
        task, config, strategy = self.task, self.runtime.config, self.runtime.strategy
        self.spec: DataSpec = loading.spec_of(batch.examples, ())
        with tf.device(HOST):
            if model_steps.is_used(task, training=True):
                optimizers = train_steps.build(task, self.spec, batch.examples, config.eager)
            else:
                optimizers = phases.build(task, self.spec, batch.examples, config)
            self.network = Network(task, config.place, config.remat)
        layer_checks.check_layers(
            self.network.layers.values(), strategy.replicas * config.grad_accum
        )
        self.network.is_in_use = True
        self.network.keep_state_of(optimizers)
        if strategy.workers > 1:
            self._take_chief_s_variables()
        kernels, schedule = self.runtime.kernels(self.network), scheduling.schedule_of(config, None)
        return StepBuilder(self.runtime, self.network, kernels, self.spec, schedule)

    def _take_chief_s_variables(self) -> None:
        strategy = self.runtime.strategy
        for variable in self.network.variables.values():
            buffer = io.BytesIO()
            if not strategy.worker:
                np.save(buffer, variable.numpy())
            variable.assign(np.load(io.BytesIO(strategy.exchange(buffer.getvalue())[0])))

    def _take_over(self, batch: Batch) -> None:
        """Keras's own functions may hold variables that have moved, and so are made anew."""
        model, state = self.task.model, self.state
        if isinstance(model, keras.Model):
            model.test_function = model.predict_function = None
            default = tf.zeros(()).device
            for variable in (v for v in model.metrics_variables if v.value.device != default):
                internals.rehome(variable, new_variable(variable.numpy(), default, variable.name))
            if any(variable.value.device != default for variable in model.variables):
                model.jit_compile = False  # XLA reads variables on one device only
            if model.compiled:
                model.make_train_function(force=True)
        vars(model)[_OWNER] = object()
        self._marks = _marks_on(model)
        # The caller may have assigned to the model since the last call.
        spread = tf.function(state.spread_first_copies, autograph=False)
        has_copies = any(copies[1:] for copies in state.weights.values())
        self._spread_first_copies = spread.get_concrete_function() if has_copies else lambda: None
        state.counters.step.assign(self.step)
        self.on_built(batch)

    @contextlib.contextmanager
    def _as_keras_on_nan(self) -> Iterator[None]:
        """Keras reports a loss that is not finite and goes on, so `TerminateOnNaN` can see it."""
        try:
            yield
        except NotFinite:
            if not isinstance(self.task, model_steps.AsGiven):
                raise
            self.state.counters.fault.assign(tf.zeros_like(self.state.counters.fault))


def _task_of(model: Trainable) -> Task:
    if isinstance(model, Task):
        model_steps.adopt(model)
        return model
    if not isinstance(model, keras.Model) or not model.compiled:
        raise UsageError("Give a Keras model that is compiled, or a trainer.Task.")
    layer_checks.check_backend(model)
    return model_steps.AsGiven(model)


def _marks_on(model: keras.Layer) -> tuple[Any, Any]:
    return vars(model).get(_OWNER), getattr(model, "train_function", None)


def _specs(window: Window, variant: Variant) -> Window | None:
    """Those of all windows that the variant will be given, if they have other sizes than this."""
    if isinstance(variant.inputs, Indexed):
        return window._replace(replicas=tf.nest.map_structure(_any_length, window.replicas))
    return variant.specs(window)


def _any_length(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)
