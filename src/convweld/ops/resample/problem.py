"""The settings of upsampling and of average pools, and a description of one pass of those or of a max-pool."""

import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from convweld.ops.common.rows import Place
from convweld.ops.common.sizes import pooled_side
from convweld.ops.common.tensors import Shape
from convweld.runtime.device import Device

_LINEAR_MODES = ("linear", "bilinear", "trilinear")
MODES = ("nearest", "nearest-exact", *_LINEAR_MODES)


class Resize(NamedTuple):
    """With neither a size nor a factor, the output takes the sides of another operand."""

    mode: str  # PyTorch's name for it at this rank
    align_corners: bool = False
    size: tuple[int, ...] | None = None
    factor: tuple[float, ...] | None = None
    widens: bool = False  # the output is in float32, as autocast has it on a GPU

    @property
    def is_linear(self) -> bool:
        return self.mode in _LINEAR_MODES

    def output(self, shape: tuple[Any, ...]) -> Any:
        if self.factor is None:
            return *shape[:2], *(self.size or ())
        # A whole factor keeps a symbolic side a simple product.
        scaled = zip(shape[2:], self.factor, strict=True)
        return *shape[:2], *(side * int(by) if by == int(by) else math.trunc(side * by) for side, by in scaled)


class AveragePool(NamedTuple):
    """One entry an axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool = False
    count_include_pad: bool = True

    def output(self, shape: tuple[Any, ...]) -> Any:
        windows = zip(shape[2:], self.size, self.stride, self.padding, strict=True)
        return *shape[:2], *(pooled_side(*window, self.ceil_mode) for window in windows)


class AdaptivePool(NamedTuple):
    sides: tuple[int | None, ...]  # None keeps the input's

    def output(self, shape: tuple[Any, ...]) -> Any:
        return *shape[:2], *(old if new is None else new for old, new in zip(shape[2:], self.sides, strict=True))


Resampling = Resize | AveragePool | AdaptivePool
Settings = TypeVar("Settings")


@dataclass(frozen=True)
class WindowProblem(Generic[Settings]):
    """A pass reads x, adds z if it has one, and writes out. In backward x is the output's gradient."""

    device: Device
    dtype: torch.dtype  # of out
    settings: Settings
    input: Shape  # forward's
    output: Shape
    x: Place
    out: Place
    z: Place | None = None

    @property
    def layout(self) -> str:
        return "channels_last"
