"""Runs a task's `on_record` on the chief, and sees that what it sets counts and is saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.assembly.experiment import Experiment
from trainer.engine.loss.task_checks import overrides
from trainer.run_folder import checkpoint_keys
from trainer.training.callbacks import encoding
from trainer.training.callbacks.attributes import Attributes
from trainer.training.callbacks.setup import variables_of


class RecordHook:
    def __init__(self, experiment: Experiment, saved: Mapping[str, np.ndarray]) -> None:
        """`saved` has the values of the checkpoint that the run goes on from, if any."""
        self._task, self._strategy = experiment.task, experiment.strategy
        self._variables, self._attributes = variables_of(experiment), None
        self.is_used = overrides(self._task, "on_record")
        if self.is_used and not self._strategy.worker:
            of_run = {*map(id, experiment.network.variables.values()), *self._variables.ids()}
            self._attributes = Attributes(self._task, of_run)
            if arrays := checkpoint_keys.task_in(saved):
                self._attributes.restore(encoding.from_arrays(arrays))

    def __call__(self, record: dict[str, Any]) -> None:
        """Every worker calls it, with the weights whole. An assignment reaches every copy."""
        if not self.is_used:
            return
        variables, strategy, changed = self._variables, self._strategy, {}
        is_compared = variables.has_copies or strategy.workers > 1
        if not strategy.worker:
            before = variables.values() if is_compared else {}
            self._task.on_record(record)
            changed = variables.changed_since(before) if is_compared else {}
        if strategy.workers > 1:
            changed = variables.from_chief(changed, strategy.exchange)
        variables.assign(changed)

    def values(self) -> dict[str, np.ndarray]:
        """What a checkpoint holds of the task's attributes, by its keys."""
        if self._attributes is None:
            return {}
        return checkpoint_keys.of_task(
            encoding.to_arrays(self._attributes.saved(with_settings=False))
        )
