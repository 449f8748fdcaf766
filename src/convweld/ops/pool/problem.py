"""A max-pool's window."""

import math
from typing import Any, NamedTuple

import torch

from convweld.ops.common.sizes import pooled_side
from convweld.ops.common.tensors import Shape
from convweld.runtime.memory import Form, map_form


class MaxPool(NamedTuple):
    """One entry an axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool = False

    @property
    def axes(self) -> list[tuple[int, int, int]]:
        return list(zip(self.size, self.stride, self.padding, strict=True))

    def output(self, shape: tuple[Any, ...]) -> Any:
        sides = zip(shape[2:], self.axes, strict=True)
        return *shape[:2], *(pooled_side(side, *window, self.ceil_mode) for side, window in sides)

    @property
    def is_small(self) -> bool:
        """Whether it can join a norm, whose kernels unroll the taps and gather a gradient from a few windows."""
        axes = self.axes[1:] if self.axes[:-2] == [(1, 1, 0)] else self.axes  # a video's frames are pooled one by one
        fits = all(0 <= 2 * pad <= size <= 3 and 1 < stride <= 3 for size, stride, pad in axes)
        return fits and math.prod(self.stride) <= 9

    def winners(self, output: Shape) -> Form:
        """For each output, the number of the tap that gave it."""
        return map_form(output, torch.uint8 if math.prod(self.size) <= 256 else torch.int32)
