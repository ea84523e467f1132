"""Every function of TensorFlow's and Keras's that we stand in for, and the one way to do so.

A stand-in acts only in the context that asked for it. Other threads, such as a generator's, get the
library's own function meanwhile. tests/base/test_patches.py pins each entry.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.tensorflow import random as keras_random
from keras.src.backend.tensorflow import rnn as keras_rnn
from keras.src.backend.tensorflow.ops import image as keras_image
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.losses import loss as keras_loss
from keras.src.losses import losses as keras_losses
from keras.src.optimizers.base_optimizer import BaseOptimizer
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops import shuffle_op
from tensorflow.python.data.util import random_seed as data_seeds
from tensorflow.python.eager import record
from tensorflow.python.ops import custom_gradient, gen_math_ops, gen_nn_ops, resource_variable_ops
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for

_LOCK = threading.Lock()


class Patch:
    """A function or a method, in each of the places that have it."""

    def __init__(self, *places: tuple[Any, str]) -> None:
        self.places = places
        self._stand_ins = contextvars.ContextVar[tuple[Any, ...]]("stand_ins", default=())
        self._users, self._restore = 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def wrapped(self, stand_in: Callable[..., Any]) -> Iterator[None]:
        """Inside, a call goes to `stand_in`, with the function that it replaces put first."""
        with _LOCK:
            for owner, name in () if self._users else self.places:
                self._install(owner, name)
            self._users += 1
        token = self._stand_ins.set((*self._stand_ins.get(), stand_in))
        try:
            yield
        finally:
            self._stand_ins.reset(token)
            with _LOCK:
                self._users -= 1
                if not self._users:
                    self._restore.close()

    def replaced(self, stand_in: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """For a stand-in that has no use for the function that it replaces."""
        return self.wrapped(lambda _, /, *args, **kwargs: stand_in(*args, **kwargs))

    def _install(self, owner: Any, name: str) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return functools.reduce(_around, self._stand_ins.get(), stock)(*args, **kwargs)

        if name in vars(owner):
            self._restore.callback(setattr, owner, name, stock)
        else:  # it is inherited
            self._restore.callback(delattr, owner, name)
        setattr(owner, name, dispatch)


def _around(inner: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(stand_in, inner)


def _each(owner: Any, names: str, prefix: str = "") -> dict[str, Patch]:
    return {name: Patch((owner, prefix + name)) for name in names.split()}


# Random numbers
KERAS_RANDOM = _each(
    keras_random,
    "beta binomial categorical dropout gamma normal randint shuffle truncated_normal uniform",
)
NEXT_SEED = Patch((keras.random.SeedGenerator, "next"))
JAX_SEED = Patch((keras.layers.JaxLayer, "_get_call_seed"))
ELASTIC_TRANSFORM = Patch((keras_image, "elastic_transform"))
STATELESS_NORMAL = Patch((tf.random, "stateless_normal"))
VECTORIZED_MAP = Patch((parallel_for, "_pfor_impl"))
CREATE_OP = Patch((tf.Graph, "_create_op_internal"))
STAGE_SEEDS = Patch((data_seeds, "get_seed"))
SHUFFLE = Patch((shuffle_op, "_shuffle"))

# Weights that are tensors
CUSTOM_GRADIENT = Patch(
    (custom_gradient, "_graph_mode_decorator"), (custom_gradient, "_eager_mode_decorator")
)
TAPE = _each(tf.GradientTape, "__init__ __enter__ _push_tape _pop_tape watch gradient jacobian")
EMBEDDING = _each(keras.layers.Embedding, "call quantized_call")
RECORD_OPERATION = Patch((record, "record_operation"))
EAGER_FAST_PATH = Patch((pywrap_tfe, "TFE_Py_FastPathExecute"))

# Optimizers in a model's own `train_step`
OPTIMIZER_APPLY = Patch(
    (BaseOptimizer, "apply"),
    (keras.optimizers.LossScaleOptimizer, "apply"),
    (keras.optimizers.MultiOptimizer, "apply"),
)
ON_TF_VARIABLES = _each(
    TFOptimizer,
    "assign assign_add assign_sub _apply_weight_decay _backend_update_step _var_key "
    "_backend_increment_gradient_accumulators _overwrite_model_variables_with_average_value",
)
KERAS_COND = Patch((backend.ops, "cond"), (backend.ops.core, "cond"))
VARIABLE_ASSIGN = Patch((backend.Variable, "_direct_assign"))
FIT = Patch((keras.Model, "fit"))  # beneath that of a KerasHub task

# Losses and metrics
ADD_LOSS = Patch((keras.Layer, "add_loss"))
CLEAR_LOSSES = Patch((keras.Layer, "_clear_losses"))
LOSS_REDUCTION = Patch(
    (keras_loss, "reduce_weighted_values"), (keras_losses, "reduce_weighted_values")
)
SPARSE_CROSS_ENTROPY = Patch((tf.nn, "sparse_softmax_cross_entropy_with_logits"))
CTC_LOSS = Patch((tf.nn, "ctc_loss"))
METRIC_VARIABLE = Patch((keras.metrics.Metric, "add_variable"))
R2_RESULT = Patch((keras.metrics.R2Score, "result"))
SUMMARY = Patch((tf.summary, "write"), (tf.compat.v2.summary, "write"))

# Kernels
BATCH_NORM = Patch((keras.layers.BatchNormalization, "call"))
BATCH_PRODUCT = Patch((gen_math_ops, "batch_mat_mul_v2"))
BIAS_GRADIENT = Patch((gen_nn_ops, "bias_add_grad"))
CONVOLUTION = Patch((keras.layers.Conv2D, "convolution_op"))
DENSE = Patch((keras.layers.Dense, "call"))
DOT_PRODUCT_ATTENTION = Patch((backend.ops.nn, "dot_product_attention"))
GELU = Patch((tf.nn, "gelu"))
MAX_POOL = Patch((gen_nn_ops, "max_pool"), (gen_nn_ops, "max_pool3d"))
RNN_SEES_GPU = Patch((keras_rnn, "_is_gpu_available"))
TENSORDOT = Patch((tf, "tensordot"))
SCATTER = _each(resource_variable_ops.BaseResourceVariable, "add sub update", "scatter_")
