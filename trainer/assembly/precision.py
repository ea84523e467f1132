"""Decides what --precision=auto stands for. It times nothing, so its answer repeats."""

import contextlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from trainer.base import stores
from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.devices import half_precision
from trainer.devices.layout import Layout
from trainer.run_folder import folder
from trainer.run_folder.checkpoints import Checkpoints

if TYPE_CHECKING:
    from trainer.spmd.store import Store

AUTO = "auto"


class Precision(NamedTuple):
    name: str
    reason: str = ""  # why `auto` chose it; empty if the flags name it


def choose(
    config: Config,
    layout: Layout,
    exchange: Callable[[bytes], list[bytes]] = lambda own: [own],
    store: "Store | None" = None,
) -> Precision:
    """Every worker calls it, whatever its flags, and all that ask for `auto` get the same."""
    offer: dict[str, object] = {"recorded": None, "faster": [config.precision]}
    if config.precision == AUTO:
        each = [half_precision.faster_on(device, layout) for device in layout.devices]
        if store:  # XLA's kernels for a CPU gain from no half precision
            each = [half_precision.faster_with(store.mesh.capability)]
        offer = {"recorded": _recorded(config), "faster": _common(each)}
    offers = [json.loads(message) for message in exchange(json.dumps(offer).encode())]
    if config.precision != AUTO:
        return Precision(config.precision)
    if recorded := offers[0]["recorded"]:  # only the chief's folder counts
        return Precision(recorded, "the run began in it")
    if faster := _common([each["faster"] for each in offers]):
        return Precision(faster[0], "every device has the hardware for it")
    return Precision("float32", "not every device is faster in mixed precision")


def settled(config: Config, chosen: Precision) -> Config:
    """The config with the choice in place of `auto`."""
    return config.replace(precision=chosen.name) if config.precision == AUTO else config


def _common(lists: list[list[str]]) -> list[str]:
    return [name for name in lists[0] if all(name in other for other in lists)]


def _recorded(config: Config) -> str | None:
    """That of the run which is to be resumed. A damaged folder is reported when it is opened."""
    if config.run_dir and Checkpoints(path := stores.local(config.run_dir)).steps():
        with contextlib.suppress(UsageError):
            return folder.read_description(path)["experiment"].get("precision")
    return None
