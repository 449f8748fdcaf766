"""Small networks with skip connections."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.densenet import _DenseBlock


def unit(channels, filters, size=1):
    return nn.Sequential(
        nn.Conv2d(channels, filters, size, 1, size // 2, bias=False), nn.BatchNorm2d(filters), nn.SiLU()
    )


class UNet(nn.Module):
    def __init__(self, width=8, mode="nearest"):
        super().__init__()
        self.top, self.bottom, self.up, self.mode = unit(8, width), unit(width, width), unit(2 * width, 8), mode

    def forward(self, x):
        skip = self.top(x)
        low = self.bottom(F.max_pool2d(skip, 2))
        return self.up(torch.cat([F.interpolate(low, skip.shape[2:], mode=self.mode), skip], 1))


class Split(nn.Module):
    """As YOLO's blocks are."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.inner, self.last = unit(8, 2 * width), unit(width, width, 3), unit(3 * width, 8)

    def forward(self, x):
        kept, passed = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, passed, passed + self.inner(passed)], 1))


def dense(width=8):
    return nn.Sequential(_DenseBlock(3, 8, 2, width, 0.0), nn.BatchNorm2d(8 + 3 * width), nn.Tanh())
