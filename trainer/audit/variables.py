"""Which variable is behind each handle that a step captured, and what it is for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.audit.ops import Op, Spec
from trainer.audit.program import Program, spec_of
from trainer.engine.model.network import Network
from trainer.engine.state import TrainState
from trainer.input.modes.resident import VARIABLE_NAME
from trainer.run_folder.checkpoint_keys import OF_OPTIMIZER


class Variable(NamedTuple):
    name: str
    role: str  # weights, state, optimizer, data, loop or other
    layer: str | None
    spec: Spec


class Variables:
    def __init__(
        self, network: Network, state: TrainState, function: Any, program: Program
    ) -> None:
        self.by_handle: dict[Op, Variable] = {}
        for variable, *about in (*map(_unknown, function.variables), *_known(network, state)):
            if handle := program.captures.get(id(variable.handle)):
                self.by_handle[handle] = Variable._make([*about, spec_of(variable)])

    def of(self, handle: Op | None) -> Variable | None:
        return self.by_handle.get(handle) if handle else None


Described = tuple[tf.Variable, str, str, str | None]  # with its name, its role and its layer


def _unknown(variable: tf.Variable) -> Described:
    name = variable.name.partition(":")[0]
    return variable, name, "data" if name == VARIABLE_NAME else "other", None


def _known(network: Network, state: TrainState) -> Iterator[Described]:
    trained = state.trained or set(network.trainable)
    for path, copies in state.weights.items():
        layer, role = network.layer_of(path), "weights" if path in trained else "state"
        role = "optimizer" if path.startswith(OF_OPTIMIZER) else role
        yield from ((copy, path, role, layer) for copy in copies)
        averages = {"average": [state.average[path]]} if path in state.average else {}
        slots = state.slots.get(path, {}) | {
            f"{phase}/{name}": slot
            for phase, own in state.phases.items()
            for name, slot in own.slots.get(path, {}).items()
        }
        for name, slot in (slots | averages).items():
            yield from ((copy, f"{path}/{name}", "optimizer", layer) for copy in slot)
    yield from ((variable, name, "state", None) for name, variable in state.rows.items())
    yield from ((v, name, "loop", None) for name, v in state.counters.existing().items())
    for phase, own in state.phases.items():
        yield from ((v, f"{phase}/{n}", "loop", None) for n, v in own.counters.existing().items())
