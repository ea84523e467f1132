"""What the NVIDIA driver and the installed CUDA packages say, without TensorFlow's help."""

import ctypes
import importlib.metadata
import re
import uuid as uuids
from typing import NamedTuple


class Driver(NamedTuple):
    cuda: str  # the newest CUDA that it supports
    cards: int
    error: str | None  # CUDA's name for why it did not start


def driver() -> Driver | None:
    """None if its library cannot be loaded. It takes no GPU memory."""
    if (library := _library()) is None:
        return None
    version, cards, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    library.cuDriverGetVersion(ctypes.byref(version))
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(cards))
    if status:
        library.cuGetErrorName(status, ctypes.byref(name))
    error = (name.value or b"").decode() or (f"error {status}" if status else None)
    return Driver(f"{version.value // 1000}.{version.value % 1000 // 10}", cards.value, error)


def cards() -> int:
    """Those that it lists, whether or not TensorFlow has the libraries to use them."""
    found = driver()
    return found.cards if found else 0


def uuid(ordinal: int, of_slice: bool = True) -> str | None:
    """Of the device with this CUDA ordinal, or, unless `of_slice`, of a MIG slice's whole card."""
    if (library := _library()) is None:
        return None
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    read = library.cuDeviceGetUuid
    if of_slice:
        read = getattr(library, "cuDeviceGetUuid_v2", read)  # which an old driver lacks
    if library.cuInit(0) or library.cuDeviceGet(ctypes.byref(device), ordinal) or read(raw, device):
        return None
    return str(uuids.UUID(bytes=raw.raw))


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


class Package(NamedTuple):
    least: str  # the oldest version that TensorFlow takes
    installed: str | None


def cuda_packages() -> dict[str, Package]:
    """Those of `tensorflow[and-cuda]`. Empty where TensorFlow did not come from pip."""
    try:
        requirements = importlib.metadata.requires("tensorflow") or []
    except importlib.metadata.PackageNotFoundError:
        return {}
    pattern = re.compile(r"(nvidia-[\w-]+).*>=([\d.]+).*and-cuda")
    matches = filter(None, map(pattern.match, requirements))
    return {match[1]: Package(match[2], _installed(match[1])) for match in matches}


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
