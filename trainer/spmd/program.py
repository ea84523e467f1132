"""Runs a traced function of TensorFlow's on a mesh, with the variables that it has captured."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf

from trainer.base import blanks, graph_nodes, scopes, variable_internals, xla_internals
from trainer.base.device_names import HOST
from trainer.base.errors import RunError, UsageError, cause
from trainer.config.mesh import Axes
from trainer.spmd import stablehlo
from trainer.spmd.stablehlo import Module
from trainer.spmd.store import MeshValue, Store

_ELSEWHERE = "Write that part with other ops, or use another strategy."
_PROGRAM = b"program "  # begins the message that comes before a launch
# A run alone shows how large their results are.
_OPEN_SIZED = ("Where", "Unique", "UniqueV2", "DynamicPartition", "ListDiff", "NonMaxSuppression")


class Rows(NamedTuple):
    """Where the tensors in the first argument of a call have the rows of its batch."""

    axis: int | None
    batch: int
    own: range | None = None  # if the arguments have only these, which are all that are needed here

    def are_in(self, value: Any) -> bool:
        """Whether a tensor or a spec has an axis for them, whole or not."""
        sizes = self.batch, len(self.own or range(self.batch))
        return (
            self.axis is not None
            and len(value.shape) > self.axis
            and value.shape[self.axis] in sizes
        )

    def whole(self, arguments: Any) -> Any:
        """The specs of what all workers together are given."""

        def spec(value: Any) -> tf.TensorSpec | None:
            if value is None:
                return None
            shape = list(value.shape)
            if self.are_in(value):
                shape[self.axis or 0] = self.batch
            return tf.TensorSpec(shape, value.dtype)

        return tf.nest.map_structure(spec, arguments)


class Built(NamedTuple):
    """A program for arguments of some shapes."""

    module: Module
    executable: Any
    given: list[Axes]  # of the arguments that are no variables
    variables: list[MeshValue]
    written: list[MeshValue]  # by the last of its results
    outline: bytes  # the module's


def as_rows(tensor: tf.Tensor) -> tf.Tensor:
    """In a trace: has the partitioner split the tensor's first axis as the batch is split."""
    is_marked = tensor.shape.is_fully_defined() and tensor.dtype != tf.string
    return xla_internals.marked(tensor, stablehlo.ROWS) if is_marked else tensor


class Program:
    def __init__(self, store: Store, function: Any, rows: Rows) -> None:
        """`function` is concrete. If it leaves sizes open, each new shape is compiled anew."""
        self._store, self._function, self._rows = store, function, rows
        self._built: dict[tuple[tf.TensorSpec, ...], Built] = {}
        self._latest: dict[int, tuple[tf.Tensor, jax.Array]] = {}  # each argument, and its array

    def __call__(self, *arguments: Any) -> Any:
        """The function's results, as tensors."""
        values = iter(map(self._store.mesh.whole, self.launch(arguments, 1)))
        return tf.nest.map_structure(
            lambda each: None if each is None else tf.constant(next(values)),
            self._function.structured_outputs,
        )

    def launch(self, arguments: Any, times: int) -> list[jax.Array]:
        """Returns when it has run so many times, with the last results. All workers call it."""
        built, mesh, results = self.built_for(arguments), self._store.mesh, []
        given = list(map(self._array, range(len(built.given)), _flat(arguments), built.given))
        self._check_alike(built)
        with _out_of_memory_explained(), self._store.in_use(built.variables, set(built.written)):
            for _ in range(times):
                results = mesh.run(built.executable, given + [v.array for v in built.variables])
                own = len(results) - len(built.written)
                for held, array in zip(built.written, results[own:], strict=True):
                    held.array = array
            jax.block_until_ready(results)
        return results[: len(results) - len(built.written)]

    def built_for(self, arguments: Any = None) -> Built:
        """They may be specs, and are by default those that the function was traced for."""
        arguments = arguments or self._function.structured_input_signature[0]
        of_batch = self._rows.whole(_flat(arguments[:1]))
        specs = (*of_batch, *(tf.TensorSpec(e.shape, e.dtype) for e in _flat(arguments[1:])))
        if specs not in self._built:
            self._built[specs] = self._build(specs, len(of_batch))
        return self._built[specs]

    def _check_alike(self, built: Built) -> None:
        """Collectives meet by their order alone, so other programs would hang or mix up values."""
        told = self._store.requests.exchange(_PROGRAM + built.outline)
        if len({each for each in told if each.startswith(_PROGRAM)}) > 1:
            raise RunError(
                "--strategy=spmd: the workers have traced different programs. Give them the same "
                "code and data, and let nothing in the step depend on the worker or a set's order."
            )

    def _build(self, specs: Sequence[tf.TensorSpec], of_batch: int) -> Built:
        store, axis = self._store, self._rows.axis
        for variable in self._function.variables:
            store.adopt(variable)
        _refuse_host_work(self._function)
        with tf.device(HOST):
            function = variable_internals.with_constants_inside(self._function, specs)
            variables = list(map(store.by_handle, function.captured_inputs))
            module = _lowered(function, specs, variables)
        given = [
            store.mesh.of_rows(tuple(spec.shape), axis or 0) if self._rows.are_in(spec) else ()
            for spec in specs[:of_batch]
        ]
        given += [()] * (len(specs) - of_batch)
        exact = not tf.config.experimental.tensor_float_32_execution_enabled()
        try:
            executable = store.mesh.compiled(module, given + [v.axes for v in variables], exact)
        except jax.errors.JaxRuntimeError as error:
            raise UsageError(
                f"--strategy=spmd: XLA cannot compile this model ({cause(error)}). {_ELSEWHERE}"
            ) from None
        written = [variables[n - len(specs)] for _, n in sorted(module.replaced.items())]
        return Built(module, executable, given, variables, written, module.outline)

    def _array(self, number: int, tensor: tf.Tensor, axes: Axes) -> jax.Array:
        """A window serves many calls, and is sent once."""
        if number not in self._latest or self._latest[number][0] is not tensor:
            value: Any = np.asarray(tensor)
            if axes and (whole := tuple(self._rows.whole(tensor).shape)) != value.shape:
                value = _SomeRows(value, whole, self._rows)
            self._latest[number] = tensor, self._store.mesh.put(value, axes)
        return self._latest[number][1]


class _SomeRows:
    """An array of which only this worker's rows can be sliced."""

    def __init__(self, values: np.ndarray, shape: tuple[int, ...], rows: Rows) -> None:
        self._values, self.shape = values, shape
        self._axis, self._first = rows.axis or 0, rows.own.start if rows.own else 0

    def __getitem__(self, index: Any) -> np.ndarray:
        wanted, moved = range(self.shape[self._axis])[index[self._axis]], list(index)
        moved[self._axis] = slice(wanted.start - self._first, wanted.stop - self._first)
        return self._values[tuple(moved)]


@contextlib.contextmanager
def _out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            f"Out of memory on the mesh ({cause(error)}). Give --remat or --grad_accum, or raise "
            "fsdp or model in --mesh. `audit` with the same flags says what a device needs."
        ) from None


def _flat(arguments: Any) -> list[Any]:
    return [each for each in tf.nest.flatten(arguments) if each is not None]


def _lowered(
    function: Any, specs: Sequence[tf.TensorSpec], variables: Sequence[MeshValue]
) -> Module:
    """TensorFlow asks the variables for their shapes, so it is given stand-ins for them."""

    with blanks.in_place_of_values():
        stand_ins = [tf.Variable(blanks.zeros(v.shape, v.dtype)) for v in variables]
    try:
        module = Module(
            variable_internals.stablehlo(function, specs, [v.handle for v in stand_ins])
        )
    except (ValueError, tf.errors.OpError) as error:
        raise UsageError(_in_words(error)) from None
    if module.has_open_sizes:
        _refuse(function, lambda node: node.op.startswith(_OPEN_SIZED), "has no fixed size")
        raise UsageError(f"--strategy=spmd: a tensor of this model has no fixed size. {_ELSEWHERE}")
    assert len(module.arguments) == len(specs) + len(variables)
    return module


def _refuse_host_work(function: Any) -> None:
    def is_of_host(node: Any) -> bool:
        types = (node.attr[name].type for name in node.attr if node.attr[name].HasField("type"))
        return tf.string.as_datatype_enum in types and node.op not in ("Const", "Placeholder")

    _refuse(
        function,
        lambda node: node.op.startswith("LookupTable") or is_of_host(node),
        "works on text",
    )


def _refuse(function: Any, is_guilty: Callable[[Any], bool], why: str) -> None:
    nodes = graph_nodes.of(function.graph)
    guilty = [node for node in nodes if is_guilty(node) and "assert" not in node.name.lower()]
    for node in sorted(guilty, key=lambda node: not scopes.origin(node.name).layer):
        raise UsageError(f"--strategy=spmd: {_named(node.op, node.name)} {why}. {_ELSEWHERE}")


def _named(kind: str, name: str) -> str:
    layer = scopes.origin(name).layer
    return f"the op {kind} in the layer {layer}" if layer else f"the op {kind}"


def _in_words(error: Exception) -> str:
    found = re.search(r"(?s)No registered '(\w+)' OpKernel.*?\{\{node (\S+?)\}\}", str(error))
    what = (
        f"lacks {_named(*found.groups())}"
        if found
        else f"cannot compile this model ({cause(error)})"
    )
    return f"--strategy=spmd: XLA {what}. {_ELSEWHERE}"
