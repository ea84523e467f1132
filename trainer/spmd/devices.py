"""Starts JAX's runtime, alone or as one of several workers, and makes the mesh of its devices."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Callable, Mapping

import jax
from jax.experimental import topologies

from trainer.base import jax_internals
from trainer.base.console import plural
from trainer.base.errors import UsageError
from trainer.cluster import listening, slurm
from trainer.cluster.discovery import Cluster
from trainer.config.mesh import DATA
from trainer.devices import driver
from trainer.devices.card_specs import CardSpec
from trainer.spmd import coordinator
from trainer.spmd.mesh import Mesh

_SPARE_CPUS = 8  # none can be added later, and an idle one costs nothing
_CARDS_A_MACHINE = 8
# TensorFlow's XLA is newer than JAX's, which does not know these entries of a card's description.
_NEWER_FIELDS = re.compile(
    r"(?m)^  (mem_clock_ghz|reserved_shared_memory_per_block|max_blocks_per_multiprocessor"
    r"|collective_memory_granularity):.*$"
)
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # options of glibc's `mallopt`


def alone(sizes: Mapping[str, int]) -> Mesh:
    _start(max(math.prod(sizes.values()), _SPARE_CPUS))
    return _mesh(sizes, workers=1)


def in_cluster(
    sizes: Mapping[str, int],
    cluster: Cluster,
    card_share: tuple[int, int],
    timeout: float,
    exchange: Callable[[bytes], list[bytes]],
) -> Mesh:
    """`card_share` has this worker's place among those with the same cards, and their number."""
    workers, count = len(cluster.addresses), math.prod(sizes.values())
    if sizes and count % workers:
        raise UsageError(
            f"--mesh has {plural(count, 'device')}, which {workers} workers cannot share equally. "
            f"It counts those of all workers, so make it a multiple of {workers}."
        )
    if jax_internals.runtime_started():
        raise UsageError(
            "A worker must join its cluster before JAX runs anything. Use a new process for each "
            "run."
        )
    _start(count // workers or 1)
    place, sharers = card_share
    if cards := driver.cards():
        if slurm.hides_cards():
            raise UsageError(f"--strategy=spmd needs NCCL, and {slurm.HIDDEN_CARDS}.")
        each = count // workers if sizes else max(cards // sharers, 1)
        own = range(place * each, (place + 1) * each)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    with listening.new_ports_confined(cluster) as host:
        chief = f"{cluster.addresses[0].rpartition(':')[0]}:"
        port = b"" if cluster.own else b"%d" % coordinator.start(cluster, timeout)
        jax_internals.join(chief + exchange(port)[0].decode(), cluster.own, workers, host)
        return _mesh(sizes, workers)


def _start(cpus: int) -> None:
    """A runtime that has started keeps what it has."""
    if not jax_internals.runtime_started():
        jax.config.update("jax_num_cpu_devices", cpus)
        if not driver.cards() and not os.environ.get(
            "JAX_PLATFORMS"
        ):  # or it would look for others
            jax.config.update("jax_platforms", "cpu")


def _mesh(sizes: Mapping[str, int], workers: int) -> Mesh:
    found = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    kind = "CPU" if found[0].platform == "cpu" else "GPU"
    if kind == "CPU":
        _check_no_card()
        _keep_freed_memory()
    sizes = sizes or {DATA: workers if kind == "CPU" else len(found)}
    if (count := math.prod(sizes.values())) > len(found):
        remedy = (
            "Use a smaller mesh."
            if kind == "GPU"
            else "Its runtime had started: use a new process."
        )
        raise UsageError(
            f"--mesh needs {count} devices, and JAX has {plural(len(found), kind)}. {remedy}"
        )
    return Mesh(found[:count], sizes)


def _check_no_card() -> None:
    if driver.cards() and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise UsageError(
            "--strategy=spmd would leave the cards idle, as JAX finds none. Run "
            "`pip install 'tf-towers[spmd-gpu]'`, or set JAX_PLATFORMS=cpu."
        )


def _keep_freed_memory() -> None:
    """glibc would give a step's scratch space back to the system, and fault it in at every step."""
    if sys.platform == "linux" and (option := getattr(ctypes.CDLL(None), "mallopt", None)):
        option(_MMAP_MAX, 0)
        option(_TRIM_THRESHOLD, 2**31 - 1)


def imagined(sizes: Mapping[str, int], card: CardSpec) -> Mesh:
    """Cards for which a program can be compiled, and not run. A machine has eight of them."""
    _start(cpus=_SPARE_CPUS)
    jax.devices()  # which finds the plug-in
    count = math.prod(sizes.values())
    each = math.gcd(count, _CARDS_A_MACHINE) if count > _CARDS_A_MACHINE else count
    try:
        cards = topologies.get_topology_desc(
            platform="cuda",
            target_config=_NEWER_FIELDS.sub("", card.description),
            topology=f"{count // each}x1x{each}",
        ).devices
    except NotImplementedError:
        raise UsageError(
            "To compile --strategy=spmd for a card, JAX needs its CUDA plug-in, though no card. "
            "Run `pip install 'tf-towers[spmd,audit]' jax-cuda12-plugin=="
            f"{jax.__version__}`."
        ) from None
    return Mesh(cards, sizes, is_imagined=True)
