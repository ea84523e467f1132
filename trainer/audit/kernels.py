"""What TensorFlow's kernel registry says of an op. It knows the GPU's kernels with no GPU."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.audit.ops import Op
from trainer.base import internals

Types = tuple[tuple[str, tuple[int, ...]], ...]  # each type attribute of an op, with its values


class HostMemory(NamedTuple):
    """The inputs and outputs, by position, that a GPU kernel keeps on the host."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()


def knows_gpus() -> bool:
    return _find("MatMul", "GPU", (("T", (tf.float32.as_datatype_enum,)),)) is not None


def runs_on(op: Op, kind: str) -> bool:
    """`kind` is CPU or GPU."""
    return op.node is None or _find(op.type, kind, _types(op.node)) is not None


def compiles_for(op: Op, kind: str) -> bool:
    _register_xla_kernels()
    return _find(op.type, f"XLA_{kind}_JIT", _types(op.node)) is not None


def gpu_holds_variable(dtype: tf.DType) -> bool:
    return _find("VarHandleOp", "GPU", (("dtype", (dtype.as_datatype_enum,)),)) is not None


def lacking(op: Op, kind: str) -> str:
    """Words for the kernel that is missing: of the whole op, or of these types."""
    if not _registered(op.type, kind):
        return f"{op.type} has no {kind} kernel"
    names = dict.fromkeys(tf.as_dtype(t).name for _, types in _types(op.node) for t in types)
    return f"{op.type} has no {kind} kernel for {' with '.join(names)}"


def other_types(op: Op, kind: str) -> list[str]:
    """The common types for which the op has a kernel, if its first type is what is in the way."""
    types = _types(op.node)
    return [
        dtype.name
        for dtype in (tf.float32, tf.float16, tf.bfloat16, tf.int64)
        if types and _find(op.type, kind, ((types[0][0], (dtype.as_datatype_enum,)), *types[1:]))
    ]


def host_memory(op: Op) -> HostMemory:
    """For an op that is on a GPU and not compiled."""
    if op.node is None:  # arguments and loop variables: TensorFlow keeps these types on the host
        kept = frozenset(i for i, s in enumerate(op.outputs) if s.dtype in (tf.int32, tf.string))
        return HostMemory(frozenset(range(len(op.inputs)) if kept else ()), kept)
    kernel = _find(op.type, "GPU", _types(op.node))
    if kernel is None or not kernel.host_memory_arg:
        return HostMemory()

    def positions(arguments: Any) -> frozenset[int]:
        names = [argument.name for argument in arguments for _ in dtypes_of(argument, op.node)]
        return frozenset(i for i, name in enumerate(names) if name in kernel.host_memory_arg)

    signature = definition(op.type)
    return HostMemory(positions(signature.input_arg), positions(signature.output_arg))


@functools.cache
def definition(op_type: str) -> Any:
    """The op's `OpDef`."""
    return tf.Graph().op_def_for_type(op_type)


def dtypes_of(argument: Any, node: Any) -> list[int]:
    """The type of each tensor that one argument of an op's definition stands for."""
    if argument.type_list_attr:
        return list(node.attr[argument.type_list_attr].list.type)
    dtype = node.attr[argument.type_attr].type if argument.type_attr else argument.type
    return [dtype] * (node.attr[argument.number_attr].i if argument.number_attr else 1)


def _types(node: Any) -> Types:
    return tuple(
        (name, tuple(node.attr[name].list.type) if listed else (node.attr[name].type,))
        for name, listed in _type_attributes(node.op)
    )


@functools.cache
def _type_attributes(op_type: str) -> list[tuple[str, bool]]:
    attributes = definition(op_type).attr
    return [(a.name, a.type != "type") for a in attributes if a.type in ("type", "list(type)")]


@functools.cache
def _find(op_type: str, device: str, types: Types) -> Any:
    values = dict(types)
    for kernel in _registered(op_type, device):
        if all(
            dtype in constraint.allowed_values.list.type
            for constraint in kernel.constraint
            for dtype in values.get(constraint.name, ())
        ):
            return kernel
    return None


@functools.cache
def _registered(op_type: str, device: str) -> list[Any]:
    """In TensorFlow's order of choice: the device's own kernels, then those for any device."""
    serving = (device,) if device.startswith("XLA") else (device, "DEFAULT")
    found = internals.registered_kernels(op_type)
    found = [kernel for kernel in found if kernel.device_type in serving and not kernel.label]
    return sorted(found, key=lambda kernel: (kernel.device_type == "DEFAULT", -kernel.priority))


@functools.cache
def _register_xla_kernels() -> None:
    """XLA enters its kernels in the registry when it first compiles."""
    function = tf.function(lambda x: -x, jit_compile=True, autograph=False)
    function.experimental_get_compiler_ir(tf.ones(()))("hlo")
