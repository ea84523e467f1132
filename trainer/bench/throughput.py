"""A model's training speed on each set of devices, and what an epoch costs there."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.assembly import out_of_memory
from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import open_runtime
from trainer.bench.timing import seconds_each
from trainer.config.schema import Config
from trainer.input.loading import Data


def throughput(
    configs: Sequence[Config], data: Data, prices: Sequence[float], seconds: float
) -> Iterator[dict[str, Any]]:
    """Speed-up is over the first config. `prices` has each one's price an hour, or is empty."""
    first = None
    for number, config in enumerate(configs):
        with (
            open_runtime(config) as runtime,
            out_of_memory.explained(runtime.split, runtime.strategy.home),
            contextlib.closing(Experiment(runtime, data)) as experiment,
        ):
            each = seconds_each(experiment.advance, seconds)
            row: dict[str, Any] = {
                "devices": list(runtime.strategy.devices),
                "precision": experiment.config.precision,
                "input": experiment.inputs.name,
                "xla": experiment.xla.level,
            }
        del experiment  # the next set needs its memory
        first = first or each
        epoch = each * data.epoch_size / config.batch_size if data.epoch_size else None
        yield row | {
            "step_ms": each * 1e3,
            "examples_per_second": config.batch_size / each,
            "speedup": first / each,
            "epoch_seconds": epoch,
            "epoch_cost": epoch / 3600 * prices[number] if prices and epoch else None,
        }
