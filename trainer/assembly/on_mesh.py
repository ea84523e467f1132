"""Lays a run's state out over its mesh, and says how."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from trainer.assembly.runtime import Runtime
from trainer.base import console
from trainer.config import mesh as flags
from trainer.engine.model.network import Network
from trainer.engine.state import TrainState

if TYPE_CHECKING:
    from trainer.spmd.store import MeshValue, Store


def lay_out(runtime: Runtime, network: Network, state: TrainState | None = None) -> None:
    """What an optimizer keeps for a weight, and its average, are split as the weight is."""
    if not (store := runtime.strategy.store):
        return
    from trainer.spmd import layouts

    shapes = {p: tuple(v.shape) for p, v in network.weights.items() if v.dtype != "string"}
    chosen = layouts.choose(shapes, store.mesh.sizes, runtime.config.layout)
    wanted = {store.adopt(network.variables[path].value): chosen[path] for path in shapes}
    for path, held, _ in _of_weights(store, network, state) if state else ():
        wanted[held] = chosen[path] if held.shape == shapes.get(path) else ()
    store.lay_out(wanted)


def shared_input(runtime: Runtime, seconds_per_example: float) -> tuple[range | None, float]:
    """This worker's rows of a batch if workers share the step, and the time to read an example.

    That time sizes the step's arguments, and they must all compile one program. So it is the
    slowest one's.
    """
    strategy = runtime.strategy
    if not strategy.store or strategy.workers == 1:
        return None, seconds_per_example
    slowest = max(map(float, strategy.exchange(b"%r" % float(seconds_per_example))))
    return strategy.store.mesh.own_rows(runtime.config.batch_size), slowest


def held_bytes(store: "Store", network: Network, state: TrainState) -> dict[str, int]:
    """What each device has, of `weights` and of the `optimizer`'s state."""
    found = {"weights": 0, "optimizer": 0}
    for _, held, role in _of_weights(store, network, state):
        found[role] += held.bytes_on_a_device
    return found


def of_each_weight(store: "Store", network: Network, state: TrainState) -> dict[str, str]:
    """Its layout, as --layout would spell it."""
    return {
        path: flags.spelled(held.axes or ((),) * len(held.shape))
        for path, held, role in _of_weights(store, network, state)
        if role == "weights"
    }


def lines(store: "Store", network: Network, state: TrainState) -> Iterator[str]:
    weights, others = map(console.size, held_bytes(store, network, state).values())
    yield f"each device has {weights} of weights and {others} of optimizer state"
    yield from table_of(of_each_weight(store, network, state))


def table_of(layouts: Mapping[str, str]) -> list[str]:
    """Weights that differ only in a number, as those of a model's blocks do, share a line."""
    groups = collections.defaultdict(list)
    for path, layout in layouts.items():
        groups[re.sub(r"\d+", "*", path), layout].append(path)
    rows = [(name if paths[1:] else paths[0], axes) for (name, axes), paths in groups.items()]
    return console.table([("weight", "split by"), *rows]).splitlines()


def _of_weights(
    store: "Store", network: Network, state: TrainState
) -> Iterator[tuple[str, "MeshValue", str]]:
    """Each variable that is a weight or serves one, with that weight's path and its own role."""
    served, weights = network.served_by_optimizers(), network.weights
    for path, (variable, *_) in state.weights.items():
        if variable.dtype.is_numeric or variable.dtype.is_bool:
            role = "weights" if path in weights else "optimizer"
            yield served.get(path, path), store.adopt(variable), role
    for path, variable in state.average.items():
        yield path, store.adopt(variable), "optimizer"
    for path, slots in (pair for update in state.updates for pair in update.slots.items()):
        for copies in slots.values():
            yield path, store.adopt(copies[0]), "optimizer"
