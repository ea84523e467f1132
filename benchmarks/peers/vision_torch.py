"""The networks of vision_keras.py, in PyTorch."""

import itertools

import torch
from torch import nn

from benchmarks.peers.serving import RESNET_WIDTHS, UNET_WIDTHS


def _normed(inputs: int, filters: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, filters, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters))


def _twice(inputs: int, width: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_normed(inputs, width, 3, stride), nn.ReLU(True), _normed(width, width))


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.branch = _twice(inputs, width, 1 if inputs == width else 2)
        self.shortcut = nn.Identity() if inputs == width else _normed(inputs, width, 1, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    first = RESNET_WIDTHS[0]
    blocks = itertools.starmap(_Residual, itertools.pairwise((first, *RESNET_WIDTHS)))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(RESNET_WIDTHS[-1], 10)
    return nn.Sequential(_normed(3, first), nn.ReLU(True), *blocks, *head)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = UNET_WIDTHS[-2::-1]
        self.down = nn.ModuleList(itertools.starmap(_twice, itertools.pairwise((3, *UNET_WIDTHS))))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths)
        self.joined = nn.ModuleList(_twice(2 * width, width) for width in widths)
        self.head = nn.Conv2d(UNET_WIDTHS[0], 10, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x).relu_()]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)).relu_())
        x = skips.pop()
        for up, block in zip(self.up, self.joined, strict=True):
            x = block(torch.cat([up(x), skips.pop()], 1)).relu_()
        return self.head(x)


NETWORKS = {"resnet18": resnet18, "unet": UNet}
