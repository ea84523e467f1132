"""What NVIDIA's management library says of the cards that TensorFlow can see, where it answers."""

import functools
from typing import Any, NamedTuple

from trainer.devices import driver


class Card(NamedTuple):
    total_mb: int
    free_mb: int
    utilization: int | None  # percent


def card(ordinal: int) -> Card | None:
    """The GPU with this CUDA ordinal. None with no `gpu` extra, no driver or no such card."""
    nvml = _library()
    # NVML counts all cards in the order of the bus; CUDA counts the visible ones, fastest first.
    if nvml is None or (uuid := driver.uuid(ordinal)) is None:
        return None
    try:
        try:
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except nvml.NVMLError:
            handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError:
        return None
    try:
        utilization = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
    except nvml.NVMLError:  # a MIG slice has none
        utilization = None
    return Card(memory.total >> 20, memory.free >> 20, utilization)


@functools.cache
def _library() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
