"""The CIFAR network, augmentation and update in PyTorch, written for speed.

It is channels-last, with cuDNN's autotuner, multi-tensor updates and no host transfer. The images
are padded, centred and cast once. The step's number lives on the device, so that a CUDA graph can
hold the whole step.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from .bundle import Bundle, Weights
from .torch_step import TorchStep

torch.backends.cudnn.benchmark = True


class CifarStep(TorchStep):
    def __init__(
        self, bundle: Bundle, device: str, dtype: str, compile_mode: str | None, graph: bool
    ) -> None:
        """`dtype` is that of the arithmetic. Under bfloat16 the weights stay in float32."""
        self._recipe = recipe = bundle.recipe
        self._device, self._dtype = torch.device(device), getattr(torch, dtype)
        wide = torch.promote_types(self._dtype, torch.float32)

        def put(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=self._device)

        self._first = {path: _from_keras(put(v).to(wide)) for path, v in bundle.first.items()}
        self._weights = {path: value.clone() for path, value in self._first.items()}
        self._trained = [path for group in recipe["groups"] for path in group["paths"]]
        self._velocities = {path: torch.zeros_like(self._first[path]) for path in self._trained}
        for path in self._trained:
            self._weights[path].requires_grad_()
        self._blocks = [p.split("/")[0].removeprefix("conv") for p in self._first if "conv" in p]
        # The fastest batch-norm kernels want a scale.
        self._ones = {b: torch.ones_like(self._first[f"norm{b}/beta"]) for b in self._blocks}

        assert bundle.labels is not None
        gain, offset = recipe["centre"]
        margin = (recipe["shift"], recipe["shift"])
        padded = put(np.pad(bundle.inputs, [(0, 0), margin, margin, (0, 0)], "reflect"))
        self._images = (padded.to(wide) / 255 * gain + offset).to(self._dtype)
        self._down, self._across = (put(np.arange(side)) for side in bundle.inputs.shape[1:3])
        mirrored = (bundle.ids + bundle.epochs) % 2
        plan = [
            bundle.ids,
            bundle.labels[bundle.ids],
            mirrored,
            *np.moveaxis(recipe["corners"], 2, 0),
        ]
        self._plan = put(np.stack(plan, axis=1))
        self._rates = put(recipe["rates"]).to(wide)
        self._done = put(np.zeros(1, np.int64))

        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            if compile_mode is None:
                return function
            return torch.compile(function, mode=compile_mode, fullgraph=True, dynamic=False)

        self._loss_function = compiled(self._loss)
        self._update_function = compiled(self._update)
        self._graph = self._capture() if graph else None

    @torch.no_grad()
    def reset(self) -> None:
        for path, value in self._first.items():
            self._weights[path].copy_(value)
        for tensor in (*self._velocities.values(), self._done):
            tensor.zero_()
        self._wait()

    def weights(self) -> Weights:
        """Without the moving variances: PyTorch's are unbiased, and Keras's are not."""
        return {
            path: _to_keras(value.detach()).cpu().numpy().copy()
            for path, value in self._weights.items()
            if not path.endswith("moving_variance")
        }

    def _step(self) -> None:
        trained = [self._weights[path] for path in self._trained]
        gradients = torch.autograd.grad(self._loss_function(), trained)
        with torch.no_grad():
            self._update_function(dict(zip(self._trained, gradients, strict=True)))

    def _loss(self) -> torch.Tensor:
        recipe, weights = self._recipe, self._weights
        activation = getattr(functional, recipe["activation"])

        def cast(path: str) -> torch.Tensor:
            return weights[path].to(self._dtype)

        ids, labels, mirrored, top, left = self._plan.index_select(0, self._done)[0]
        across = torch.where(
            mirrored[:, None] == 1, len(self._across) - 1 - self._across, self._across
        )
        rows, columns = top[:, None] + self._down, left[:, None] + across
        x = self._images[ids[:, None, None], rows[:, :, None], columns[:, None, :]]
        x = x.permute(0, 3, 1, 2)  # which is channels-last, with no copy

        x = activation(functional.conv2d(x, cast("whiten/kernel"), cast("whiten/bias")))
        for block in self._blocks:
            x = functional.conv2d(x, cast(f"conv{block}/kernel"), padding=1)
            x = functional.batch_norm(
                functional.max_pool2d(x, 2) if block.endswith("a") else x,
                weights[f"norm{block}/moving_mean"],
                weights[f"norm{block}/moving_variance"],
                self._ones[block],
                weights[f"norm{block}/beta"],
                training=True,
                momentum=1 - recipe["norm_momentum"],
                eps=recipe["norm_epsilon"],
            )
            x = activation(x)
        x = functional.max_pool2d(x, tuple(x.shape[2:])).flatten(1)
        logits = (x @ cast("head/kernel") * recipe["logit_scale"]).to(self._rates.dtype)
        return functional.cross_entropy(
            logits, labels, label_smoothing=recipe["label_smoothing"], reduction="none"
        ).mean()

    def _update(self, by_path: dict[str, torch.Tensor]) -> None:
        """Nesterov momentum for all, which Muon then orthogonalises."""
        rate = self._rates.index_select(0, self._done)[0]
        for group in self._recipe["groups"]:
            weights = [self._weights[path] for path in group["paths"]]
            velocities = [self._velocities[path] for path in group["paths"]]
            gradients: Sequence[torch.Tensor] = [by_path[path] for path in group["paths"]]
            if group["decay"]:
                gradients = torch._foreach_add(gradients, weights, alpha=group["decay"])
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, gradients)
            moves = torch._foreach_add(gradients, velocities, alpha=group["momentum"])
            if group["muon"]:
                moves = [_orthogonalized(move, self._dtype) for move in moves]
                for weight, norm in zip(weights, torch._foreach_norm(weights), strict=True):
                    weight.mul_(math.sqrt(len(weight)) / norm)
            torch._foreach_sub_(weights, torch._foreach_mul(moves, rate * group["rate_scale"]))
        self._done.add_(1)


def _orthogonalized(kernel: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    as_stored = kernel.permute(0, 2, 3, 1)
    x = (as_stored.flatten(1) / (kernel.norm() + 1e-7)).to(dtype)
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445
        )
    return x.to(kernel.dtype).view(as_stored.shape).permute(0, 3, 1, 2)


def _from_keras(value: torch.Tensor) -> torch.Tensor:
    if value.ndim < 4:
        return value
    return value.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


def _to_keras(value: torch.Tensor) -> torch.Tensor:
    return value.permute(2, 3, 1, 0) if value.ndim == 4 else value
