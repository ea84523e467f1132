"""Work that TensorFlow and Python do for each test, and that no test looks at."""

import copy
import functools
import gc

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils, op_def_library, ops, tensor_util
from tensorflow.python.util.object_identity import ObjectIdentitySet

from trainer.base import garbage


def take():
    """Call it once a process has its imports."""
    gc.freeze()  # or every full collection walks through all of TensorFlow's modules
    # A traced op's Python stack shows only in the text of its error.
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
    _trace_the_same_ops_faster()


def _trace_the_same_ops_faster():
    """Each gives TensorFlow's own result, without its work for the rare case."""
    check = op_def_library._SatisfiesTypeConstraint  # It words its error before it checks.
    resources = auto_control_deps_utils.get_read_write_resource_inputs  # It raises and catches.
    make, made = tensor_util.make_tensor_proto, {}

    def check_type(dtype, attr_def, param_name):
        if getattr(dtype, "as_datatype_enum", dtype) not in attr_def.allowed_values.list.type:
            check(dtype, attr_def, param_name)

    def resources_of(op):
        if any(each.dtype == tf.resource for each in op.inputs):
            return resources(op)
        return ObjectIdentitySet(), ObjectIdentitySet()

    def proto_of(values, *more, **options):
        parts = values if type(values) in (list, tuple) and len(values) < 9 else [values]
        if any(type(part) not in (int, float, bool) for part in parts):
            return make(values, *more, **options)
        if (key := repr((values, more, options))) not in made:
            made[key] = make(values, *more, **options)
        return copy.copy(made[key])

    op_def_library._SatisfiesTypeConstraint = check_type
    auto_control_deps_utils.get_read_write_resource_inputs = resources_of
    tensor_util.make_tensor_proto = proto_of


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
