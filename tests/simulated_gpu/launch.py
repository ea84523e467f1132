"""Builds the simulator on demand, and gives the environment in which a process has it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parent.parent
_COMPILER = "g++"
# The definitions are those that TensorFlow's own libraries were built with.
_OPTIONS = (
    *("-std=c++17", "-O0", "-w", "-shared", "-fPIC"),
    *("-DNDEBUG", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64"),
)


def why_unavailable() -> str | None:
    if sys.platform != "linux":
        return "simulated GPUs need Linux"
    return None if shutil.which(_COMPILER) else f"simulated GPUs need {_COMPILER}"


def environment(cards: int, megabytes: int = 16384) -> dict[str, str]:
    """The variables that give a new Python process this many cards of this size."""
    paths = [str(_HERE / "startup"), str(_ROOT), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TF_CPP_MIN_LOG_LEVEL": "3",  # or it logs an error each time that it asks CUDA about a card
        "SIMULATED_GPUS": str(cards),
        "SIMULATED_GPU_MB": str(megabytes),
        "SIMULATED_GPU_LIBRARY": str(library()),
    }


def library() -> Path:
    """It is compiled once for each state of the sources and version of TensorFlow."""
    digest = hashlib.sha256(repr((_OPTIONS, importlib.metadata.version("tensorflow"))).encode())
    for source in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cc")]):
        digest.update(source.read_bytes())
    path = _ROOT / "build" / "simulated_gpu" / f"{digest.hexdigest()[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _compile(path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def _compile(output: Path) -> None:
    spec = importlib.util.find_spec("tensorflow")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    subprocess.run(
        [
            *(_COMPILER, *_OPTIONS, f"-I{package / 'include'}", _HERE / "library.cc"),
            *("-o", output, f"-L{package}"),
            *("-l:libtensorflow_framework.so.2", "-l:libtensorflow_cc.so.2"),
        ],
        check=True,
    )
