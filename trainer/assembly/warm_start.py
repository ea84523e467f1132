"""A run's first weights: the task's own set-up, then those of a checkpoint or --init_from."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainer.base import console
from trainer.base.errors import UsageError
from trainer.data import Split
from trainer.engine.network import Network
from trainer.run_folder.checkpoints import Checkpoints
from trainer.run_folder.folder import WEIGHTS, read_description


def initialize(
    network: Network, train: Split, init_from: str | None, saved: Mapping[str, np.ndarray] | None
) -> None:
    """It comes before tracing, as a task or a layer may compute with copies of what it finds."""
    network.task.initialize(train)
    if saved is not None:
        network.assign(_fitting(network, saved))
    elif init_from:
        _take_over(network, _read(Path(init_from).expanduser()), init_from)


def _fitting(network: Network, saved: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        path: saved[path]
        for path, variable in network.variables.items()
        if path in saved and saved[path].shape == tuple(variable.shape)
    }


def _take_over(network: Network, saved: dict[str, np.ndarray], source: str) -> None:
    fitting = _fitting(network, saved)
    if not fitting:
        raise UsageError(
            f"--init_from={source}: no variable has the same path and shape. It has "
            f"{_some(list(saved))}; this model has {_some(list(network.variables))}. "
            "Name the layers alike."
        )
    network.assign(fitting)
    console.say(f"init     {len(fitting)} of {len(network.variables)} variables from {source}")
    if fresh := [path for path in network.variables if path not in fitting]:
        console.say(
            f"         new, or of another shape, so left as initialised: {_some(fresh, 20)}"
        )


def _read(path: Path) -> dict[str, np.ndarray]:
    if path.is_dir() and not (path / WEIGHTS).exists():
        read_description(path)
        return Checkpoints(path).open("latest").weights
    try:
        with np.load(path / WEIGHTS if path.is_dir() else path) as saved:
            return dict(saved)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"--init_from={path} cannot be read ({error}). Give a run folder or its weights.npz."
        ) from None


def _some(paths: list[str], most: int = 4) -> str:
    return ", ".join(paths[:most]) + (", ..." if len(paths) > most else "")
