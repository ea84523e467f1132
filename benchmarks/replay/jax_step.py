"""Runs an exported step on one of JAX's devices, as `--strategy=spmd` does."""

from typing import Any

import jax
import numpy as np

from trainer.spmd.mesh import Mesh
from trainer.spmd.stablehlo import Module

from .bundle import FED, Bundle, Program, Weights


class JaxStep:
    def __init__(self, bundle: Bundle, program: Program, device: Any, exact: bool) -> None:
        self._bundle, self._program, self._mesh = bundle, program, Mesh([device], {})
        module = Module(program.text)
        self.executable = self._mesh.compiled(module, [()] * len(module.arguments), exact)
        window_tensors = len(module.arguments) - len(program.state)
        self._replaced = [number - window_tensors for _, number in sorted(module.replaced.items())]
        self._state = self._put(program.state)
        starts = [] if program.input == FED else range(0, len(bundle.ids), program.window_steps)
        self._resident = {first: self._window(first) for first in starts}

    def reset(self) -> None:
        for place in self._replaced:
            self._state[place] = self._mesh.put(self._program.state[place], ())
        jax.block_until_ready(self._state)

    def run(self, steps: int) -> None:
        """Dispatch does not wait, so the host prepares a fed window during the steps before it."""
        length, state = self._program.window_steps, self._state
        for first in range(0, steps, length):
            window = self._resident.get(first) or self._window(first)
            for _ in range(min(length, steps - first)):
                outputs = self._mesh.run(self.executable, window + state)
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

    def _put(self, arrays: Any) -> list[jax.Array]:
        return [self._mesh.put(array, ()) for array in arrays]
