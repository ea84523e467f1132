"""A tf.data pipeline's graph: what it does, and copies of it that a seed makes repeatable.

The user's own seeds are kept under --seed=0, and shifted under another. Keras's random layers, and
shuffles that do not reshuffle, draw the same under every seed.
"""

import collections
import zlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.base.device_names import HOST
from trainer.devices.startup import no_stderr

_BATCHING = ("Batch", "PaddedBatch", "ParallelBatch", "MapAndBatch", "Rebatch", "GroupByWindow")
_NESTING = ("FlatMap", "Interleave", "ParallelInterleave")
_OF_EXAMPLES = ("TensorSlice", "TFRecord", "TextLine", "FixedLengthRecord", "CSV")
_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# The position of `seed` among a node's inputs. `seed2` follows it.
_SEED_INPUT = {"Shuffle": 2, "ShuffleAndRepeat": 2, "GlobalShuffle": 1, "Random": 0, "Sampling": 2}
# The last input of these is state, which a copy would share with the original.
_NEW_STATE = {
    "ShuffleDatasetV3": "DummySeedGenerator",
    "ShuffleAndRepeatDatasetV2": "DummySeedGenerator",
    "RandomDatasetV2": "DummySeedGenerator",
    "CacheDatasetV2": "DummyMemoryCache",
}


class PipelineGraph:
    """It is empty where TensorFlow cannot write a pipeline down, as with over 2 GB of tensors."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset, self._graph = dataset, tf.compat.v1.GraphDef()
        try:
            with tf.device(HOST):
                written = tf.raw_ops.DatasetToGraphV2(
                    input_dataset=_in_turn(dataset),
                    external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
                    strip_device_assignment=True,
                )
            self._graph.ParseFromString(written.numpy())
        except tf.errors.OpError:
            pass
        self._nodes = {node.name: node for node in self._graph.node}
        every = [node for nodes in _bodies(self._graph) for node in nodes]
        self._kinds = {_kind(node) for node in every}
        self.is_known = bool(every)
        self.runs_python = bool(self._kinds & _PYTHON)
        self.reads_examples = not self._kinds.isdisjoint(_OF_EXAMPLES)
        self.shuffles = any("Shuffle" in kind for kind in self._kinds)
        self.repeats = "Repeat" in self._kinds
        self._shared: dict[bytes, int] = {}  # the numbers of shuffles in another split's graph
        self.draws = any(_draws(node) for node in every) and "Cache" not in self._kinds

    def ends_batched(self) -> bool | None:
        """Whether `batch` or `unbatch` came last. None if neither made the last elements."""
        node = next((node for node in self._graph.node if node.op == "_Retval"), None)
        while node and node.input and _kind(node) not in _NESTING:
            if _kind(node) in (*_BATCHING, "Unbatch"):
                return _kind(node) != "Unbatch"
            # The first input of `sample_from_datasets` only chooses among the others.
            node = self._source(node.input[_kind(node) == "DirectedInterleave"])
        return None

    def pads_with_zeros(self) -> bool:
        for node in self._of_kind("PaddedBatch"):
            for name in node.input[2 + node.attr["N"].i : -1]:
                if self._value(name) not in (0, b""):
                    return False
        return True

    def reshuffles_before_split(self) -> set[bytes]:
        """What identifies each shuffle that gives a later `take` or `skip` new examples."""
        cached = {node.name for node in self._upstream(self._of_kind("Cache"))}
        return {
            self._state_of(node)
            for node in self._upstream(self._of_kind("Take", "Skip"))
            if _kind(node) == "Shuffle" and _reshuffles(node) and node.name not in cached
        }

    def samples_inside(self) -> bool:
        """Whether a function, as of `flat_map`, takes some examples from an unseeded shuffle."""
        return any(
            any(_kind(node) == "Take" for node in nodes)
            and any(_kind(node) == "Shuffle" and _is_unseeded(node, nodes) for node in nodes)
            for nodes in list(_bodies(self._graph))[1:]
        )

    def share_shuffles(self, other: "PipelineGraph") -> None:
        """An unseeded shuffle that is in both is to have the order that it has in the other."""
        numbers = other._numbers() | other._shared
        for node in other._of_kind("Shuffle"):
            if node.op in _NEW_STATE and (state := other._state_of(node)) in numbers:
                self._shared[state] = numbers[state]

    def copy(self, seed: int, name: str) -> tf.data.Dataset:
        """The pipeline at its start, with every draw seeded and nothing left to the threads' race.

        `name` keeps the draws of a test set apart from those of training.
        """
        if not self.is_known:
            return self._dataset
        graph = tf.compat.v1.GraphDef()
        graph.CopyFrom(self._graph)
        self._seed_stages(graph, seed, name)
        _seed_functions(graph, seed, name)
        for node in [node for nodes in _bodies(graph) for node in nodes]:
            if "deterministic" in node.attr and "Dataset" in node.op:
                node.attr["deterministic"].s = b"true"
        for node in [node for node in graph.node if node.op in _NEW_STATE]:
            node.input[-1] = graph.node.add(name=f"{node.name}/state", op=_NEW_STATE[node.op]).name
        handle = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        options = tf.data.Options()
        options.deterministic = True
        copy = tf.data.experimental.from_variant(handle, self._dataset.element_spec)
        return copy.with_options(options)

    def _seed_stages(self, graph: Any, seed: int, name: str) -> None:
        """A shuffle that may choose a split's examples is seeded alike in all splits and runs."""
        cut = self._upstream(self._of_kind("Take", "Skip"))
        splitting = {
            node.name: self._given_seeds(node) for node in cut if _kind(node) in _SEED_INPUT
        }
        numbers = self._numbers()
        uses: collections.Counter[bytes] = collections.Counter()
        for node in [node for node in graph.node if _kind(node) in _SEED_INPUT]:
            seeds, state = self._given_seeds(node), self._state_of(node)
            is_shuffle = "Shuffle" in node.op
            # Shuffles that were given one seed stay in step, as inputs and their labels must.
            is_kept = node.name in splitting or (any(seeds) and seeds in splitting.values())
            if not any(seeds):
                shared = {} if is_shuffle and _reshuffles(node) else self._shared
                seeds = _seeds("" if is_shuffle else name, shared.get(state, numbers[state]))
            if not is_shuffle or _reshuffles(node):
                # One shuffle that is read twice, as by `zip`, gives each reader another order.
                seeds[0] += uses[state] + (0 if is_kept else seed << 16)
                uses[state] += 1
            _set_seed_inputs(graph.node, node, seeds, "")

    def _numbers(self) -> dict[bytes, int]:
        """A number for each generator that has no seed, by its state."""
        unseeded = (n for n in self._of_kind(*_SEED_INPUT) if not any(self._given_seeds(n)))
        return {state: n for n, state in enumerate(dict.fromkeys(map(self._state_of, unseeded)))}

    def _given_seeds(self, node: Any) -> list[int]:
        at = _SEED_INPUT[_kind(node)]
        return [int(self._value(source)) for source in node.input[at : at + 2]]

    def _state_of(self, node: Any) -> bytes:
        if node.op not in _NEW_STATE:
            return node.name.encode()
        return self._nodes[node.input[-1]].attr["value"].SerializeToString()

    def _of_kind(self, *kinds: str) -> list[Any]:
        return [node for node in self._graph.node if _kind(node) in kinds]

    def _upstream(self, nodes: list[Any]) -> Iterator[Any]:
        """These nodes and all that feed them, the nearest first."""
        waiting = collections.deque(nodes)
        while waiting:
            yield (node := waiting.popleft())
            waiting += map(self._source, node.input)

    def _source(self, name: str) -> Any:
        return self._nodes[name.lstrip("^").partition(":")[0]]

    def _value(self, name: str) -> Any:
        return tf.make_ndarray(self._nodes[name].attr["value"].tensor).item()


def _in_turn(dataset: tf.data.Dataset) -> tf.Tensor:
    """The pipeline, with the parts of parallel stages that have state run one after another."""
    flat = tf.nest.flatten(dataset.element_spec)
    with no_stderr():  # the rewrite logs an error about an attribute that it leaves behind
        return tf.raw_ops.OptimizeDatasetV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            optimizations_enabled=["make_deterministic"],
            optimizations_disabled=tf.constant([], tf.string),
            optimizations_default=tf.constant([], tf.string),
            output_types=[s.dtype if isinstance(s, tf.TensorSpec) else tf.variant for s in flat],
            output_shapes=[s.shape if isinstance(s, tf.TensorSpec) else None for s in flat],
        )


def _seed_functions(graph: Any, seed: int, name: str) -> None:
    """Draws that were given equal seeds keep equal ones, as an image's and its mask's must."""
    for number, nodes in enumerate(list(_bodies(graph))[1:]):
        for place, node in enumerate(list(nodes)):
            first, second = _seeds(name, number, place)
            if _draws(node):
                own = node.attr["seed"].i, node.attr["seed2"].i
                first, second = own if any(own) else (first, second)
                node.attr["seed"].i, node.attr["seed2"].i = first + (seed << 16), second
            elif _kind(node) in _SEED_INPUT and _is_unseeded(node, nodes):
                _set_seed_inputs(nodes, node, [first + (seed << 16), second], ":output:0")


def _is_unseeded(node: Any, body: Any) -> bool:
    """For a stage inside a function."""
    source = node.input[_SEED_INPUT[_kind(node)]]
    given = (each for each in body if each.op == "Const" and f"{each.name}:output:0" == source)
    return any(not tf.make_ndarray(each.attr["value"].tensor) for each in given)


def _set_seed_inputs(nodes: Any, node: Any, seeds: list[int], suffix: str) -> None:
    for at, seed in enumerate(seeds, _SEED_INPUT[_kind(node)]):
        constant = nodes.add(name=f"{node.name}/run_seed_{at}", op="Const")
        constant.attr["dtype"].type = tf.int64.as_datatype_enum
        constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(seed, tf.int64))
        node.input[at] = constant.name + suffix


def _bodies(graph: Any) -> Iterator[Any]:
    """The graph's nodes, then each function's in the order of use, as names differ by process."""
    functions = {function.signature.name: function for function in graph.library.function}
    waiting = collections.deque([graph.node])
    while waiting:
        yield (nodes := waiting.popleft())
        for node in nodes:
            attributes = [node.attr[key] for key in sorted(node.attr)]
            called = [node.op, *(f.name for a in attributes for f in (a.func, *a.list.func))]
            waiting += [functions.pop(name).node_def for name in called if name in functions]


def _seeds(*key: Any) -> list[int]:
    return [1 + zlib.crc32(repr((half, key)).encode()) for half in range(2)]


def _kind(node: Any) -> str:
    """`Shuffle` for ShuffleDatasetV3."""
    return node.op.partition("Dataset")[0]


def _draws(node: Any) -> bool:
    """Random ops with state have their seeds as attributes."""
    return "seed2" in node.attr


def _reshuffles(node: Any) -> bool:
    return node.attr["reshuffle_each_iteration"].b
