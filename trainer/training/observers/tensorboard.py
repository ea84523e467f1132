"""TensorBoard event files: a run's records, histograms of its weights, and its flags."""

import contextlib
import importlib.util
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import files
from trainer.base.errors import UsageError
from trainer.config import values
from trainer.report import figures
from trainer.run_folder import records
from trainer.training.observers.observer import Observer
from trainer.training.pace import due

FOLDER = "tensorboard"
_PREFIX = "events.out.tfevents."
_BUCKETS = 30
_SECTIONS = {"eval": "test"}
_OF_THE_MACHINE = (
    "step_ms",
    "examples_per_second",
    "tokens_per_second",
    "flops_per_second",
    "mfu",
    "train_seconds",
    "peak_memory_mb",
)


class TensorBoard(Observer):
    """Each start writes one file that holds the whole run, and removes the earlier ones.

    A resume takes back the records after its checkpoint, and TensorBoard's readers differ in what
    they would then drop. Written anew from metrics.jsonl, the file agrees with it in all of them.
    """

    def __init__(
        self,
        folder: Path,
        flags: Mapping[str, Any],
        weights: Mapping[str, Any],
        every: int,
        last: int,
    ) -> None:
        """`weights` are variables, with histograms `every` so many steps and at the `last`."""
        if importlib.util.find_spec("tensorboard") is None:
            raise UsageError(
                "--tensorboard needs the `tensorboard` extra. "
                "Run: pip install 'tf-towers[tensorboard]'"
            )
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self.folder, self._flags, self._weights = folder, flags, weights
        self._every, self._last = every, last
        # Readers take the files in the order of their names.
        self._path = folder / FOLDER / f"{_PREFIX}{time.time():017.6f}.{os.getpid()}"
        with self._write_errors():
            self._path.parent.mkdir(exist_ok=True)
            old_files = sorted(self._path.parent.glob(f"{_PREFIX}*"))
            self._file = tf.io.TFRecordWriter(str(self._path))
            self._write(0, file_version="brain.Event:2")
            # A TensorBoard that is already open forgets what it read from the earlier file.
            self._write(0, session_log=SessionLog(status=SessionLog.START))
            self._write(0, summary=hparams_pb(self._hyperparameters()))
            self._replay(old_files)
            self._file.flush()
            for path in old_files:
                path.unlink()

    def on_record(self, record: dict[str, Any]) -> None:
        step, summary = record["step"], _scalars(record)
        if due(self._every, step) or step == self._last:
            for path, variable in self._weights.items():
                summary.value.append(histogram(f"weights/{path}", variable.numpy()))
        with self._write_errors():
            self._write(step, summary=summary)
            self._file.flush()

    def finish(self, summary: dict[str, Any]) -> None:
        """Adds the task's figures, which the report has saved by now."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        with self._write_errors():
            for title, _, png in figures.load(self.folder):
                image = Summary.Value(tag=f"figures/{title}", image={"encoded_image_string": png})
                self._write(summary["step"], summary=Summary(value=[image]))
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):  # all was flushed, or has failed already
            self._file.close()

    def _hyperparameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in self._flags.items():
            if isinstance(value, Mapping):
                found |= {f"{name}.{key}": item for key, item in value.items()}
            else:
                found[name] = value
        return {k: v if isinstance(v, int | float) else values.spell(v) for k, v in found.items()}

    def _replay(self, old_files: list[Path]) -> None:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        old = {e.step: e for path in old_files for e in LegacyEventFileLoader(str(path)).Load()}
        for record in records.read(self.folder):
            event, summary = old.get(record["step"]), _scalars(record)
            # An event that is of this very record also has its time, and perhaps histograms.
            if event and event.summary.value[: len(summary.value)] == summary.value[:]:
                self._file.write(event.SerializeToString())
            else:
                self._write(record["step"], summary=summary)

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    @contextlib.contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            with files.write_errors(self._path):
                yield
        except tf.errors.OpError as error:
            raise files.cannot_write(self._path, error.message) from None


def histogram(tag: str, weights: np.ndarray) -> Any:
    """TensorBoard's own function compares each weight with each bucket: too much for a table."""
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.histogram.metadata import create_summary_metadata
    from tensorboard.util.tensor_util import make_tensor_proto

    weights = weights.astype(np.promote_types(weights.dtype, np.float32), copy=False)
    if not np.isfinite(weights).all():
        weights = weights[np.isfinite(weights)]
    low, high = np.array([weights.min(), weights.max()] if weights.size else [0, 0], np.float64)
    high = max(high, low + 1e-6 * (abs(low) or 1e-6))  # equal weights still need a width
    counts, edges = np.histogram(weights, _BUCKETS, (low, high))
    return Summary.Value(
        tag=tag,
        metadata=create_summary_metadata(display_name=None, description=None),
        tensor=make_tensor_proto(np.stack([edges[:-1], edges[1:], counts], 1), dtype=np.float64),
    )


def _scalars(record: Mapping[str, Any]) -> Any:
    from tensorboard.compat.proto.summary_pb2 import Summary

    found: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            section = _SECTIONS.get(name, name)
            found |= {f"{section}/{k}": v for k, v in value.items() if k != "examples"}
        elif name != "step":
            found[f"{'machine' if name in _OF_THE_MACHINE else 'train'}/{name}"] = value
    return Summary(
        value=[
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in found.items()
            if isinstance(value, int | float) and math.isfinite(value)
        ]
    )
