"""Reads a task's phases. To the engine, each is a task of its own with some of the weights."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from trainer.assembly import freezing, train_steps
from trainer.base import patterns
from trainer.base.errors import UsageError, suggest
from trainer.config.schema import Config
from trainer.data import DataSpec, Examples
from trainer.engine.loss import model_steps, task_batch
from trainer.engine.loss.task_checks import overrides
from trainer.engine.model.network import Network
from trainer.engine.optim import groups
from trainer.task import Group, Phase, Task


class Update(NamedTuple):
    """A phase, or the one update of a task that has none."""

    phase: Phase | None
    network: Network  # whose task and trainable weights are this update's
    groups: dict[str, Group]

    @property
    def name(self) -> str:
        return self.phase.name if self.phase else ""


def updates_of(network: Network) -> list[Update]:
    assigned = groups.assign(network)
    if not (phases := declared(network.task)):
        return [Update(None, network, assigned)]
    found = []
    for phase in phases:
        view = network.for_phase(task_of(network.task, phase), _paths(phase, network))
        own = {id(assigned[path]): _within(assigned[path], phase) for path in view.trainable}
        found.append(Update(phase, view, {p: own[id(assigned[p])] for p in view.trainable}))
    return found


def build(task: Task, spec: DataSpec, sample: Examples, config: Config) -> list[keras.Optimizer]:
    """Makes the variables that wait for a first input. Gives the optimizers of a `train_step`."""
    is_own = model_steps.is_used(task, training=True)
    if is_own and (config.lora or config.freeze) and not task.model.built:
        raise UsageError("--lora and --freeze need a built model here. Call its `build` first.")
    for own in () if is_own else [task_of(task, phase) for phase in declared(task)] or [task]:
        task_batch.build(own, spec, sample.map(lambda array: array[:2]))
    if config.lora or config.freeze:
        freezing.apply(task, config)
    if is_own:
        rows = np.arange(config.batch_size) % len(sample.arrays()[0])  # it may count on that size
        return train_steps.build(task, spec, sample.map(lambda array: array[rows]), config.eager)
    return []


def views_of(network: Network) -> list[Network]:
    """One for each phase's forward pass, or else the network itself."""
    views = [network.for_phase(task_of(network.task, p), ()) for p in declared(network.task)]
    return views or [network]


def declared(task: Task) -> list[Phase]:
    phases = task.phases() if overrides(task, "phases") else []
    if not isinstance(phases, list | tuple) or not all(isinstance(p, Phase) for p in phases):
        raise UsageError(
            f"The task's `phases` returned {phases!r}. Return a list of trainer.Phase."
        )
    for number, phase in enumerate(phases):
        if not (isinstance(phase.name, str) and phase.name.isidentifier() and phase.name.isascii()):
            raise UsageError(f"A phase is called {phase.name!r}. Use letters, digits and _.")
        subject = f"The phase {phase.name}"
        if any(other.name == phase.name for other in phases[:number]):
            raise UsageError(f"{subject} is listed twice. Give it `repeats`, or another name.")
        if not callable(phase.loss) or isinstance(phase.loss, keras.Layer | keras.Loss):
            raise UsageError(f"{subject} needs a function of the batch as its `loss`.")
        if isinstance(phase.optimizer, keras.Optimizer | str):
            raise UsageError(
                f"{subject}'s optimizer is made once for each variable and copy. Give its class, "
                "or a function that takes `learning_rate`."
            )
        for name, value in (("every", phase.every), ("repeats", phase.repeats)):
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"{subject} has {name}={value!r}. Give a whole number from 1.")
        if not phase.rate_scale >= 0:
            raise UsageError(f"{subject} has rate_scale={phase.rate_scale!r}. Give 0 or more.")
    return list(phases)


def task_of(task: Task, phase: Phase) -> Task:
    """The task with the phase's loss in place of its `forward`, `loss` and `metrics`."""

    def forward(batch: Any) -> dict[str, Any]:
        given = phase.loss(batch)
        if isinstance(given, Mapping) and "loss" not in given:
            raise UsageError(f'The phase {phase.name} returns a dict with no "loss". Add it.')
        return dict(given) if isinstance(given, Mapping) else {"loss": given}

    own = copy.copy(task)
    vars(own).update(
        forward=forward,
        loss=lambda batch, given: given["loss"],
        metrics=lambda batch, given: {name: v for name, v in given.items() if name != "loss"},
        integer_labels=True,
    )
    return own


def named(figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """From each phase's metrics to the run's. `loss` is the sum of theirs, if all have one."""
    if "" in figures:
        return dict(figures[""])
    losses = [own["loss"] for own in figures.values() if "loss" in own]
    found = {"loss": sum(losses)} if len(losses) == len(figures) else {}
    return found | {
        f"{phase}_{name}": v for phase, own in figures.items() for name, v in own.items()
    }


def metrics_of(updates: Sequence[Any], counted: Sequence[np.ndarray]) -> dict[str, float]:
    """The run's metrics, from each `TracedUpdate` and the value of its `metrics` counter."""
    found = {}
    for (update, _, traces), sums in zip(updates, counted, strict=True):
        tallies = traces.facts.loss.tallies
        found[update.name] = tallies.results(sums[:-1], sums[-1]) if sums[-1] else {}
    return named(found)


def _within(group: Group, phase: Phase) -> Group:
    return dataclasses.replace(
        group,
        optimizer=group.optimizer or phase.optimizer,
        rate_scale=group.rate_scale * phase.rate_scale,
    )


def _paths(phase: Phase, network: Network) -> set[str]:
    by_id = {id(network.variables[path]): path for path in network.trainable}
    found: set[str] = set()
    for item in phase.variables if isinstance(phase.variables, list | tuple) else [phase.variables]:
        if isinstance(item, str):
            own = [
                p
                for p in network.trainable
                if patterns.matches_within(item, p)
                or patterns.matches_within(item, network.layer_of(p) or "")
            ]
            if not own:
                hint = suggest(item, network.trainable, most=100)
                raise UsageError(
                    f"The phase {phase.name}: {item!r} matches no trainable variable. {hint}"
                )
            found.update(own)
            continue
        if not isinstance(item, keras.Layer | keras.Variable):
            raise UsageError(
                f"The phase {phase.name} has a {type(item).__name__} among its `variables`. Give "
                "layers, Keras variables or patterns."
            )
        for variable in item.trainable_weights if isinstance(item, keras.Layer) else [item]:
            if id(variable) not in by_id:
                raise UsageError(
                    f"The phase {phase.name} trains {variable.path}, which is not a trainable "
                    "weight of the task's model. Make one model of all that is trained, as with "
                    "keras.Sequential([generator, critic])."
                )
            found.add(by_id[id(variable)])
    if not found:
        raise UsageError(f"The phase {phase.name} has no trainable variable. Give it some.")
    return found
