"""The private parts of TensorFlow through which a variable's value can be kept elsewhere.

tests/spmd/test_store.py pins each one.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import resource_variable_ops


class Keeper(Protocol):
    """What has a variable's value while TensorFlow does not."""

    def fetch(self, alone: bool) -> None:
        """Gives it back. Unless it is needed `alone`, no other variable may leave for it."""

    def takes(self, value: Any) -> bool:
        """Whether it has taken this as the variable's new value."""


_KEEPERS = weakref.WeakValueDictionary[int, Any]()  # by the `id` of a handle, which each holds


class _Kept(resource_variable_ops.ResourceVariable):
    """Every op on a variable asks for its `_handle`, also those that C++ begins."""

    _keeper: Keeper

    @property
    def _handle(self) -> tf.Tensor:
        if tf.executing_eagerly():
            self._keeper.fetch(alone=True)
        return handle_of(self)

    @property
    def device(self) -> str:
        return handle_of(self).device

    def assign(self, value: Any, *arguments: Any, **options: Any) -> Any:
        if tf.executing_eagerly() and self._keeper.takes(value):
            return self
        return super().assign(value, *arguments, **options)


def keep(variable: tf.Variable, keeper: Keeper) -> None:
    """From now on, the keeper is asked before an op or a traced function uses the variable."""
    variable.__class__, variable._keeper = _Kept, keeper
    _KEEPERS[id(handle_of(variable))] = keeper
    _watch_calls(context.context())


def handle_of(variable: tf.Variable) -> tf.Tensor:
    """Without a word to its keeper."""
    return vars(variable).get("_handle")


def keeper_of(handle: tf.Tensor) -> Any:
    return _KEEPERS.get(id(handle))


@functools.cache
def _watch_calls(runtime: Any) -> None:
    stock = runtime.call_function

    def call(name: Any, tensors: Sequence[Any], outputs: int) -> Any:
        for keeper in filter(None, map(keeper_of, tensors)) if _KEEPERS else ():
            keeper.fetch(alone=False)
        return stock(name, tensors, outputs)

    runtime.call_function = call


def with_constants_inside(function: Any, specs: Sequence[tf.TensorSpec]) -> Any:
    """A concrete function of flat arguments, for XLA, that has captured only variables' handles."""

    def call(*arguments: tf.Tensor) -> list[tf.Tensor]:
        captured = [
            each if each.dtype == tf.resource else tf.constant(each.numpy())
            for each in function.captured_inputs
        ]
        results = function._call_flat(list(arguments), captured)
        return [each for each in tf.nest.flatten(results) if tf.is_tensor(each)]

    return tf.function(call, jit_compile=True, autograph=False).get_concrete_function(*specs)


def stablehlo(function: Any, specs: Sequence[tf.TensorSpec], handles: Sequence[tf.Tensor]) -> str:
    """Of a concrete function, with these handles in the place of those that it has captured."""
    return (
        context.context()
        .get_compiler_ir(
            device_name=tf.zeros(()).device,
            platform_name=None,
            function_name=function.name,
            flat_args=list(specs),
            captured_inputs=list(handles),
            stage="stablehlo",
        )
        .decode()
    )


def spec_of(handle: tf.Tensor) -> tf.TensorSpec:
    """That of the variable's value."""
    (found,) = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    return tf.TensorSpec(tf.TensorShape(found.shape), found.dtype)
