"""Builds compile_for_card.cc on first use, and runs it."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import console, xla_internals
from trainer.devices.card_specs import CardSpec
from trainer.input.sources import cache

_SOURCE = Path(__file__).with_name("compile_for_card.cc")
_CXX = "g++"
_HEADERS = ("external/highwayhash", "external/farmhash_archive/src")


class Unavailable(Exception):
    """There is no way to compile here. The message says what to install."""


class CompileError(Exception):
    """XLA could not compile a program. The message is XLA's."""


class Optimized(NamedTuple):
    module: Any  # the scheduled `HloModuleProto`
    scratch_bytes: int  # all that it needs beside its arguments and results
    costs: dict[str, tuple[float, float]]  # each instruction's FLOPs and bytes; negative if unknown


def compiled(program: bytes, card: CardSpec) -> Optimized:
    """`program` is an `HloModuleProto`. It runs in a process of its own, as XLA may abort."""
    flags = f"--xla_gpu_cuda_data_dir={_cuda_folder()} {os.environ.get('XLA_FLAGS', '')}"
    environment = os.environ | {"XLA_FLAGS": flags.strip(), "TF_CPP_MIN_LOG_LEVEL": "2"}
    with tempfile.TemporaryDirectory() as folder:
        given, described, made = (Path(folder, name) for name in ("program", "card", "optimized"))
        given.write_bytes(program)
        described.write_text(card.description)
        command = [executable(), given, described, made]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise CompileError(_first_error(done))
        scratch, *lines = map(str.split, done.stdout.splitlines())
        costs = {name: (float(flops), float(size)) for name, flops, size in lines}
        return Optimized(xla_internals.parse_module(made.read_bytes()), int(scratch[0]), costs)


@functools.cache
def executable() -> Path:
    """It is kept in the cache, for each state of the source and installation of TensorFlow."""
    _cuda_folder()
    options = tf.__version__, tf.sysconfig.get_lib()
    return cache.cached("gpu-compiler", [_SOURCE], options, _build)[0] / _SOURCE.stem


def _build(folder: Path) -> dict[str, Any]:
    if not shutil.which(_CXX):
        raise Unavailable(f"it needs a C++ compiler. Install {_CXX}, as by `apt install {_CXX}`")
    console.note("Building a driver for XLA's GPU compiler. That takes a minute, once.")
    library, include = tf.sysconfig.get_lib(), Path(tf.sysconfig.get_include())
    command = [
        *(_CXX, "-O0", "-w", "-DNDEBUG", *tf.sysconfig.get_compile_flags()),
        *(f"-I{include / each}" for each in _HEADERS),
        *(str(_SOURCE), "-o", str(folder / _SOURCE.stem)),
        *(f"-L{library}", f"-l:{xla_internals.FRAMEWORK_LIBRARY}", f"-Wl,-rpath,{library}"),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(
            f"{_CXX} could not build its driver, which needs C++17 ({_first_error(done)})"
        )
    return {}


def _cuda_folder() -> Path:
    """That of ptxas and libdevice: the package that TensorFlow's CUDA extra has, or a toolkit."""
    packages = importlib.util.find_spec("nvidia")
    roots = packages.submodule_search_locations or [] if packages else []
    folders = [Path(root, "cuda_nvcc") for root in roots]
    for folder in (*folders, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))):
        if (folder / "bin" / "ptxas").exists():
            return folder
    raise Unavailable("it needs CUDA's ptxas. Run `pip install nvidia-cuda-nvcc-cu12`")


def _first_error(done: subprocess.CompletedProcess[str]) -> str:
    telling = [line for line in done.stderr.splitlines() if re.search(r"(?i)\berror\b", line)]
    first = telling[0] if telling else f"it ended with code {done.returncode}"
    return first.rpartition("Reason: ")[2].removeprefix("error: ")[:400]
