"""Sets up where an experiment runs: its devices, its strategy, and the libraries' global modes."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import keras

from trainer import strategies
from trainer.assembly import model_loading, precision
from trainer.assembly.precision import Precision
from trainer.base import device_names, internals
from trainer.base.errors import UsageError
from trainer.batching import BatchSplit
from trainer.cluster import discovery
from trainer.config import rules
from trainer.config.schema import Config
from trainer.devices import half_precision, setup
from trainer.devices.layout import Layout
from trainer.engine import recurrent
from trainer.engine.network import Network
from trainer.strategies.strategy import Options, Strategy


class Runtime(NamedTuple):
    layout: Layout
    strategy: Strategy
    all_devices: list[str]  # of every replica of every worker
    precision: Precision

    def split(self, config: Config) -> BatchSplit:
        return BatchSplit(config.batch_size, self.strategy.replicas, config.grad_accum)

    @property
    def runs_in_blocks(self) -> bool:
        return self.layout.stages > 1 or self.strategy.is_sharded

    def is_gpu(self, device: str) -> bool:
        return device_names.kind(self.layout.stands_for.get(device, device)) == "GPU"

    def cudnn_layers(self, network: Network, xla: str) -> list[keras.Layer]:
        """The layers that may use cuDNN's recurrent op, which needs a GPU and which XLA lacks."""
        towers = self.layout.devices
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
        discovery.find(config) if discovery.is_wanted(config) and not layout.stands_for else None,
    )
    name = config.strategy
    if name == "sharded" and options.cluster:
        name = "sharded_workers"
    elif name == "sharded" and not discovery.is_wanted(config):
        rules.refuse_if_given(config, "worker_timeout", "it is for a cluster, and there is none")
        if config.reduce in ("ring", "nccl"):
            raise UsageError(
                f"--reduce={config.reduce} is between the workers of --strategy=sharded, and this "
                "run has one. Drop it: each owner adds up its own gradients."
            )
    strategy = strategies.named(name)(options, layout)
    on_gpus = any(device_names.kind(device) == "GPU" for device in layout.devices)
    deterministic = strategy.ordered and on_gpus  # a CPU's kernels always are
    with (
        strategy.running(),
        recurrent.cudnn_only_for(()),
        internals.deterministic_kernels() if deterministic else contextlib.nullcontext(),
    ):
        chosen = precision.choose(config, layout, strategy.exchange)
        setup.set_tf32(config.tf32, chosen.name)
        with model_loading.precision(chosen.name), half_precision.limit_explained(chosen.name):
            yield Runtime(layout, strategy, strategy.all_devices(), chosen)
