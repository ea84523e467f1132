"""Keeps the garbage of building graphs from costing time or memory."""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_FRAME_WORDS = 1 << 16  # CPython then maps a block of twice this size, and the rest is free


def kept_cheap(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that traces, which makes millions of objects at the end of deep calls.

    Few of them are garbage, and each full collection walks through all of TensorFlow's modules, so
    collections become rare. And CPython keeps frames in blocks of 16 kB, which it maps and unmaps
    whenever a call crosses their edge. One outsize frame gets a block that holds all deeper ones.
    """

    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        before = gc.get_threshold()
        gc.set_threshold(before[0] and max(before[0], 50_000), *before[1:])
        try:
            return function(*arguments, **named)
        finally:
            gc.set_threshold(*before)

    call.__code__ = call.__code__.replace(co_stacksize=_FRAME_WORDS)
    return functools.wraps(function)(call)


def give_back() -> None:
    """Has glibc return freed memory to the system, of which compiling leaves hundreds of MB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
