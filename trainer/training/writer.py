"""Writes an experiment's state and results to its run folder. Only the chief has one."""

import dataclasses
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import files
from trainer.base.errors import RunError
from trainer.engine.model.network import Network
from trainer.run_folder import checkpoint_keys
from trainer.run_folder import folder as names
from trainer.run_folder.checkpoints import Checkpoints
from trainer.run_folder.progress import Progress
from trainer.run_folder.records import RecordLog


class RunWriter:
    def __init__(
        self,
        folder: Path,
        description: dict[str, Any],
        flags: str,
        network: Network,
        step: int,
        progress: Progress,
        keep_checkpoints: int,
        adapted: Mapping[str, np.ndarray],
    ) -> None:
        """`flags` is the text of flags.cfg. What was written after `step` is taken back."""
        self._folder, self._network, self._keep = folder, network, keep_checkpoints
        self._checkpoints, self._adapted = Checkpoints(folder), checkpoint_keys.of_adapted(adapted)
        files.write_json(folder / names.DESCRIPTION, description)  # it marks the folder as ours
        files.write_text(folder / names.FLAGS, flags)
        self._checkpoints.set_aside_after(step)
        self.records = RecordLog(folder, progress.recorded_step)

    def checkpoint(
        self, values: dict[str, Any], progress: Progress, of_hooks: Mapping[str, np.ndarray]
    ) -> None:
        step = int(values[checkpoint_keys.STEP])
        self._refuse_non_finite(values, step)
        self.records.sync()
        values |= {**self._adapted, **of_hooks}
        self._checkpoints.save(step, values, dataclasses.asdict(progress))
        self._checkpoints.prune(self._keep, progress.best_steps)

    def results(self, summary: dict[str, Any]) -> None:
        # Not np.savez, which would take a variable called `file` for its own argument.
        with (
            files.replacing(self._folder / names.WEIGHTS) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            for path, weight in self._network.weights.items():
                with archive.open(f"{path}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(
                        member, _portable(np.asarray(weight.numpy())), allow_pickle=False
                    )
        files.write_json(self._folder / names.SUMMARY, summary)

    def close(self) -> None:
        self.records.close()

    def _refuse_non_finite(self, values: dict[str, Any], step: int) -> None:
        """A finite gradient can overflow a weight, which must not displace a good checkpoint."""
        weights = checkpoint_keys.weights_in(values)
        trainable = {id(weights[path]) for path in self._network.trainable}
        for key, value in values.items():
            array = np.asarray(value)
            # State may start at infinity, as a running minimum does.
            if array.dtype.kind == "f" and (
                np.isnan(array).any() or (id(value) in trainable and np.isinf(array).any())
            ):
                raise RunError(
                    f"Step {step}: {key.partition('/')[2]} is not finite. "
                    "Lower --learning_rate, or set --clip_norm."
                )


def _portable(array: np.ndarray) -> np.ndarray:
    """In a type that NumPy reads with no pickle and no plug-in."""
    if array.dtype == object:
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
