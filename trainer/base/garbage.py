"""Keeps Python's garbage collector from slowing the building of graphs."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def rarely_collected() -> Iterator[None]:
    """Tracing makes millions of objects, of which few are garbage, and each full collection walks
    through all of TensorFlow's modules."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 50_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
