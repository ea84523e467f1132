"""Shows a sharded run's state whole: to a checkpoint, and for a while to the user's own code."""

import collections
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from trainer.base import internals
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.engine.model.network import Network
from trainer.strategies.sharded import Shard
from trainer.strategies.strategy import Strategy

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


class WholeState:
    """Its keys are any that hold a shard's name. All workers call each method together."""

    def __init__(
        self, network: Network, shards: Mapping[str, Sequence[Shard]], strategy: Strategy
    ) -> None:
        self._network, self._strategy = network, strategy
        split = (shard for own in shards.values() for shard in own if shard.rows)
        self._split = sorted(split, key=lambda shard: -len(shard.name))  # one may end another's
        # The weights that no one variable of this process holds.
        self._away = {
            path: own
            for path, own in shards.items()
            if own[1:] or own[0].worker not in (None, strategy.worker)
        }
        self._on_host: dict[str, tf.Variable] = {}
        self._averages: Arrays | None = None  # of those weights, while they are gathered
        self._drop()

    def joined(self, own: Arrays, everywhere: bool = False) -> Arrays:
        """All workers' arrays with their rows put together: on the chief, unless `everywhere`."""
        strategy, found = self._strategy, dict(own)
        keeps = everywhere or not strategy.worker
        about = {key: (np.shape(v), np.asarray(v).dtype.str) for key, v in own.items()}
        listed = self._from_all(about)
        for worker, theirs in enumerate(listed):
            for key, (shape, dtype) in theirs.items():
                if all(key in each for each in listed) or not (worker or everywhere):
                    continue
                is_own = worker == strategy.worker
                raw = strategy.exchange(own[key].tobytes() if is_own else b"")[worker]
                if keeps and not is_own:
                    found[key] = np.frombuffer(raw, dtype).reshape(shape)
        parts: dict[str, dict[Any, np.ndarray]] = collections.defaultdict(dict)
        for key, value in found.items() if keeps else ():
            whole, rows = self._whole(key, np.shape(value))
            parts[whole][rows.start if rows else None] = value
        return {
            key: own[None] if None in own else np.concatenate([own[n] for n in sorted(own)])
            for key, own in parts.items()
        }

    def shapes(self, own: Shapes) -> Shapes:
        """Those of what `joined` gives."""
        found: Shapes = {}
        for key, shape in (pair for theirs in self._from_all(own) for pair in theirs.items()):
            whole, rows = self._whole(key, shape)
            count = [max(rows.stop, found.get(whole, [0])[0])] if rows else shape[:1]
            found[whole] = (*count, *shape[1:])
        return found

    def own_part(self, values: Mapping[str, np.ndarray], own: Shapes) -> Arrays:
        """The reverse of `joined`, for which no other worker is needed."""
        wholes = {key: self._whole(key, shape) for key, shape in own.items()}
        return {
            key: values[whole][(slice(rows.start, rows.stop),)] if rows else values[whole]
            for key, (whole, rows) in wholes.items()
            if whole in values
        }

    @contextlib.contextmanager
    def gathered(
        self, weights: Mapping[str, Sequence[tf.Variable]], average: Mapping[str, tf.Variable]
    ) -> Iterator[None]:
        """Inside, the model has all its weights, with the host holding those that were away.

        What is assigned to them goes back to their owners.
        """
        if self._averages is not None:
            yield
            return

        def away(variables: Mapping[str, tf.Variable]) -> Arrays:
            names = (shard.name for shard in self._split)
            wanted = (
                variables if self._strategy.workers > 1 else filter(variables.__contains__, names)
            )
            whole = self.joined({name: variables[name].numpy() for name in wanted}, everywhere=True)
            return {path: value for path, value in whole.items() if path in self._away}

        for path, value in away({name: copies[0] for name, copies in weights.items()}).items():
            with tf.device(HOST):  # each keeps its identity, as an evaluation's trace holds it
                if path in self._on_host:
                    internals.overwrite(self._on_host[path], tf.constant(value))
                else:
                    self._on_host[path] = tf.Variable(value, name=path)
            internals.rehome(self._network.variables[path], self._on_host[path])
        self._averages = away(average)
        try:
            yield
        finally:
            self.hand_back(weights)
            self._averages = None
            self._drop()

    def hand_back(self, weights: Mapping[str, Sequence[tf.Variable]]) -> None:
        """Gives this worker's shards the values of their gathered weights, if there are such."""
        for path, shards in self._away.items() if self._averages is not None else ():
            if own := [shard for shard in shards if shard.name in weights]:
                value = self._on_host[path].numpy()
                for shard in own:
                    with tf.device(shard.device):
                        weights[shard.name][0].assign(shard.part_of(value))

    def with_others_averages(self, own: Arrays) -> Arrays:
        assert self._averages is not None
        split = {shard.name for shard in self._split}
        return {name: value for name, value in own.items() if name not in split} | self._averages

    def _drop(self) -> None:
        for path in self._away:
            variable = self._network.variables[path]
            internals.rehome(variable, _Away(path, variable.shape, variable.dtype))
        with tf.device(HOST):
            for variable in self._on_host.values():
                internals.overwrite(variable, tf.zeros([0], variable.dtype))

    def _whole(self, key: str, shape: Sequence[int]) -> tuple[str, range | None]:
        """The key of the whole, and this part's rows. A count, say, is the same in every shard."""
        for shard in (shard for shard in self._split if shard.name in key):
            by_rows = tuple(shape) == tuple(shard.spec.shape)
            return key.replace(shard.name, shard.path), shard.rows if by_rows else None
        return key, None

    def _from_all(self, own: Any) -> list[Any]:
        return [
            json.loads(message) for message in self._strategy.exchange(json.dumps(own).encode())
        ]


class _Away:
    """Stands for a weight's storage, so that code which reads it fails and does not go wrong."""

    def __init__(self, path: str, shape: Any, dtype: str) -> None:
        self.name, self.shape, self.dtype = path, tf.TensorShape(shape), tf.as_dtype(dtype)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"{self.name} was used between two steps, when --strategy=sharded keeps it on several "
            "devices or on another worker. Use it in an evaluation or a callback, or train with "
            "another strategy."
        )

    numpy = value = read_value = assign = __array__ = __tf_tensor__ = _refuse
