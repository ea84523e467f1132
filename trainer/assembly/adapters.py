"""Carries what a run's LoRA adapters have learned into a model that lacks those adapters."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from trainer.base.errors import UsageError
from trainer.engine.model.network import Network
from trainer.run_folder import bundles, folder

KEY = "lora_scales"  # in run.json, for each start
_FIRST_FACTOR = re.compile(r"(.*?)lora_(kernel|embeddings)_a(_\d+)?")


def scales(network: Network) -> dict[str, float]:
    """Alpha over rank, which is in no weight, by the path of each adapter's first factor."""
    paths = {id(variable): path for path, variable in network.variables.items()}
    return {
        paths[id(factor)]: layer.lora_alpha / layer.lora_rank
        for layer in network.layers.values()
        for name in ("lora_kernel_a", "lora_embeddings_a")
        if id(factor := getattr(layer, name, None)) in paths and hasattr(layer, "lora_alpha")
    }


def merged(
    network: Network, saved: Mapping[str, np.ndarray], source: Path
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The saved weights, with each adapter that this model lacks added to its kernel or table.

    It also gives the paths of those kernels and tables.
    """
    weights, here, changed = dict(saved), scales(network), []
    matches = list(filter(None, map(_FIRST_FACTOR.fullmatch, saved)))
    there = _recorded(source) if matches else {}
    for match in matches:
        first, (layer, kind, repeat) = match[0], match.groups("")
        second, base = f"{layer}lora_{kind}_b{repeat}", f"{layer}{kind}{repeat}"
        is_same = _fits(network, saved, first) and there.get(first) in (None, here.get(first))
        if is_same or not _fits(network, saved, base):
            continue
        if first not in there or second not in saved or saved[base].dtype.kind != "f":
            raise UsageError(
                f"--init_from={source}: what {base} learned is in a LoRA adapter, which cannot be "
                "merged without its `lora_alpha`, or into quantized weights. Enable the same LoRA "
                "in this model. Or give the run's folder: each start of a run records its alpha."
            )
        factors = weights.pop(first), weights.pop(second)
        weights[base] = bundles.deferred(_with_adapter, saved[base], *factors, there[first])
        changed.append(base)
    return weights, changed


def _with_adapter(base: ArrayLike, first: ArrayLike, second: ArrayLike, scale: float) -> np.ndarray:
    base, learned = np.asarray(base), np.asarray(first, np.float64) @ np.asarray(second)
    return (base + scale * learned).astype(base.dtype)


def _fits(network: Network, saved: Mapping[str, np.ndarray], path: str) -> bool:
    is_in_both = path in saved and path in network.variables
    return is_in_both and saved[path].shape == tuple(network.variables[path].shape)


def _recorded(source: Path) -> dict[str, float]:
    run = source.parent if source.name == folder.WEIGHTS else source
    if not (run / folder.DESCRIPTION).is_file():
        return {}
    return folder.read_description(run)["starts"][-1][KEY]
