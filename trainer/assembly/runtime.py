"""Sets up where an experiment runs: its devices, its strategy, and the libraries' global modes."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import keras

from trainer import strategies
from trainer.assembly import model_loading
from trainer.base import device_names, internals
from trainer.batching import BatchSplit
from trainer.cluster import discovery
from trainer.config.schema import Config
from trainer.devices import setup
from trainer.devices.layout import Layout
from trainer.engine import recurrent
from trainer.engine.network import Network
from trainer.strategies.strategy import Options, Strategy


class Runtime(NamedTuple):
    layout: Layout
    strategy: Strategy
    all_devices: list[str]  # of every replica of every worker

    def split(self, config: Config) -> BatchSplit:
        return BatchSplit(config.batch_size, self.strategy.replicas, config.grad_accum)

    def is_gpu(self, device: str) -> bool:
        return device_names.kind(self.layout.stands_for.get(device, device)) == "GPU"

    def cudnn_layers(self, network: Network, xla: str) -> list[keras.Layer]:
        """The layers that may use cuDNN's recurrent op, which needs a GPU and which XLA lacks."""
        towers = self.strategy.devices
        gpus = set(filter(self.is_gpu, {*towers, *network.layer_pins.values()}))
        return [] if xla == "on" else network.layers_on(gpus, towers)


@contextlib.contextmanager
def open_runtime(config: Config, layout: Layout | None = None) -> Iterator[Runtime]:
    """`layout` is given if the devices are set up already."""
    layout = layout or setup.configure(config)
    options = Options(
        config.reduce,
        config.reduce_dtype,
        config.pack_bytes,
        config.variable_device,
        config.worker_timeout,
        discovery.find(config) if config.strategy == "multi_worker" else None,
    )
    strategy = strategies.named(config.strategy)(options, layout)
    on_gpus = any(device_names.kind(device) == "GPU" for device in layout.towers)
    deterministic = strategy.ordered and on_gpus  # a CPU's kernels always are
    with (
        strategy.running(),
        model_loading.precision(config.precision),
        recurrent.cudnn_only_for(()),
        internals.deterministic_kernels() if deterministic else contextlib.nullcontext(),
    ):
        yield Runtime(layout, strategy, strategy.all_devices())
