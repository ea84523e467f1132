"""Writes an experiment's state and results to its run folder. Only the chief has one."""

import copy
import dataclasses
import functools
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base import files, stores
from trainer.base.errors import RunError
from trainer.engine.model.network import Network
from trainer.run_folder import bundles, checkpoint_keys
from trainer.run_folder import folder as names
from trainer.run_folder.base_weights import BaseWeights
from trainer.run_folder.checkpoints import Checkpoints
from trainer.run_folder.progress import Progress
from trainer.run_folder.records import RecordLog

_BACKGROUND_BYTES = 32 << 20  # from this size, training goes on while the disk takes a checkpoint
_NO_BASE = BaseWeights({}, False)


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
        base: BaseWeights = _NO_BASE,
        is_on_gpus: bool = False,
    ) -> None:
        """`flags` is the text of flags.cfg. What was written after `step` is taken back.

        The values of a state that `is_on_gpus` are copies, which can be written as training goes
        on. Others are the state itself, which the next step would have to copy.
        """
        self._is_on_gpus, self.saved_step = is_on_gpus, step  # that of the last whole checkpoint
        self._folder, self._network, self._keep = folder, network, keep_checkpoints
        self._checkpoints, self._adapted = Checkpoints(folder), checkpoint_keys.of_adapted(adapted)
        files.write_json(folder / names.DESCRIPTION, description)  # it marks the folder as ours
        files.write_text(folder / names.FLAGS, flags)
        self._checkpoints.set_aside_after(step)
        self._base = base
        self._left_out: tuple[str, ...] = () if base.is_kept else tuple(base.checksums)
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self.records = RecordLog(folder, progress.recorded_step)

    def checkpoint(
        self, values: dict[str, Any], progress: Progress, of_hooks: Mapping[str, np.ndarray]
    ) -> None:
        step = int(values[checkpoint_keys.STEP])
        self._refuse_non_finite(values, step)
        self.records.sync()
        values |= {**self._adapted, **copy.deepcopy(dict(of_hooks))}
        self.wait()
        base = self._base.unchanged_in(values)
        if base and self._base.is_kept:
            self._checkpoints.save_base(checkpoint_keys.of_weights(base))
        checksums = {path: np.int64(self._base.checksums[path]) for path in base}
        values = checkpoint_keys.without_base(values, base) | checkpoint_keys.of_base(checksums)
        self._left_out = () if self._base.is_kept else tuple(base)
        size = sum(map(bundles.bytes_of, values.values()))
        arguments, best = (step, values, dataclasses.asdict(progress)), tuple(progress.best_steps)
        if self._is_on_gpus:
            finish: Callable[[], None] = functools.partial(self._checkpoints.save, *arguments)
        else:
            finish = self._checkpoints.begin(*arguments)
        if size < _BACKGROUND_BYTES and not stores.is_copy(self._folder):
            self._complete(finish, step, best)
        else:
            self._pending = self._background.submit(self._complete, finish, step, best)

    def _complete(self, finish: Callable[[], None], step: int, best: tuple[int, ...]) -> None:
        finish()
        self._checkpoints.prune(self._keep, best)
        stores.send(self._folder)
        self.saved_step = step

    def wait(self) -> None:
        """Until the last checkpoint is on the disk. It raises what went wrong with that."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def results(self, summary: dict[str, Any]) -> None:
        # Not np.savez, which would take a variable called `file` for its own argument.
        with (
            files.replacing(self._folder / names.WEIGHTS) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            for path in [path for path in self._network.weights if path not in self._left_out]:
                with archive.open(f"{path}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(
                        member, _portable(self._network.view(path)), allow_pickle=False
                    )
        self.wait()
        files.write_json(self._folder / names.SUMMARY, summary)
        stores.send(self._folder)

    def close(self) -> None:
        self.records.close()
        self._background.shutdown()
        self.wait()

    def _refuse_non_finite(self, values: dict[str, Any], step: int) -> None:
        """A finite gradient can overflow a weight, which must not displace a good checkpoint."""
        weights = checkpoint_keys.weights_in(values)
        trainable = {id(weights[path]) for path in self._network.trainable}
        for key, edges in bundles.edges(values).items():
            # State may start at infinity, as a running minimum does.
            if np.isnan(edges).any() or (id(values[key]) in trainable and np.isinf(edges).any()):
                raise RunError(
                    f"Step {step}: {key.partition('/')[2]} is not finite. "
                    "Lower --learning_rate, or set --clip_norm."
                )


def _portable(array: np.ndarray) -> np.ndarray:
    """In a type that NumPy reads with no pickle and no plug-in."""
    if array.dtype == object:
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
