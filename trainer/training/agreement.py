"""Keeps the workers of a cluster to one experiment. With one worker there is nothing to do."""

import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.assembly import description
from trainer.base import files
from trainer.base.errors import UsageError
from trainer.config import values
from trainer.config.flag import Trait, having
from trainer.config.schema import FLAGS, Config
from trainer.run_folder import bundles
from trainer.run_folder.checkpoints import Checkpoint
from trainer.strategies.strategy import Strategy


class Opened(NamedTuple):
    """A run folder. One with nothing to resume has only its path."""

    path: Path
    description: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None
    settings: dict[str, str] | None = None  # the flags that a resume keeps
    parent: dict[str, Any] | None = None  # the description of the run that the checkpoint is of


def check(strategy: Strategy, config: Config, own: dict[str, Any]) -> None:
    """Refuses, on every worker, if any worker's flags, code or data differ from the chief's."""
    if strategy.workers == 1:
        return
    flags = {name: values.spell(getattr(config, name)) for name in having(FLAGS, Trait.AGREED)}
    flags |= {
        "strategy": config.strategy,
        "towers": str(len(strategy.devices)),
        "model (its file's hash)": str(own["model_sha256"])[:12],
    }
    message = files.to_json(own | {"experiment": own["experiment"] | flags})
    chief, *others = map(json.loads, strategy.exchange(message.encode()))
    for number, other in enumerate(others, 1):
        if lines := description.differences(chief, other, "on the chief", f"on worker {number}"):
            raise UsageError(
                "\n".join(
                    [
                        f"Worker {number} differs from the chief:",
                        *lines,
                        "Start every worker with the same flags and data.",
                    ]
                )
            )


def from_chief(strategy: Strategy, open_folder: Callable[[], Opened]) -> Opened:
    """The chief opens the run folder and tells the others. Only on a mesh must they see it."""
    if strategy.workers == 1:
        return open_folder()
    message, parts = b"", []
    if strategy.worker == 0:
        try:
            opened = open_folder()
        except UsageError as error:
            message = b"!" + str(error).encode()
        else:
            step, arrays, progress, _ = opened.checkpoint or Checkpoint(0, {}, {})
            stored = {
                key: (str(value.prefix), value.shape, value.dtype.name)
                for key, value in arrays.items()
                if strategy.store and isinstance(value, bundles.Stored)
            }
            sent = (bundles.Piece(k, (), (), v) for k, v in arrays.items() if k not in stored)
            parts = [{each.key: each.data for each in group} for group in bundles.in_groups(sent)]
            head = str(opened.path), opened.description, opened.settings, opened.parent
            message = files.to_json([*head, step, progress, stored, len(parts)]).encode()
    message = strategy.exchange(message)[0]
    if message.startswith(b"!"):
        raise UsageError(message[1:].decode())
    path, before, settings, parent, step, progress, stored, count = json.loads(message)
    if strategy.store:
        _check_shared(strategy, Path(path))
    arrays = {
        key: bundles.Stored(Path(prefix), key, tuple(shape), np.dtype(dtype))
        for key, (prefix, shape, dtype) in stored.items()
    }
    for number in range(count):  # one at a time, so that no worker holds the checkpoint twice
        buffer = io.BytesIO()
        if parts:
            np.savez(buffer, **parts[number])
        received = strategy.exchange(buffer.getvalue())[0]
        arrays |= parts[number] if parts else dict(np.load(io.BytesIO(received)))
    checkpoint = Checkpoint(step, arrays, progress) if step else None
    return Opened(Path(path), before, checkpoint, settings, parent)


def _check_shared(strategy: Strategy, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        name = ""
        if not strategy.worker:
            probe = tempfile.NamedTemporaryFile(dir=folder.absolute(), suffix=files.PARTIAL)  # noqa: SIM115
            name = stack.enter_context(probe).name
        is_seen = Path(strategy.exchange(name.encode())[0].decode()).exists()
        answers = strategy.exchange(b"yes" * is_seen)
    if b"" in answers:
        raise UsageError(
            f"Worker {answers.index(b'')} does not see the chief's {folder.absolute()}. Under "
            "--strategy=spmd each worker writes its own part of a checkpoint, so give a --run_dir "
            "on a file system that all of them share."
        )
