"""Loads TensorFlow without its start-up noise."""

import contextlib
import os
import sys
from collections.abc import Iterator


def load_tensorflow(verbose: bool = False) -> None:
    """Imports TensorFlow and lists the physical devices. The runtime is left unstarted."""
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if verbose:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
    # Level 2 keeps errors: cuDNN and CUDA give their causes only in the log, not in the exception.
    verbose = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2") == "0"
    if not verbose:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # The first lines are written before the log level is read, so only the descriptor stops them.
    with contextlib.nullcontext() if verbose else no_stderr():
        import tensorflow as tf

        tf.config.list_physical_devices()
    if not verbose:
        tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def no_stderr() -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
