"""Runs an exported step on JAX's XLA client. JAX traces nothing: it compiles TensorFlow's text."""

from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import xla_client

from . import stablehlo
from .bundle import FED, Bundle, Program, Weights

jax.config.update("jax_enable_x64", True)  # the counters are int64, and the schedule is float64


def compiled(text: str, device: Any) -> Any:
    with mlir.make_ir_context():
        return device.client.compile_and_load(
            ir.Module.parse(text),
            executable_devices=xla_client.DeviceList((device,)),
            compile_options=backend.get_compile_options(1, 1, [[device.id]]),
        )


def execute(executable: Any, arguments: list[jax.Array]) -> list[jax.Array]:
    outputs = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    return [output for (output,) in outputs]


class JaxStep:
    def __init__(self, bundle: Bundle, program: Program, device: Any, exact: bool) -> None:
        self._bundle, self._program, self._device = bundle, program, device
        self._executable = compiled(stablehlo.for_jax(program.text, exact), device)
        window_tensors = len(stablehlo.arguments(program.text)) - len(program.state)
        self._replaced = [number - window_tensors for number in stablehlo.replaced(program.text)]
        self._state = self._put(program.state)
        starts = [] if program.input == FED else range(0, len(bundle.ids), program.window_steps)
        self._resident = {first: self._window(first) for first in starts}

    def reset(self) -> None:
        for place in self._replaced:
            # A CPU device would share the bundle's memory, and the step writes in place.
            self._state[place] = self._put(self._program.state[place].copy())
        jax.block_until_ready(self._state)

    def run(self, steps: int) -> None:
        """Dispatch does not wait, so the host prepares a fed window during the steps before it."""
        length, state = self._program.window_steps, self._state
        for first in range(0, steps, length):
            window = self._resident.get(first) or self._window(first)
            for _ in range(min(length, steps - first)):
                outputs = execute(self._executable, window + state)
                for place, output in zip(self._replaced, outputs, strict=True):
                    state[place] = output
        jax.block_until_ready(state)

    def weights(self) -> Weights:
        return {path: np.array(self._state[place]) for path, place in self._program.weights.items()}

    def _window(self, first: int) -> list[jax.Array]:
        bundle = self._bundle
        steps = np.minimum(first + np.arange(self._program.window_steps), len(bundle.ids) - 1)
        ids, epochs = bundle.ids[steps], bundle.epochs[steps]
        fed = self._program.input == FED
        examples = bundle.examples(ids) if fed else []
        return self._put([np.array(first, np.int64), *examples, ids, epochs])

    def _put(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self._device)
