"""The private parts of TensorFlow through which XLA's programs and card descriptions are read.

tests/base/test_xla_internals.py and the tests of `audit --card` pin each one.
"""

import ctypes
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager import context

FRAMEWORK_LIBRARY = "libtensorflow_framework.so.2"


class _EmbeddedFile(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("digest", ctypes.c_char * 16),
    )


def card_descriptions() -> dict[str, str]:
    """XLA's description of each card as a text proto, by a name such as `h100_sxm`.

    Only the builds for CUDA have them.
    """
    if not tf.test.is_built_with_cuda():
        return {}
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), FRAMEWORK_LIBRARY)))
    files = library._ZN3xla3gpu22embed_gpu_specs_createEv
    files.restype = ctypes.POINTER(_EmbeddedFile)
    return {
        Path(file.name.decode()).stem: ctypes.string_at(file.data, file.size).decode()
        for file in files()[: library._ZN3xla3gpu20embed_gpu_specs_sizeEv()]
    }


def lowered(function: Any, arguments: Sequence[tf.Tensor | tf.TensorSpec], device: str) -> bytes:
    """The `HloModuleProto` of a traced function's `FunctionDef`. A variable is given as its handle.

    TensorFlow takes handles only after all the specs, so it is given a copy with that order.
    """
    order = sorted(range(len(arguments)), key=lambda index: tf.is_tensor(arguments[index]))
    ordered, own = [arguments[index] for index in order], context.context()
    copy = type(function)()
    copy.CopyFrom(function)
    copy.signature.name += "_to_lower"
    copy.signature.ClearField("input_arg")
    copy.signature.input_arg.extend(function.signature.input_arg[index] for index in order)
    copy.ClearField("arg_attr")
    copy.attr.pop("_input_shapes", None)
    name = tf.DeviceSpec.from_string(device).replace(job="localhost", replica=0, task=0)
    own.add_function_def(copy)
    try:
        return own.get_compiler_ir(
            device_name=name.to_string(),
            platform_name=None,
            function_name=copy.signature.name,
            flat_args=[each for each in ordered if not tf.is_tensor(each)],
            captured_inputs=[each for each in ordered if tf.is_tensor(each)],
            stage="hlo_serialized",
        )
    finally:
        own.remove_function(copy.signature.name)


def parse_module(raw: bytes) -> Any:
    return hlo_pb2.HloModuleProto.FromString(raw)


def backend_config(instruction: Any, module: Any) -> bytes:
    """An instruction's settings as JSON, which a module may keep in a table of its own."""
    if not instruction.HasField("backend_config_payload"):
        return instruction.backend_config
    payload = instruction.backend_config_payload
    return module.payloads[payload.id] if payload.HasField("id") else payload.value


def type_name(shape: Any) -> str:
    """Of a `ShapeProto`'s elements, such as `BF16`."""
    return xla_data_pb2.PrimitiveType.Name(shape.element_type)


def bytes_of(shape: Any) -> int:
    """Of a `ShapeProto`, which may be a tuple."""
    if shape.tuple_shapes:
        return sum(map(bytes_of, shape.tuple_shapes))
    bits = re.search(r"\d+", type_name(shape))
    return math.prod(shape.dimensions) * (int(bits[0]) if bits else 8) // 8


def behind_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """The same values, which XLA's optimiser cannot tell to be the same."""
    return xla.optimization_barrier(*tensors)


def marked(tensor: tf.Tensor, target: str) -> tf.Tensor:
    """The same value, through a custom call that is to be replaced before the program runs."""
    return xla.custom_call_v2(target, [tensor], [tf.TensorSpec(tensor.shape, tensor.dtype)])[0]


def call_for_cuda(
    module: str, operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Calls a StableHLO module. It runs only on a GPU, and may be lowered on any device."""
    return xla.call_module(
        operands,
        version=9,
        module=module,
        platforms=["CUDA"],
        Tout=[each.dtype for each in results],
        Sout=[each.shape for each in results],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
