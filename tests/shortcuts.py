"""Work that TensorFlow and Python do for each test, and that no test looks at."""

import functools
import gc

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from trainer.base import garbage


def take():
    """Call it once a process has its imports."""
    gc.freeze()  # or every full collection walks through all of TensorFlow's modules
    # A traced op's Python stack shows only in the text of its error.
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)


def run_eager_ops_directly():
    """On CPUs. TensorFlow would wrap each in a function, and do so anew after every new seed."""
    new = pywrap_tfe.TFE_NewContext

    def direct(options):
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(made := new(options), False)
        return made

    pywrap_tfe.TFE_NewContext = direct


def optimize_graphs_once():
    """Grappler runs its passes in one round in place of two, and plans no swapping of memory."""
    config = context.context()._config = tf.compat.v1.ConfigProto()
    passes = config.graph_options.rewrite_options
    passes.meta_optimizer_iterations, passes.memory_optimization = passes.ONE, passes.NO_MEM_OPT


@garbage.kept_cheap
def call(function, *arguments):
    return function(*arguments)
