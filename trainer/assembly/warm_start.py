"""A run's first weights: the task's own set-up, then those of a checkpoint or --init_from."""

import contextlib
import zipfile
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np

from trainer.assembly import adapted, adapters
from trainer.base import console, keras_internals, stores
from trainer.base.errors import UsageError, cause
from trainer.data import Split
from trainer.engine.model.network import Network
from trainer.run_folder import base_weights, checkpoint_keys
from trainer.run_folder.bundles import deferred
from trainer.run_folder.checkpoints import Checkpoint, Checkpoints
from trainer.run_folder.folder import DESCRIPTION, SUMMARY, WEIGHTS, read_description, read_json


def initialize(
    network: Network, train: Split, init_from: str | None, saved: Mapping[str, np.ndarray] | None
) -> adapted.Adapted:
    """Gives the state that is no weight, for checkpoints. `saved` has the values of one.

    It comes before tracing, as a task or a layer may compute with copies of what it finds.
    """
    with adapted.recording(network) as found:
        network.task.initialize(train)
    loaded: adapted.Adapted = {}
    if saved is not None:
        loaded = adapted.of_layers(network, checkpoint_keys.adapted_in(saved))
        adapted.restore(network, loaded)
        base_weights.left_to_the_model(saved, network.variables, network.view)
        network.assign(_fitting(network, checkpoint_keys.weights_in(saved)))
    elif init_from and init_from.lower().endswith((".keras", ".h5")):
        _load_with_keras(network, init_from)
    elif init_from:
        path = stores.local(init_from)
        weights, with_adapters = adapters.merged(network, _read(path, network), path)
        fresh = _take_over(network, weights, init_from)
        if with_adapters:
            console.say(f"         with LoRA adapters merged into {_some(with_adapters)}")
        loaded = _take_over_adapted(network, path, fresh, found)
    replaced = {key.rpartition("/")[0] for key in loaded}
    return {key: v for key, v in found.items() if key.rpartition("/")[0] not in replaced} | loaded


def _fitting(network: Network, saved: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        path: saved[path]
        for path, variable in network.variables.items()
        if path in saved and saved[path].shape == tuple(variable.shape)
    }


def _take_over(network: Network, saved: dict[str, np.ndarray], source: str) -> list[str]:
    """Gives the paths of the model's variables that it left as they were."""
    # A teacher is the new run's own choice, and is not what was trained.
    saved = {path: value for path, value in saved.items() if path not in network.beside_model}
    own = [path for path in network.variables if path not in network.beside_model]
    fitting = _fitting(network, saved)
    if not fitting:
        raise UsageError(
            f"--init_from={source}: no variable has the same path and shape. It has "
            f"{_some(list(saved))}; this model has {_some(list(network.variables))}. "
            "Name the layers alike."
        )
    for path, value in fitting.items():  # in turn, as the host may have no room for them all
        network.assign({path: np.asarray(value)})
    console.say(f"init     {len(fitting)} of {len(own)} variables from {source}")
    if fresh := [path for path in own if path not in fitting]:
        console.say(
            f"         new, or of another shape, so left as initialised: {_some(fresh, 20)}"
        )
    if unused := [path for path in saved if path not in fitting and path not in own]:
        console.say(f"         not in this model, so not used: {_some(unused, 20)}")
    return fresh


def _take_over_adapted(
    network: Network, source: Path, fresh: list[str], own: adapted.Adapted
) -> adapted.Adapted:
    """A table's rows mean nothing without their vocabulary. A new table keeps the new one."""
    saved = Checkpoints(source if source.is_dir() else source.parent).adapted()
    saved = adapted.of_layers(network, saved) if source.is_dir() or source.name == WEIGHTS else {}
    if any(path in fresh for path in network.tables()):
        saved = {}
    adapted.restore(network, saved)
    taken, here = ({adapted.holder_of(key) for key in part} for part in (saved, own))
    if taken:
        console.say(f"         with the vocabulary or other state of {_some(sorted(taken))}")
    if anew := sorted(here.intersection(network.layers) - taken):
        console.say(f"         adapted to this run's data, and not taken over: {_some(anew)}")
    return saved


def _load_with_keras(network: Network, source: str) -> None:
    """Only the weights are read, by the model's structure. None of the file's code runs."""
    model = network.task.model
    if not isinstance(model, keras.Model):
        raise UsageError(f"--init_from={source} needs a keras.Model, and the task's is a layer.")
    try:
        with keras_internals.optimizer_hidden(model):
            model.load_weights(Path(source).expanduser())
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"--init_from={source} does not fit this model ({cause(error)}). Give a file of the "
            "same layers, or load some of them in the model's function."
        ) from None
    console.say(f"init     all of the model's weights from {source}")


def _of_safetensors(path: Path, network: Network) -> dict[str, np.ndarray]:
    """A pretrained language model takes the Hub's names too."""
    from trainer.models.hub.causal import CausalModel
    from trainer.models.hub.tensors import Tensors

    tensors, model = Tensors([path]), network.task.model
    readers = model.readers_of(tensors) if isinstance(model, CausalModel) else {}
    found = {path: deferred(read) for path, read in readers.items()}
    return found or {name: deferred(tensors.read, name) for name in tensors.shapes}


def _read(path: Path, network: Network) -> dict[str, np.ndarray]:
    """Large weights stay in their file until NumPy is given them."""
    if path.suffix.lower() == ".safetensors":
        return _of_safetensors(path, network)
    run = path.parent if path.name == WEIGHTS else path
    if (run / DESCRIPTION).is_file() and read_description(run)["experiment"].get("lora"):
        checkpoint = Checkpoints(run, lazily=True).open("latest")  # weights.npz may lack the base
        base = base_weights.left_to_the_model(checkpoint.values, network.variables, network.view)
        return checkpoint.weights | {each: deferred(network.view, each) for each in base}
    stores.fetch(path / WEIGHTS)
    if path.is_dir() and not (path / WEIGHTS).exists():
        read_description(path)
        return Checkpoints(path, lazily=True).open("latest").weights
    if path.is_dir() and (later := _later_checkpoint(path)):
        console.say(
            f"init     from the checkpoint of step {later.step:,}, the run's newest weights"
        )
        return later.weights
    if path.name == WEIGHTS and path.is_file() and _has_gone_on(path.parent):
        console.warn(
            f"{path} may be older than the run's newest checkpoint. To start from that, give the "
            f"folder: --init_from={path.parent}."
        )
    try:
        saved = np.load(path / WEIGHTS if path.is_dir() else path)
        return {name: deferred(saved.get, name) for name in saved.files}
    except (OSError, ValueError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"--init_from={path} cannot be read ({error}). Give a run folder, or a .npz, .keras, "
            ".weights.h5 or .safetensors file."
        ) from None


def _later_checkpoint(run: Path) -> Checkpoint | None:
    """weights.npz is written when a run ends or stops, and stays if it goes on and is killed."""
    newest = Checkpoints(run, lazily=True).newest() if _has_gone_on(run) else None
    return newest if newest and newest.step > _step_of_weights(run) else None


def _has_gone_on(run: Path) -> bool:
    return max(Checkpoints(run).steps(), default=0) > _step_of_weights(run)


def _step_of_weights(run: Path) -> int:
    """0 if it is not known."""
    with contextlib.suppress(UsageError):
        return read_json(run / SUMMARY)["step"]
    return 0


def _some(paths: list[str], most: int = 4) -> str:
    return ", ".join(paths[:most]) + (", ..." if len(paths) > most else "")
