"""Peak memory and GPU utilisation, for the records."""

import contextlib
import re
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from trainer.base import device_names
from trainer.devices import cards


def usage(devices: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {"peak_memory_mb": round(peak_host_bytes() / 1e6, 1)}
    if gpus := sorted({device for device in devices if device_names.kind(device) == "GPU"}):
        peaks = {gpu: tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in gpus}
        found["gpu_peak_memory_mb"] = {gpu: round(peak / 1e6, 1) for gpu, peak in peaks.items()}
        busy = {gpu: card.utilization for gpu in gpus if (card := cards.behind(gpu))}
        if any(percent is not None for percent in busy.values()):
            found["gpu_utilization"] = busy
    return found


def peak_host_bytes() -> int:
    # On Linux, getrusage counts the peak of the process that started this one too.
    with contextlib.suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
