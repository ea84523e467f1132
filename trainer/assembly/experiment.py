"""An experiment: a config's data and task with their step, which can advance and be evaluated."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.assembly import (
    adapted,
    building,
    lengths,
    model_loading,
    on_mesh,
    optimizing,
    phases,
    warm_start,
)
from trainer.assembly.callbacks import declared as declared_callbacks
from trainer.assembly.evaluating import evaluator_of
from trainer.assembly.loose import LooseVariables
from trainer.assembly.pixel_scale import PixelScale
from trainer.assembly.runtime import Runtime, open_runtime
from trainer.assembly.scheduling import schedule_of
from trainer.assembly.variants import OtherShapes
from trainer.base import blanks, garbage
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.config import layers, rules
from trainer.config.flag import Trait, having
from trainer.config.schema import FLAGS, Config
from trainer.data import Split
from trainer.engine.evaluation_programs import BatchHooks
from trainer.engine.length_loops import LengthLoops
from trainer.engine.loop import Loop
from trainer.engine.loss import model_steps, task_checks
from trainer.engine.micro_batch import MicroBatchFacts
from trainer.engine.model import layer_checks
from trainer.engine.model.network import Network
from trainer.engine.state import Copies
from trainer.input import stored
from trainer.input.generators import Piped
from trainer.input.loading import Data, open_data
from trainer.input.modes.mode import InputPlan
from trainer.input.modes.one_hot import OneHotColumns
from trainer.input.stored import Storer
from trainer.run_folder import checkpoint_keys, directions
from trainer.run_folder.base_weights import BaseWeights


@contextlib.contextmanager
def open_experiment(config: Config) -> Iterator["Experiment"]:
    """An experiment at step 0, with no run folder."""
    config, data = open_data(config)
    with (
        open_runtime(config) as runtime,
        contextlib.closing(Experiment(runtime, data)) as made,
    ):
        yield made


def _eager_unless_refused(config: Config) -> Config:
    if rules.stated(config, "eager"):
        return config
    is_compiled = config.strategy == "spmd" or (config.xla == "on" and rules.given(config, "xla"))
    if config.trace_steps or is_compiled:
        raise UsageError(
            "The model is compiled with run_eagerly=True, and --trace_steps, --xla=on and "
            "--strategy=spmd need a traced step. Drop that flag, or give --noeager."
        )
    return rules.with_values(config, eager=True)


def _base_weights(
    config: Config, network: Network, saved: Mapping[str, np.ndarray] | None
) -> BaseWeights:
    """Once the network has its first weights, or those that were `saved`."""
    if saved is not None:
        return BaseWeights.saved_in(saved)
    has_base = config.lora and not blanks.are_wanted()
    frozen = (p for p, v in network.weights.items() if not v.trainable and v.dtype != "string")
    is_kept = bool(config.init_from) or not layers.is_pretrained(config.model)
    return BaseWeights.of(frozen if has_base else (), network.view, is_kept)


class Experiment:
    @garbage.kept_cheap
    def __init__(
        self,
        runtime: Runtime,
        data: Data,
        saved: Mapping[str, np.ndarray] | None = None,
        on_stage: Callable[[str], None] = lambda stage: None,
        pixels: Mapping[str, str] | None = None,
        callbacks: Sequence[Any] = (),
        may_be_eager: bool = False,
        offset: int = 0,
    ) -> None:
        """`saved` has the values of a checkpoint that `restore` is about to be given.

        `on_stage` is told what is being built, as each part of that begins. `pixels` has the
        `PixelScale.rules` of a run that has begun. With `may_be_eager`, a model that is compiled
        with run_eagerly=True runs as under --eager. `offset` is as in `InputPlan`.
        """
        config, self.layout, self.strategy, self.all_devices, self.precision, _ = runtime
        self.config, self.data, self.runtime = config, data, runtime
        self.split = runtime.split
        rules.check_micro_batches(config.batch_size, self.split.micro_batches)
        self.schedule = schedule_of(config, data.epoch_size, offset)
        self.step = 0  # steps done
        self._piped = data.dataset.train.batches if isinstance(data.dataset.train, Piped) else None

        on_stage("building the model")
        with lengths.open_length_checked(config, data), runtime.new_variables():
            self.task = model_loading.load_task(config, data.spec, data.reading)
        if config.length_buckets and (why := getattr(self.task, "length_buckets_refusal", None)):
            raise UsageError(f"--length_buckets would have no effect: {why}. Drop the flag.")
        if may_be_eager and getattr(self.task.model, "run_eagerly", False):
            self.config = config = _eager_unless_refused(config)
            self.runtime = runtime = runtime._replace(config=config)
        model_steps.check_fit(self.task)
        model_steps.adopt(self.task)
        layer_checks.check_backend(self.task.model)
        storer = Storer(self.task, config.precision)
        sample, train = storer(data.sample), data.dataset.train
        train = storer.split(train) if isinstance(train, Split) else train
        self.held_out = {name: storer.split(split) for name, split in data.held_out().items()}
        self._named_sets = {name: storer.split(split) for name, split in data.named_sets.items()}
        if why := model_steps.why_not_evaluated(self.task):
            self.held_out = {}
            for name in (
                *having(FLAGS, Trait.HELD_OUT),
                "validation_split",
                "test_split",
                "eval_sets",
            ):
                rules.refuse_if_given(config, name, why)
        if pixels is None:
            self.pixels = PixelScale.by_data(config, self.task, sample, data.layout)
        else:
            self.pixels = PixelScale.recorded(self.task, sample, pixels)
        with tf.device(HOST):
            with adapted.stand_ins(self.task.model), runtime.new_variables():
                optimizers = phases.build(self.task, data.spec, sample, config)
            self.network = Network(self.task, config.place, config.remat)
            layer_checks.check_layers(self.network.layers.values(), self.split.micro_batches)
            first = train if isinstance(train, Split) else data.stored_start(storer)
            if task_checks.labels_become_floats(self.task, data.spec):
                first = stored.with_float_targets(first, config.precision)
            self.adapted = warm_start.initialize(self.network, first, config.init_from, saved)
        self.base = _base_weights(config, self.network, saved)
        self.pixels.settle(self.network, data.spec)
        self.network.keep_state_of(optimizers)
        self.callbacks = declared_callbacks(self.task, callbacks, config)  # for the outer loop
        self.schedule = dataclasses.replace(self.schedule, has_callbacks=bool(self.callbacks))

        self.length_buckets = lengths.buckets_of(config, train, sample)
        one_hot_sizes = [] if storer.encodes else data.one_hot_sizes
        own_rows, seconds_per_example = on_mesh.shared_input(runtime, data.seconds_per_example)
        plan = InputPlan(
            train,
            storer,
            sample,
            seconds_per_example,
            self.split,
            dict(enumerate(self.strategy.devices, self.strategy.first_replica)),
            self.schedule.steps,
            config.seed,
            config.steps_per_loop,
            config.resident_split,
            config.feed_workers,
            self.length_buckets,
            crops=data.crops,
            offset=offset,
            own_rows=own_rows,
            one_hot=OneHotColumns.if_large(one_hot_sizes, data.examples or 0),
        )
        self.kernels = runtime.kernels(self.network)
        builder = building.StepBuilder(
            runtime, self.network, self.kernels, data.spec, self.schedule, on_stage
        )
        built = builder.build(runtime, plan)
        self._builder, self._other_shapes = builder, OtherShapes(builder, runtime, storer)
        self._first_trainable = self.network.trainable_now()
        self.updates, self.norms = built.updates, built.norms
        self.in_place, self.state = built.placed.in_place, built.state
        self.xla, self.buckets, self.loop = built.xla, built.buckets, built.loop
        self.inputs, self.input_reason = built.inputs, built.input_reason
        self.pipelining, self.cut = built.placed.pipelining, built.placed.cut
        if data.context and any(facts.loss.masked for facts in self.facts):
            raise UsageError(
                "The model's mask would leave some positions out of the loss, and a corpus has no "
                f"padding: id 0 is {data.spec.class_names[0]!r}. Drop any mask_zero=True."
            )
        self.loose = LooseVariables(
            self.network,
            (function for each in self.updates for function in each.traces.by_rows.values()),
            (copy for copies in self.state.weights.values() for copy in copies),
        )
        self.optimization = optimizing.together(
            {u.update.name: u.optimization for u in self.updates}
        )
        self.schedule = self.optimization.schedule
        self.evaluator = evaluator_of(
            runtime,
            self.network,
            data.spec,
            self.cut if self.pipelining else None,
            self.kernels,
        )

    @property
    def facts(self) -> list[MicroBatchFacts]:
        """Of each update's micro-batch."""
        return [each.traces.facts for each in self.updates]

    @property
    def unseeded(self) -> tuple[str, ...]:
        """The ops that draw from a generator with state."""
        return tuple(op for facts in self.facts for op in facts.unseeded)

    @property
    def metric_names(self) -> tuple[str, ...]:
        names = {u.update.name: u.traces.facts.loss.tallies.names for u in self.updates}
        return tuple(phases.named({phase: dict.fromkeys(own, 0.0) for phase, own in names.items()}))

    @functools.cached_property
    def metric_modes(self) -> dict[str, str]:
        """For each metric of which it is known, "max" if more is better and else "min"."""
        labels = self.data.spec.label_shape
        outputs = [*(getattr(self.task.model, "output_names", None) or ())]
        outputs += labels if isinstance(labels, dict) else ()
        found = {}
        for update, _, traces in self.updates:
            tallies = traces.facts.loss.tallies
            declared = {name: "max" if s > 0 else "min" for name, s in tallies.signs.items() if s}
            for name in tallies.names:
                if mode := directions.mode_of(name, declared, outputs):
                    found[f"{update.name}_{name}" if update.name else name] = mode
        return found

    @property
    def compiled(self) -> bool:
        return self.loop.function is not None

    def steps_at_hand(self, timeout: float) -> int:
        """How many steps one call could run now; 0 if their input does not come in time."""
        return self.inputs.window(self.step)[1] if self.inputs.ready(self.step, timeout) else 0

    def compile(self) -> None:
        """Traces and places the loop, if that is still to do. `advance` does so by itself."""
        if not self.compiled:
            self.loop.compile(self.inputs.window(self.step)[0])

    def advance(self, steps: int) -> None:
        """Runs `steps` steps, in as few calls as the input allows."""
        self.compile()
        if self._piped:
            self._piped.check_variables()
        end = self.step + steps
        self.norms.expect_end(end)
        while self.step < end:
            window, left = self.inputs.window(self.step)
            count = min(end - self.step, left, self.config.steps_per_loop or left)
            loop: Loop | LengthLoops = self.loop
            if batch := self.inputs.other_shape(self.step):
                variant = self._other_shapes.prepared(batch, self.step + 1)
                loop, window = variant.loop, variant.inputs.current
            loop.run(window, self.step, count)
            self.step += count
        self._show_step()

    def make_step_again(self) -> None:
        """Traces it anew, with the layers as they are now, on the state that the run has."""
        trainable, names = self.network.trainable_now(), self.metric_names
        if late := [path for path in trainable if path not in self._first_trainable]:
            raise UsageError(
                f"A callback unfreezes {late[0]}, for which the optimizer has no state. Build the "
                "model with it trainable, and freeze it in `on_train_begin`."
            )
        if self.config.ema and trainable != self._first_trainable:
            raise UsageError(
                "A callback freezes weights, whose average under --ema would stop short of them. "
                "Drop --ema, or start another run with --init_from."
            )
        built = self._builder.again(self.runtime, self.inputs, trainable)
        self.updates, self.xla, self.buckets, self.loop = (
            built.updates,
            built.xla,
            built.buckets,
            built.loop,
        )
        self._other_shapes = OtherShapes(self._builder, self.runtime, self.inputs.plan.storer)
        if self.metric_names != names:
            raise UsageError(
                f"After a callback's change, the step reports {', '.join(self.metric_names)} in "
                f"place of {', '.join(names)}. Have it report the same throughout."
            )

    def at(self, done: int) -> tuple[int | None, Loop]:
        """For a timeline: the length bucket of the step after `done`, if any, and its loop."""
        variant = self._other_shapes.by_step.get(done + 1)
        return (None, variant.loop) if variant else self.loop.at(done)

    def restore(self, values: Mapping[str, np.ndarray]) -> None:
        """Loads a checkpoint's values, before the first step."""
        self.state.load(checkpoint_keys.variables_in(values))
        self.loose.restore(checkpoint_keys.loose_in(values))
        self.step = int(values[checkpoint_keys.STEP])
        if self._piped:
            self._piped.restore(checkpoint_keys.input_in(values))
        self._show_step()

    def _show_step(self) -> None:
        if self.network.live_optimizer:
            self.network.live_optimizer.show_step(self.step)

    def take_metrics(self) -> dict[str, float]:
        """The mean loss and metrics of the steps since the last call."""
        taken = [state.counters.metrics.numpy() for state in self.state.updates]
        for state, sums in zip(self.state.updates, taken, strict=True):
            state.counters.metrics.assign(np.zeros_like(sums))
        return self.metrics_of(taken)

    def metrics_of(self, counted: Sequence[np.ndarray]) -> dict[str, float]:
        """From values of each update's `metrics` counter."""
        return phases.metrics_of(self.updates, counted)

    def why_micro_batches_matter(self) -> list[str]:
        """Each reason why the weights depend on the number of micro-batches, beyond rounding."""
        reasons = (why for each in self.updates for why in each.traces.why_micro_batches_matter())
        with self.gathered():
            return list(dict.fromkeys(reasons))

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model has all its weights, even under `sharded`. All workers enter it."""
        return self.state.gathered()

    def copies(self) -> dict[str, Copies]:
        """Those of each weight, with the model's own first. Call it inside `gathered`."""
        variables = self.network.variables
        return {p: self.state.weights.get(p) or [v.value] for p, v in variables.items()}

    def weights(self) -> dict[str, np.ndarray]:
        with self.gathered():
            return self.network.values()

    def values(self) -> dict[str, np.ndarray]:
        """What a checkpoint holds. Under `sharded` all workers call it, and the chief gets it."""
        place = (
            self._piped.saved(self.inputs.plan.batches_read(self.step), self.config.batch_size)
            if self._piped
            else {}
        )
        others = checkpoint_keys.of_loose(self.loose.changed()) | checkpoint_keys.of_input(place)
        return self.state.values(in_pieces=True) | others

    def evaluate(
        self, on_batch: Callable[[], None] = lambda: None, hooks: BatchHooks | None = None
    ) -> dict[str, dict[str, float]]:
        """Metrics for `validation`, then `test`, as far as the data has them, and --eval_sets.

        `hooks` are for the batches of the first.
        """
        with self.averaged_weights():
            figures = {
                name: self.evaluator.evaluate(split, name, on_batch, None if number else hooks)
                for number, (name, split) in enumerate((self.held_out | self._named_sets).items())
            }
        if task_checks.overrides(self.task, "summarize"):  # which may assign to the first copy
            self.state.spread_first_copies()
        return figures

    def pictures(self) -> Mapping[str, np.ndarray]:
        """The task's own, for the report."""
        with self.averaged_weights():
            return self.task.figures()

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside, the model holds the moving average of its weights, if there is one."""
        if store := self.strategy.store:
            weights, kept = self.state.weights, self.state.average.items()
            with store.standing_in({store.adopt(weights[p][0]): store.adopt(v) for p, v in kept}):
                yield
            return
        with self.gathered():
            averages = self.state.averages()
            live = {path: self.network.variables[path].numpy() for path in averages}
            self.network.assign(averages)
            try:
                yield
            finally:
                self.network.assign(live)

    def close(self) -> None:
        self.inputs.close()
        if self.network.live_optimizer:
            self.network.live_optimizer.reset()
