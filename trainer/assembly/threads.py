"""Gives each CPU tower a core of its own, in a process that exists for one run."""

import os

import tensorflow as tf

from trainer.base import device_names, internals, stores
from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.devices import threads
from trainer.devices.layout import Layout
from trainer.run_folder import folder
from trainer.run_folder.checkpoints import Checkpoints

KEY = "intra_op_threads"  # of a start in run.json


def within_an_op() -> int:
    """0 stands for TensorFlow's own choice."""
    return tf.config.threading.get_intra_op_parallelism_threads()


def set_default(config: Config, layout: Layout) -> None:
    """It holds for the life of the process, so a program that calls `trainer.train` is spared."""
    is_chosen = config.intra_op_threads or config.inter_op_threads or within_an_op()
    if is_chosen or "TF_NUM_INTRAOP_THREADS" in os.environ or internals.runtime_started():
        return
    # A kernel's sums round by its threads, which a fixed order must not tie to the towers.
    if config.reduce == "ordered" or config.eager or _had_more(config):
        return
    on_cpu = [tower for tower in layout.towers if device_names.kind(tower) == "CPU"]
    if threads.by_default(len(on_cpu), threads.cores()) < threads.cores():
        tf.config.threading.set_intra_op_parallelism_threads(1)


def _had_more(config: Config) -> bool:
    """Whether a run is to be resumed whose ops had more threads, as it keeps their rounding."""
    if not (config.run_dir and Checkpoints(path := stores.local(config.run_dir)).steps()):
        return False
    try:
        return folder.read_description(path)["starts"][-1][KEY] != 1
    except UsageError:  # a damaged folder is reported when it is opened
        return False
