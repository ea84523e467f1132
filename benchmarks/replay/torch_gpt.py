"""`gpt` and its update in PyTorch: autocast, fused attention and fused AdamW.

The text, the windows' starts, the rates and the step's number live on the device, so that a CUDA
graph can hold the whole step.
"""

import numpy as np
import torch

from benchmarks.peers import gpt_recipe, gpt_torch

from .bundle import Bundle, Weights
from .torch_step import TorchStep


class GptStep(TorchStep):
    def __init__(
        self, bundle: Bundle, device: str, dtype: str, compile_mode: str | None, graph: bool
    ) -> None:
        """`dtype` is that of the arithmetic. Under bfloat16 the weights stay in float32."""
        self._device, self._mixed = torch.device(device), dtype == "bfloat16"
        wide = torch.promote_types(getattr(torch, dtype), torch.float32)

        def put(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=self._device)

        self._first = {path: put(value).to(wide) for path, value in bundle.first.items()}
        self._weights = {path: v.clone().requires_grad_() for path, v in self._first.items()}
        self._tokens, self._starts = put(bundle.inputs.astype(np.int64)), put(bundle.ids)
        self._offsets = put(np.arange(bundle.recipe["context"] + 1))
        self._heads, self._done = bundle.recipe["heads"], put(np.zeros(1, np.int64))
        self._rates = put(bundle.recipe["rates"].astype(np.float32))
        self._rate = self._rates[0].clone()
        epsilon = bundle.recipe["epsilon"]
        self._optimizer = gpt_torch.adamw(self._weights, self._rate, epsilon, capturable=graph)
        self._loss = gpt_torch.loss
        if compile_mode:
            self._loss = torch.compile(self._loss, mode=compile_mode, fullgraph=True, dynamic=False)
        self._graph = self._capture() if graph else None

    @torch.no_grad()
    def reset(self) -> None:
        for path, value in self._first.items():
            self._weights[path].copy_(value)
        for slots in self._optimizer.state.values():
            for tensor in slots.values():
                tensor.zero_()
        self._done.zero_()
        self._wait()

    def weights(self) -> Weights:
        return {path: value.detach().cpu().numpy().copy() for path, value in self._weights.items()}

    def _step(self) -> None:
        windows = self._tokens[self._starts.index_select(0, self._done)[0, :, None] + self._offsets]
        self._rate.copy_(self._rates.index_select(0, self._done)[0])
        self._optimizer.zero_grad()
        # A graph cannot capture autocast's cache.
        with torch.autocast(self._device.type, torch.bfloat16, self._mixed, cache_enabled=False):
            loss = self._loss(self._weights, windows, self._heads)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights.values(), gpt_recipe.CLIP_NORM, foreach=True)
        self._optimizer.step()
        self._done.add_(1)
