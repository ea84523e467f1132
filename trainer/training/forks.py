"""--fork_from: a new run that goes on from another's checkpoint, and may differ from it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.assembly.experiment import Experiment
from trainer.base import console
from trainer.base.errors import UsageError
from trainer.config import layers
from trainer.config.schema import Config
from trainer.data import Generated
from trainer.input import fingerprint
from trainer.input.generators import Piped
from trainer.input.loading import Data
from trainer.run_folder import checkpoint_keys, folder, records
from trainer.run_folder.checkpoints import Checkpoints
from trainer.training.agreement import Opened

KEY = "fork"  # in run.json: `of`, `step`, and the `offset` of `InputPlan`
Json = dict[str, Any]


def opened(path: Path, fork_from: str) -> Opened:
    """The new folder, with the parent's checkpoint."""
    parent, which = layers.checkpoint_in(fork_from)
    checkpoint = Checkpoints(parent, lazily=True).open(which or "latest")
    return Opened(path, None, checkpoint, parent=folder.read_description(parent))


def facts(config: Config, data: Data, parent: Json, now: Json, step: int) -> Json:
    """On the same data it reads on where the parent was, and other data it reads from the start."""
    size, before = config.batch_size, int(parent["experiment"]["batch_size"])
    read = step * before + parent.get(KEY, {}).get("offset", 0)
    named = ("dataset", "dataset_args")  # which stand for a generator's fingerprint
    is_same = fingerprint.same(parent["data"]["fingerprint"], now["data"]["fingerprint"]) and all(
        parent["experiment"].get(name) == now["experiment"].get(name) for name in named
    )
    train = data.dataset.train
    if is_same and isinstance(train, Generated) and not isinstance(train, Piped):
        read = read // before * size  # its batches go by their numbers
    elif is_same and size != before and (config.length_buckets or config.resident_split):
        raise UsageError(
            "Under --length_buckets and --resident_split the order depends on the batch size, so a "
            f"fork cannot keep its place. Keep --batch_size={before}, or use --init_from."
        )
    where = "where it was in the data" if is_same else "from the start of the new data"
    console.say(f"fork     of {config.fork_from} after step {step:,}, {where}")
    return {"of": config.fork_from, "step": step, "offset": read * is_same - step * size}


def values(
    experiment: Experiment, saved: Mapping[str, np.ndarray], parent: Json, now: Json
) -> dict[str, np.ndarray]:
    """What of the parent's checkpoint the fork takes. The rest of its state begins anew."""
    old, new = (each["experiment"] for each in (parent, now))
    if _kind(old["optimizer"]) != _kind(new["optimizer"]):
        raise UsageError(
            f"The parent's optimizer state is that of {_kind(old['optimizer'])}, and the fork has "
            f"{_kind(new['optimizer'])}. Keep the optimizer, or use --init_from."
        )
    here, there = experiment.state.shapes(), checkpoint_keys.variables_in(saved)
    taken = {key: value for key, value in there.items() if here.get(key) == value.shape}
    weights = checkpoint_keys.weights_in(here).keys() | checkpoint_keys.weights_in(there).keys()
    weights -= {*checkpoint_keys.weights_in(taken), *checkpoint_keys.base_in(saved)}
    if odd := sorted(weights - set(experiment.network.beside_model)):
        raise UsageError(
            f"The fork's model differs from the parent's in {odd[0]}. Keep the model, or use "
            "--init_from."
        )
    taken.pop(checkpoint_keys.METRICS, None)
    if any(old[name] != new[name] for name in ("optimizer", "learning_rate")):
        variables = experiment.network.variables
        rates = {path: 0 for path, each in variables.items() if each.name == "learning_rate"}
        stale = checkpoint_keys.of_weights(rates)
        taken = {k: v for k, v in taken.items() if k not in stale and not k.endswith("/peak")}
    if fresh := [key for key in here if key not in there and checkpoint_keys.is_of_optimizer(key)]:
        console.say(f"         new optimizer state for what now trains, such as {fresh[0]}")
    first = checkpoint_keys.weights_in(taken)  # of an average that the parent did not keep
    averages = {path: first[path] for path in checkpoint_keys.average_in(here) if path in first}
    kept = checkpoint_keys.of_loose(checkpoint_keys.loose_in(saved))
    if parent["data"]["fingerprint"] == now["data"]["fingerprint"]:
        kept |= checkpoint_keys.of_input(checkpoint_keys.input_in(saved))
    return checkpoint_keys.flatten({}, {}, averages, {}, {}) | taken | kept


def parent_s_records(fork: Json) -> list[Json]:
    parent = layers.checkpoint_in(fork["of"])[0]
    return [record for record in records.read(parent) if record["step"] <= fork["step"]]


def _kind(optimizer: str) -> str:
    """Without its settings."""
    return re.split(r"\(| at ", optimizer)[0]
