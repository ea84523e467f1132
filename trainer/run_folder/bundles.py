"""TensorFlow's file of named tensors, also for values that no one host has whole.

Such a value is stored in slices, which each of TensorFlow's readers puts together.
"""

import contextlib
import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import files, internals, wildcards
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.devices import threads

_MOST_WRITERS = 8
LARGE = 1 << 18  # elements, from which a value is kept off the host where that can be done
_SHARD_BYTES = 128 << 20


class _Elsewhere(ABC):
    """An array that is brought to the host only when NumPy is given it."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray: ...


class Spread(_Elsewhere):
    """A value of which each worker's devices have some pieces."""

    store: "Spreader"


class Spreader(ABC):
    @abstractmethod
    def edges(self, values: Mapping[str, Spread]) -> dict[str, np.ndarray]:
        """For each value, the least and the largest element of each of its pieces."""

    @abstractmethod
    def write(self, prefix: str, values: Mapping[str, Spread]) -> list[str]:
        """Has every worker write its own pieces. Gives the prefixes of their bundles."""


@dataclass(frozen=True)
class Stored(_Elsewhere):
    """A value in a bundle, of which a slice can be read by itself."""

    prefix: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if not self.prefix.parent.exists():
            raise UsageError(
                f"{self.prefix.parent} was removed while it was being read. If its run is still "
                "going, it keeps only its newest checkpoints: try again, or stop it first."
            )
        with tf.device(HOST):
            (found,) = tf.raw_ops.RestoreV2(
                prefix=str(wildcards.for_tensorflow(self.prefix.parent) / self.prefix.name),
                tensor_names=[self.key],
                shape_and_slices=[_spelled(self.shape, index)],
                dtypes=[self.dtype],
            )
        return internals.view_of(found)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[()].astype(dtype or self.dtype, copy=False)


@dataclass(frozen=True)
class Deferred(_Elsewhere):
    """A value that is read, or worked out, whenever it is needed."""

    read: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.read().astype(dtype or self.dtype, copy=False)


def deferred(read: Callable[..., np.ndarray], *arguments: Any) -> Any:
    """It reads the value once, which shows any damage now, and keeps only a small one."""
    value = read(*arguments)
    if value.size < LARGE:
        return value
    return Deferred(functools.partial(read, *arguments), value.shape, value.dtype)


class Piece(NamedTuple):
    key: str
    shape: tuple[int, ...]  # of the whole
    where: tuple[slice, ...]  # empty for all of it
    data: Any


def write(prefix: str, values: Mapping[str, Any]) -> None:
    spread = {key: value for key, value in values.items() if isinstance(value, Spread)}
    own = (Piece(key, (), (), value) for key, value in values.items() if key not in spread)
    groups = list(in_groups(own))
    if not spread and not groups[1:]:
        _save(prefix, groups[0] if groups else [])
        return
    # Training may be waiting, and one thread does not keep the disk busy.
    with ThreadPoolExecutor(min(threads.cores(), _MOST_WRITERS), "bundle") as pool:
        prefixes = list(pool.map(_save, (f"{prefix}_{n}" for n in range(len(groups))), groups))
    if spread:
        prefixes += next(iter(spread.values())).store.write(f"{Path(prefix).absolute()}_of", spread)
    with _writing():
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=prefixes, destination_prefix=prefix, delete_old_dirs=False
        )


def write_pieces(prefix: str, pieces: Iterable[Piece]) -> list[str]:
    """The prefixes of new bundles that are on the disk, where another host can take them over."""
    prefixes = [_save(f"{prefix}_{n}", group) for n, group in enumerate(in_groups(pieces))]
    for path in Path(prefix).parent.iterdir():
        if path.name.startswith(f"{Path(prefix).name}_"):
            files.sync(path)
    return prefixes


def in_groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Small enough to be copied, as TensorFlow may need a copy of all that it writes at once."""
    group, size = list[Piece](), 0
    for piece in pieces:
        group, size = [*group, piece], size + bytes_of(piece.data)
        if size >= _SHARD_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def bytes_of(value: Any) -> int:
    return getattr(value, "nbytes", None) or np.asarray(value).nbytes


def edges(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """For each value of floats, some elements among which are its least and its largest."""
    spread = {k: v for k, v in values.items() if isinstance(v, Spread) and v.dtype.kind == "f"}
    found = next(iter(spread.values())).store.edges(spread) if spread else {}
    for key in (key for key, value in values.items() if not isinstance(value, Spread)):
        array = np.asarray(values[key])
        if array.dtype.kind == "f" and array.size:
            found[key] = np.array([array.min(), array.max()])  # which need no array of that size
    return {key: found[key] for key in values if key in found}


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    """A failure of the disk becomes an OSError, which a lost worker's cannot be taken for."""
    try:
        with tf.device(HOST):
            yield
    except tf.errors.OpError as error:
        raise OSError(0, re.sub(r" \[Op:.*", "", error.message.rpartition("; ")[2])) from None


def _save(prefix: str, pieces: list[Piece]) -> str:
    def tensor(data: Any) -> tf.Tensor:
        return internals.borrowed(data if isinstance(data, str | bytes) else np.asarray(data))

    with _writing():
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[piece.key for piece in pieces],
            shape_and_slices=[_spelled(piece.shape, piece.where) for piece in pieces],
            tensors=[tensor(piece.data) for piece in pieces],
        )
    return prefix


def _spelled(shape: tuple[int, ...], index: tuple[slice, ...]) -> str:
    """A slice as TensorFlow has it, which is empty for the whole."""
    index += (slice(None),) * (len(shape) - len(index))
    parts = [range(size)[each] for size, each in zip(shape, index, strict=True)]
    if tuple(map(len, parts)) == tuple(shape):
        return ""
    return f"{' '.join(map(str, shape))} {':'.join(f'{p.start},{len(p)}' for p in parts)}"
