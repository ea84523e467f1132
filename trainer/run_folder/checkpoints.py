"""Checkpoints: a folder each, with TensorFlow's bundle of the state's values and the progress.

A checkpoint gets its name only when it is whole, and loses it before it is deleted.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import console, files, stores, wildcards
from trainer.base.errors import UsageError
from trainer.run_folder import bundles, checkpoint_keys, migration
from trainer.run_folder.folder import (
    CHECKPOINTS,
    FORMAT_VERSION,
    check_version,
    read_description,
    start_at,
)

_PREFIX, _PROGRESS, _BASE = "ckpt", "progress", "base"
_DAMAGE = (tf.errors.OpError, ValueError, KeyError, RuntimeError, IndexError)


class Checkpoint(NamedTuple):
    step: int
    values: dict[str, Any]  # arrays, or `bundles.Stored` if it was read lazily
    progress: dict[str, Any]
    notice: str = ""  # what a resume from it must say

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return checkpoint_keys.weights_in(self.values)

    @property
    def average(self) -> dict[str, np.ndarray]:
        return checkpoint_keys.average_in(self.values)

    @property
    def adapted(self) -> dict[str, np.ndarray]:
        return checkpoint_keys.adapted_in(self.values)


class Checkpoints:
    def __init__(self, folder: Path, lazily: bool = False, trains: bool = True) -> None:
        """If it reads `lazily`, a large value is checked and then left on the disk. So is the
        optimizer's state, unless the caller `trains`."""
        self._root, self._lazily, self._trains = folder / CHECKPOINTS, lazily, trains

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self._root.glob("step_*"))
        return sorted(int(match[1]) for match in names if match)

    def save(self, step: int, values: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        self.begin(step, values, progress)()

    def begin(
        self, step: int, values: Mapping[str, Any], progress: Mapping[str, Any]
    ) -> Callable[[], None]:
        """Hands the values to the operating system. What it returns waits until they are on the
        disk, and then gives the checkpoint its name. That needs the values no more."""
        final, text = (
            self._path(step),
            files.to_json({"format_version": FORMAT_VERSION, **progress}),
        )
        finish = self._written(final, {**values, _PROGRESS: text})

        def name() -> None:
            finish()
            # The file by which tf.train.latest_checkpoint finds it.
            line = f'model_checkpoint_path: "{final.name}/{_PREFIX}"\n'
            files.write_text(self._root / "checkpoint", line)

        return name

    def save_base(self, values: Mapping[str, Any]) -> None:
        """The frozen weights, which all of a run's checkpoints share."""
        if not (self.steps() and (self._root / _BASE).exists()):
            self._written(self._root / _BASE, values)()

    def _written(self, final: Path, values: Mapping[str, Any]) -> Callable[[], None]:
        partial = final.with_name(final.name + files.PARTIAL)

        @contextlib.contextmanager
        def removed_on_failure() -> Iterator[None]:
            try:
                with files.write_errors(final):
                    yield
            except BaseException:
                shutil.rmtree(partial, ignore_errors=True)
                raise

        def finish() -> None:
            with removed_on_failure():
                for path in (*partial.iterdir(), partial):
                    files.sync(path)
                self._remove(final)
                partial.rename(final)
                files.sync(self._root)

        with removed_on_failure():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            bundles.write(str(partial / _PREFIX), values)
        return finish

    def prune(self, keep: int, best: Collection[int]) -> None:
        with files.write_errors(self._root):
            for step in self.steps()[:-keep]:
                if step not in best:
                    self._remove(self._path(step))
            for leftover in self._root.glob(f"step_*{files.PARTIAL}"):
                shutil.rmtree(leftover, ignore_errors=True)

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. None if there are none; an error if all are damaged."""
        problems = []
        for step in reversed(self.steps()):
            try:
                found = self._read(step)
            except _DAMAGE as error:
                problems.append(
                    f"{self._path(step)} is damaged: {str(error).splitlines()[0][:160]}"
                )
                continue
            for problem in problems:
                console.warn(f"{problem}. Using that of step {step}.")
            return found
        if problems:
            raise UsageError(
                "\n".join(
                    [
                        "No checkpoint can be read, and nothing was changed.",
                        *problems,
                        "Restore one from a copy, or use another --run_dir.",
                    ]
                )
            )
        return None

    def open(self, which: str) -> Checkpoint:
        """`latest`, `best`, or a step."""
        newest = self.newest()
        if newest is None:
            raise UsageError(
                f"{self._root.parent} has no checkpoint yet. Let the run go on until it saves one."
            )
        step = {"latest": newest.step, "best": newest.progress.get("best_step")}.get(which, which)
        if step is None:
            raise UsageError(
                "--checkpoint=best: this run kept none. Train with --best_metric, or use latest."
            )
        if not str(step).isdecimal() or int(step) not in self.steps():
            raise UsageError(
                f"--checkpoint={which}: there is none. Use latest, best, or one of the steps "
                f"{', '.join(map(str, self.steps()))}."
            )
        try:
            found = newest if int(step) == newest.step else self._read(int(step))
        except _DAMAGE:
            raise UsageError(
                f"{self._path(int(step))} is damaged. Use --checkpoint=latest."
            ) from None
        if which == "best":  # the weights that were judged, whatever a callback did at the end
            return found._replace(values=checkpoint_keys.as_trained(found.values))
        return found

    def adapted(self) -> dict[str, np.ndarray]:
        """That part alone of the newest checkpoint that has it whole. Empty if there is none."""
        for step in reversed(self.steps()):
            with contextlib.suppress(*_DAMAGE):
                reader = self._reader(self._path(step))
                keys = {key: key for key in sorted(reader.get_variable_to_shape_map())}
                wanted = checkpoint_keys.adapted_in(keys).items()
                return {name: np.asarray(reader.get_tensor(key)) for name, key in wanted}
        return {}

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that a resume passed over, so that they count no more."""
        with files.write_errors(self._root):
            for later in (s for s in self.steps() if s > step):
                aside = self._path(later).with_name(f"damaged_{self._path(later).name}")
                shutil.rmtree(aside, ignore_errors=True)
                self._path(later).rename(aside)

    def _read(self, step: int) -> Checkpoint:
        reader = self._reader(self._path(step))
        progress = json.loads(reader.get_tensor(_PROGRESS))
        version, notice = progress.pop("format_version"), ""
        check_version(version, self._path(step))
        if version == 1:
            start = start_at(read_description(self._root.parent), step)
            progress, notice = migration.of_progress(progress, start)
        keys = sorted(set(reader.get_variable_to_shape_map()) - {_PROGRESS})
        values = self._values(self._path(step), keys)
        base = checkpoint_keys.of_weights(checkpoint_keys.base_in(values))
        if base and (self._root / _BASE).exists():
            values |= self._values(self._root / _BASE, base)
        return Checkpoint(step, values, progress, notice)

    def _values(self, folder: Path, keys: Collection[str]) -> dict[str, Any]:
        reader, found = self._reader(folder), dict[str, Any]()
        for key in keys:
            found[key] = value = np.asarray(reader.get_tensor(key))
            is_large = value.size >= bundles.LARGE and value.dtype.kind == "f"
            is_left = self._lazily or (not self._trains and checkpoint_keys.is_of_optimizer(key))
            if is_left and is_large and checkpoint_keys.variables_in({key: None}):
                prefix = (folder / _PREFIX).absolute()
                found[key] = bundles.Stored(prefix, key, value.shape, value.dtype)
        return found

    def _reader(self, folder: Path) -> Any:
        """It checks every tensor against its checksum."""
        stores.fetch(folder)
        return tf.train.load_checkpoint(str(wildcards.for_tensorflow(folder) / _PREFIX))

    def _path(self, step: int) -> Path:
        return self._root / f"step_{step:06d}"

    def _remove(self, path: Path) -> None:
        doomed = path.with_name(f"{path.name}.old{files.PARTIAL}")
        shutil.rmtree(doomed, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)
