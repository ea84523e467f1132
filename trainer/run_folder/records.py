"""metrics.jsonl: one JSON object a line, at most one for each step, in order.

    step, epoch, learning_rate    at the record; steps count from 1
    loss, accuracy, ...           means since the record before; `loss` includes regularisers
    PHASE_loss, PHASE_METRIC      a phase's own; `loss` is their sum, if all phases ran
    gradient_norm                 of the record's own step, before clipping and weight decay
    layer_gradient_norms          the same by layer, under --norms_by_layer
    layer_update_norms            the norm of each layer's change, under that flag too
    eval, validation              `examples`, `loss` and metrics, on the test and validation data
    eval_NAME                     the same for each of --eval_sets
    step_ms, examples_per_second  since the record before, less the first call and traced steps
    tokens_per_second             the same, for a corpus
    flops_per_second              the same, of the model's products and convolutions
    mfu                           that over the peak of the run's cards, if they are known
    train_seconds                 over all starts, with building, loading and compiling
    peak_memory_mb                of the process
    gpu_peak_memory_mb            of each GPU
    gpu_utilization               of each GPU, with the `gpu` extra
    loss_scale, skipped_steps     under mixed_float16

summary.json has the last evaluation, the median speeds, the memory, and these:

    status                  finished, stopped (by --stop_after), stopped_early or interrupted
    eval_split              `test`, or `validation` if `eval` has that data for want of a test set
    best                    for --best_metric: its `metric`, `mode`, `value` and `step`
    target, time_to_target  for --target_accuracy; like `best`, by validation data if there is some
    stands_in_for           the model's own data set, if the run had to use `fashion_sample`
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.base import files
from trainer.run_folder.folder import METRICS


def read(folder: Path) -> list[dict[str, Any]]:
    return list(each(folder))


def each(folder: Path) -> Iterator[dict[str, Any]]:
    """The whole records. A run that is still going, or was killed, may have a torn last line."""
    with contextlib.suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


class RecordLog:
    def __init__(self, folder: Path, through_step: int) -> None:
        """Drops the records after `through_step`, which the run is about to make again."""
        self._path = folder / METRICS
        self._begin([record for record in read(folder) if record["step"] <= through_step])

    def _begin(self, kept: list[dict[str, Any]]) -> None:
        files.write_text(self._path, "".join(files.to_json(record) + "\n" for record in kept))
        self._file = self._path.open("ab", buffering=0)

    def add_to_last(self, entries: Mapping[str, float]) -> None:
        """Those that it does not have yet."""
        *kept, last = read(self._path.parent)
        if entries.keys() - last.keys():
            self.close()
            self._begin([*kept, last | {n: v for n, v in entries.items() if n not in last}])

    def append(self, record: dict[str, Any]) -> None:
        line = (files.to_json(record) + "\n").encode()
        with files.write_errors(self._path):
            while line:  # a full disk first takes a part, and only then fails
                line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Call it before a checkpoint, which vouches for the records up to its step."""
        with files.write_errors(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
