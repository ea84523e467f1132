"""Which mixed precisions a device has the hardware for. It starts no runtime."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from trainer.base import device_names
from trainer.base.errors import RunError
from trainer.devices import cards
from trainer.devices.layout import Layout

BFLOAT16, FLOAT16 = "mixed_bfloat16", "mixed_float16"
# The compute capability from which a card's tensor cores take each type.
_FIRST_CARDS = {BFLOAT16: (8, 0), FLOAT16: (7, 0)}
_CPU_FEATURES = {
    BFLOAT16: {"avx512_bf16", "amx_bf16", "bf16"},
    FLOAT16: {"avx512_fp16", "amx_fp16", "asimdhp"},
}
# The values of ONEDNN_MAX_CPU_ISA that keep oneDNN from AVX-512's half-precision instructions.
_LOW_LIMITS = {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE"}
_LOW_LIMITS |= {"AVX512_CORE_VNNI"}


def faster_on(device: str, layout: Layout) -> list[str]:
    """The mixed precisions that are faster than float32 on a device of the layout, best first."""
    if device_names.kind(layout.stands_for.get(device, device)) == "CPU":
        # Of all that CPUs offer, TensorFlow's kernels gain from x86's bfloat16 alone.
        has_it = "avx512_bf16" in (cpu_features() or ()) and not is_emulated_on_cpu(BFLOAT16)
        return [BFLOAT16] * has_it
    return faster_with(cards.capability(device, layout))


def faster_with(capability: tuple[int, ...]) -> list[str]:
    return [name for name, first in _FIRST_CARDS.items() if capability >= first]


def is_emulated_on_cpu(precision: str) -> bool:
    """True only where Linux, or a setting of oneDNN, says that it would be."""
    if precision not in _CPU_FEATURES:
        return False
    _, limit = _limit()
    is_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    features = cpu_features()
    lacks = features is not None and not features & _CPU_FEATURES[precision]
    return lacks or is_off or limit.upper() in _LOW_LIMITS


@contextlib.contextmanager
def limit_explained(precision: str) -> Iterator[None]:
    """TensorFlow gives oneDNN every type that the CPU has, even one that a limit rules out."""
    try:
        yield
    except tf.errors.AbortedError as error:
        variable, limit = _limit()
        if not (limit and precision in _CPU_FEATURES and "primitive descriptor" in error.message):
            raise
        raise RunError(
            f"oneDNN has no {precision} kernel for an op of this model under {variable}={limit}. "
            f"Unset {variable}, or start a new run with --precision=float32."
        ) from error


def _limit() -> tuple[str, str]:
    """The variable that limits oneDNN's instructions, and its value, which is empty if unset."""
    name = "ONEDNN_MAX_CPU_ISA" if os.environ.get("ONEDNN_MAX_CPU_ISA") else "DNNL_MAX_CPU_ISA"
    return name, os.environ.get(name, "")


def cpu_features() -> frozenset[str] | None:
    """The words of /proc/cpuinfo, or None where there is no such file."""
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return None
