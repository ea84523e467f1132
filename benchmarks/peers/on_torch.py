"""Serves PyTorch, eager and compiled: data in one tensor, channels last, and a fused optimizer."""

import itertools
from functools import partial

import torch
from torch import nn

from benchmarks.peers import gpt_torch, serving, vision_torch
from benchmarks.peers.serving import BATCH, Run


def network(model: str) -> nn.Module:
    if model in vision_torch.NETWORKS:
        return vision_torch.NETWORKS[model]().to(memory_format=torch.channels_last)
    if model == "mlp":
        return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    size = 2 * serving.LRN_RADIUS + 1  # PyTorch divides alpha by it
    norm = partial(nn.LocalResponseNorm, size, serving.LRN_ALPHA * size, serving.LRN_BETA)
    pool = partial(nn.MaxPool2d, 3, 2, ceil_mode=True)
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 5, padding=2), nn.ReLU(inplace=True), pool(), norm()),
        *(nn.Conv2d(64, 64, 5, padding=2), nn.ReLU(inplace=True), norm(), pool(), nn.Flatten()),
        *(nn.Linear(2304, 384), nn.ReLU(), nn.Linear(384, 192), nn.ReLU(), nn.Linear(192, 10)),
    ).to(memory_format=torch.channels_last)


def loop(model: str, compiled: bool) -> Run:
    if model == "gpt":
        return gpt_torch.loop(compiled)
    inputs, labels = map(torch.from_numpy, serving.floats(model))
    inputs = inputs if model == "mlp" else inputs.permute(0, 3, 1, 2)
    batches = itertools.cycle(
        list(zip(inputs.split(BATCH[model]), labels.split(BATCH[model]), strict=True))
    )
    made = network(model)
    optimizer = torch.optim.SGD(made.parameters(), serving.RATE, serving.MOMENTUM, fused=True)

    def loss(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(made(inputs), labels)

    measure = torch.compile(loss, dynamic=False) if compiled else loss

    def run(steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            measure(*batch).backward()
            optimizer.step()

    return run


if __name__ == "__main__":
    serving.serve(
        {
            "PyTorch, eager": partial(loop, compiled=False),
            "PyTorch, compiled": partial(loop, compiled=True),
        }
    )
