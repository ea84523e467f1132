"""Runs a PyTorch step, as it is or from a CUDA graph."""

from abc import ABC, abstractmethod

import torch

_GRAPH_WARM_UP = 3  # steps, in which cuDNN and the compiler choose their kernels


class TorchStep(ABC):
    _device: torch.device
    _graph: torch.cuda.CUDAGraph | None

    @abstractmethod
    def reset(self) -> None:
        """In place, as a graph holds the addresses."""

    @abstractmethod
    def _step(self) -> None:
        """It reads the step's number on the device, and copies nothing from the host."""

    def run(self, steps: int) -> None:
        step = self._graph.replay if self._graph else self._step
        for _ in range(steps):
            step()
        self._wait()

    def _capture(self) -> torch.cuda.CUDAGraph:
        self._wait()
        with torch.cuda.stream(torch.cuda.Stream()):  # a capture cannot follow the default stream
            for _ in range(_GRAPH_WARM_UP):
                self._step()
                self.reset()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a call to CUDA from one of JAX's threads would end the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._step()
        return graph

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
