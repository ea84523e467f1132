"""Sets up where an experiment runs: its devices, its strategy, and the libraries' global modes."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from trainer import strategies
from trainer.assembly import model_loading, precision
from trainer.assembly.precision import Precision
from trainer.base import device_names, graph_internals, internals
from trainer.base.errors import UsageError
from trainer.batching import BatchSplit
from trainer.cluster import discovery
from trainer.config import rules
from trainer.config.schema import Config
from trainer.devices import cards, driver, half_precision, setup
from trainer.devices import layout as layouts
from trainer.devices.layout import Layout
from trainer.engine.model import recurrent
from trainer.engine.model.network import Network
from trainer.kernels import cudnn_attention
from trainer.kernels.choice import TOWERS, Kernels
from trainer.kernels.cudnn_attention import FusedAttention
from trainer.strategies.alone import Alone
from trainer.strategies.strategy import Options, Strategy

_FIRST_WITH_TF32 = (8, 0)  # by compute capability


class Runtime(NamedTuple):
    config: Config  # with the precision that was chosen in place of `auto`
    layout: Layout
    strategy: Strategy
    all_devices: list[str]  # of every replica of every worker
    precision: Precision
    why_no_xla: str = ""

    @property
    def split(self) -> BatchSplit:
        return BatchSplit(self.config.batch_size, self.strategy.replicas, self.config.grad_accum)

    @property
    def runs_in_blocks(self) -> bool:
        return self.layout.stages > 1 or self.strategy.is_sharded

    @property
    def sums_travel(self) -> bool:
        """Whether gradients pass between cards or machines to be summed."""
        cards = filter(self.is_gpu, set(self.strategy.devices))
        return self.strategy.workers > 1 or len(list(cards)) > 1

    @property
    def is_on_mesh_of_gpus(self) -> bool:
        return bool(self.strategy.store and self.strategy.store.mesh.is_on_gpus)

    def for_engine(self) -> "Runtime":
        """On a mesh, all workers trace and run the one replica, as if each were alone."""
        is_shared = self.strategy.store and self.strategy.workers > 1
        return self._replace(strategy=Alone(self.strategy)) if is_shared else self

    def new_variables(self) -> contextlib.AbstractContextManager[None]:
        """It surrounds the making of a model or of its state."""
        store = self.strategy.store
        return store.taking_large_variables() if store else contextlib.nullcontext()

    def is_gpu(self, device: str) -> bool:
        return device_names.kind(self.layout.stands_for.get(device, device)) == "GPU"

    @property
    def xla(self) -> str:
        """`--xla`, unless a card rules XLA out."""
        return "off" if self.why_no_xla else self.config.xla

    def kernels(self, network: Network) -> Kernels:
        towers, xla = self.layout.devices, self.xla
        if store := self.strategy.store:
            cheaper = frozenset([TOWERS] if self.is_on_mesh_of_gpus else [])
            return Kernels(xla_gpus=cheaper, is_partitioned=len(store.mesh.devices) > 1)
        gpus = set(filter(self.is_gpu, {*towers, *network.layer_pins.values()}))
        # cuDNN's recurrent op needs a GPU, and XLA lacks it.
        recurrent_layers = [] if xla == "on" else network.layers_on(gpus, towers)
        if xla == "off" or self.config.eager or not gpus:
            # oneDNN's sums depend on its threads, and so have no fixed order.
            is_stock = gpus or self.config.eager or self.strategy.ordered
            return Kernels(recurrent_layers, for_onednn=not is_stock)
        oldest, fused = min(cards.capability(gpu, self.layout) for gpu in gpus), None
        # Nothing shows that the fused gradient has the same bits every time.
        if oldest >= cudnn_attention.FIRST_CARDS and not self.strategy.ordered:
            fused = FusedAttention(oldest, None if self.layout.stands_for else min(gpus))
        compiled = gpus | ({TOWERS} if gpus >= set(towers) else set())
        return Kernels(recurrent_layers, frozenset(compiled), fused)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """TensorFlow's settings under which a step is traced and run."""
        used = [*self.layout.devices, *layouts.named_devices(self.config)]
        deterministic = self.strategy.ordered and any(map(self.is_gpu, used))  # a CPU always is
        with (
            setup.tf32_as(self.config.tf32),
            recurrent.cudnn_only_for(()),
            internals.deterministic_kernels() if deterministic else contextlib.nullcontext(),
            graph_internals.large_fills_kept() if self.strategy.store else contextlib.nullcontext(),
        ):
            yield

    @property
    def uses_tf32(self) -> bool:
        """Whether a card multiplies float32 as TensorFloat-32."""
        gpus = filter(self.is_gpu, self.layout.devices)
        can = any(cards.capability(gpu, self.layout) >= _FIRST_WITH_TF32 for gpu in gpus)
        can |= bool(self.strategy.store and self.strategy.store.mesh.capability >= _FIRST_WITH_TF32)
        return can and tf.config.experimental.tensor_float_32_execution_enabled()


@contextlib.contextmanager
def open_runtime(config: Config, layout: Layout | None = None) -> Iterator[Runtime]:
    """`layout` is given if the devices are set up already."""
    with started(config, layout) as runtime, runtime.modes():
        name = runtime.precision.name
        with model_loading.precision(name), half_precision.limit_explained(name):
            yield runtime


@contextlib.contextmanager
def started(config: Config, layout: Layout | None = None) -> Iterator[Runtime]:
    """The devices and the strategy, with no change to any mode of the libraries."""
    layout = layout or setup.configure(config)
    options = Options(
        config.reduce,
        config.reduce_dtype,
        config.pack_bytes,
        config.variable_device,
        config.worker_timeout,
        discovery.find(config) if discovery.is_wanted(config) and not layout.stands_for else None,
        config.mesh,
    )
    if options.cluster and config.strategy == "spmd":
        options = options._replace(card_share=discovery.card_sharers(config, driver.cards()))
    name = config.strategy
    if name == "sharded" and options.cluster:
        name = "sharded_workers"
    elif name in ("sharded", "spmd") and not discovery.is_wanted(config):
        rules.refuse_if_given(config, "worker_timeout", "it is for a cluster, and there is none")
        if config.reduce in ("ring", "nccl"):
            raise UsageError(
                f"--reduce={config.reduce} is between the workers of --strategy=sharded, and this "
                "run has one. Drop it: each owner adds up its own gradients."
            )
    strategy = strategies.named(name)(options, layout)
    used = dict.fromkeys([*layout.devices, *layouts.named_devices(config)])
    gpus = [d for d in used if device_names.kind(layout.stands_for.get(d, d)) == "GPU"]
    reasons = (cards.why_no_xla(cards.capability(gpu, layout)) for gpu in gpus)
    if (why_no_xla := next(filter(None, reasons), "")) and config.xla == "on":
        raise UsageError(f"--xla=on cannot be had on this card: {why_no_xla}. Use --xla=auto.")
    with strategy.running():
        chosen = precision.choose(config, layout, strategy.exchange, strategy.store)
        settled = precision.settled(config, chosen)
        yield Runtime(settled, layout, strategy, strategy.all_devices(), chosen, why_no_xla)
