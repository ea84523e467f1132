"""Places a step by TensorFlow's rules and its kernel registry, with no device to try it on."""

import collections

import tensorflow as tf

from trainer.audit import kernels
from trainer.audit.ops import ARGUMENT, CALLBACKS, Crossing, Op, Placement, Tensor
from trainer.audit.program import Program
from trainer.audit.variables import Variables
from trainer.base.device_names import HOST


def place(program: Program, variables: Variables) -> Placement:
    devices: dict[Op, str] = {}
    for op in program.traced:
        if op.type == ARGUMENT:
            variable = variables.of(op)
            on_host = variable and not kernels.gpu_holds_variable(variable.spec.dtype)
            devices[op] = HOST if on_host and is_gpu(op.asked) else op.asked
        else:
            devices[op] = _device(op, devices)

    crossings = {}
    for op in program.ops:
        for position, tensor in enumerate([] if op.folded else op.inputs):
            if tensor.op.folded or tensor.spec.dtype == tf.resource:
                continue
            source, destination = held_on(tensor, devices), devices[op]
            if position in _host_memory(op, destination).inputs or _is_text(tensor, destination):
                destination = HOST
            if source != destination:  # a device receives a tensor once, however many ops take it
                crossings[tensor, destination] = Crossing(
                    source, destination, tensor.op.name, tensor.spec, tensor
                )
    counts = collections.Counter(devices[op] for op in program.ops if op.computes)
    return Placement(devices, list(crossings.values()), dict(counts))


def held_on(tensor: Tensor, devices: dict[Op, str]) -> str:
    """The memory that holds a tensor, which for some GPU kernels is the host's."""
    device = devices[tensor.op]
    on_host = tensor.port in _host_memory(tensor.op, device).outputs or _is_text(tensor, device)
    return HOST if on_host else device


def is_gpu(device: str) -> bool:
    return device.startswith("GPU")


def _device(op: Op, devices: dict[Op, str]) -> str:
    if op.compiled_for or op.folded:
        return op.compiled_for or op.asked
    device = op.asked
    if beside := op.handle() or op.colocated:
        device = devices[beside]
    if is_gpu(device) and (op.type in CALLBACKS or not kernels.runs_on(op, "GPU")):
        return HOST
    return device


def _host_memory(op: Op, device: str) -> kernels.HostMemory:
    has_kernel = is_gpu(device) and not op.compiled_for
    return kernels.host_memory(op) if has_kernel else kernels.HostMemory()


def _is_text(tensor: Tensor, device: str) -> bool:
    return tensor.spec.dtype == tf.string and is_gpu(device)
