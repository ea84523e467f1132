"""Puts a config's data, task, strategy and step together."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer import strategies
from trainer.config import rules
from trainer.config.schema import Config
from trainer.data import ArraySplit, Split
from trainer.devices import setup
from trainer.devices.layout import Layout
from trainer.devices.names import HOST
from trainer.engine import model_loading, passes, placement, recurrent, update, xla
from trainer.engine.evaluation import Evaluator
from trainer.engine.guard import Guard
from trainer.engine.loop import Loop
from trainer.engine.network import Network
from trainer.engine.passes import Rows
from trainer.engine.replica import Replicas
from trainer.engine.schedule import Schedule
from trainer.engine.shard import METRICS, ShardFunction
from trainer.engine.sharding import Sharding
from trainer.engine.step import Step
from trainer.engine.store import Store
from trainer.errors import UsageError
from trainer.input.loading import Data, open_data
from trainer.input.modes import choice
from trainer.input.modes.mode import Supply
from trainer.input.stored import Storer
from trainer.runs import warm_start
from trainer.strategies.strategy import Strategy


class Site(NamedTuple):
    """Where an experiment runs."""

    layout: Layout
    strategy: Strategy
    all_devices: list[str]  # of every replica of every worker


@contextlib.contextmanager
def open_site(config: Config, layout: Layout | None = None) -> Iterator[Site]:
    """Sets up the devices, unless that is done and gave `layout`, the strategy and Keras."""
    layout = layout or setup.configure(config)
    strategy = strategies.named(config.strategy)(config, layout)
    with (
        strategy.running(),
        model_loading.precision(config.precision),
        recurrent.cudnn_only_for(()),
    ):
        yield Site(layout, strategy, strategy.all_devices())


@contextlib.contextmanager
def open_experiment(config: Config) -> Iterator["Experiment"]:
    """An experiment at step 0, with no run folder."""
    config, data = open_data(config)
    with open_site(config) as site, contextlib.closing(Experiment(config, data, site)) as made:
        yield made


class Experiment:
    def __init__(
        self, config: Config, data: Data, site: Site, saved: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """`saved` has the weights of a checkpoint that `restore` is about to be given."""
        self.config, self.data = config, data
        self.layout, self.strategy, self.all_devices = site
        self.sharding = Sharding(config.batch_size, self.strategy.replicas, config.grad_accum)
        rules.check_shards(config.batch_size, self.sharding.count)
        self.schedule = Schedule.of(config, data.examples)
        self.step = 0  # steps done

        self.task = model_loading.load_task(config, data.spec)
        storer = Storer(self.task, config.precision)
        sample, train = storer(data.sample), data.dataset.train
        train = storer.split(train) if isinstance(train, Split) else train
        self.held_out = {name: storer.split(split) for name, split in data.held_out().items()}
        with tf.device(HOST):
            passes.build(self.task, sample.map(lambda array: array[:2]))
            self.network = Network(self.task, config.place)
            model_loading.check_layers(self.network.layers.values(), self.sharding.count)
            first = train if isinstance(train, Split) else ArraySplit(sample)
            warm_start.initialize(self.network, first, config, saved)

        devices = dict(enumerate(self.strategy.devices, self.strategy.first_replica))
        supply = Supply(
            config,
            train,
            storer,
            sample,
            data.seconds_per_example,
            self.sharding,
            devices,
            self.schedule.steps,
        )
        self._build_step(supply)
        self.evaluator = Evaluator(self.network, data.spec, config, self.strategy)

    def _build_step(self, supply: Supply) -> None:
        config, network, strategy = self.config, self.network, self.strategy
        groups = update.assign_groups(network, config)
        row_state = {
            name: np.asarray(v) for name, v in self.task.row_state(config.batch_size).items()
        }
        lazy = update.lazy_variables(groups, config)
        cudnn = xla.cudnn_layers(network, config, strategy.devices, self.layout.stands_for)
        self.shards = ShardFunction(network, self.data.spec, config, lazy, cudnn)
        traced = self._trace_shards(supply, row_state)

        self.store = store = Store()
        placement.place_weights(network, strategy, store, self.shards.in_place, self.shards.foreign)
        placement.add_loop_state(store, row_state, len(self.shards.metric_names), strategy.home)
        updater = update.Updater(network, groups, store, config)
        guard = Guard(store, config, strategy.home, network.trainable)

        used = {*strategy.devices, *(device for key in store.copies for device in store.homes(key))}
        used = {self.layout.stands_for.get(device, device) for device in used}
        self.xla = xla.choose(config, self.shards, traced, used, alone=strategy.workers == 1)
        self.inputs, self.input_reason = choice.open_mode(supply)
        replicas = Replicas(
            self.shards, self.sharding, store, strategy.first_replica, self.xla.level
        )
        self.inputs.compiled = self.xla.level in ("step", "loop")
        step = Step(config, strategy, self.inputs, replicas, store, self.schedule, updater, guard)
        self.loop = Loop(step, self.xla.level)

    def _trace_shards(self, supply: Supply, row_state: Mapping[str, np.ndarray]) -> object:
        """Tracing comes first, as it shows which variables are read in place."""
        if wrong := [
            name for name, v in row_state.items() if v.shape[:1] != (self.config.batch_size,)
        ]:
            raise UsageError(
                f"The task's row state {wrong[0]!r} needs {self.config.batch_size} rows, one for "
                "each of the global batch."
            )
        ids = np.zeros(1, np.int64)
        for count in {self.sharding.shard(number).rows for number in range(self.sharding.count)}:

            def spec(array: np.ndarray, count: int = count) -> tf.TensorSpec:
                return tf.TensorSpec(
                    (count, *array.shape[1:]), tf.string if array.dtype == object else array.dtype
                )

            traced = self.shards.trace(
                Rows(supply.sample, ids, ids).map(spec),
                {name: spec(v) for name, v in row_state.items()},
            )
        return traced

    def compile(self) -> None:
        """Traces and places the loop, if that is still to do. `advance` does so by itself."""
        if self.loop.function is None:
            self.loop.compile(self.inputs.window(self.step)[0])

    def advance(self, steps: int) -> None:
        """Runs `steps` steps, in as few calls as the input allows."""
        self.compile()
        end = self.step + steps
        while self.step < end:
            window, left = self.inputs.window(self.step)
            count = min(end - self.step, left, self.config.steps_per_loop or left)
            self.loop.run(window, count)
            self.step += count

    def restore(self, values: Mapping[str, np.ndarray]) -> None:
        """Loads a checkpoint's values, before the first step."""
        self.store.load(values)
        self.step = int(values["loop/step"])

    def take_metrics(self) -> dict[str, float]:
        """The mean loss and metrics of the steps since the last call."""
        variable = self.store.copies[METRICS][0]
        *sums, count = variable.numpy()
        variable.assign(np.zeros(len(sums) + 1))
        return {
            name: float(total / count)
            for name, total in zip(self.shards.metric_names, sums, strict=True)
            if count
        }

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Figures for `validation`, then `test`, as far as the data has them."""
        with self.averaged_weights():
            return {
                name: self.evaluator.evaluate(split, name) for name, split in self.held_out.items()
            }

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside, the model holds the moving average of its weights, if there is one."""
        averages = self.store.under("average/")
        live = {path: self.network.variables[path].numpy() for path in averages}
        self.network.assign({path: average.numpy() for path, average in averages.items()})
        try:
            yield
        finally:
            self.network.assign(live)

    def close(self) -> None:
        self.inputs.close()
