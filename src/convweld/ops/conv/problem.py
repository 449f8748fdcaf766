"""The description of a 2-D convolution inside a unit, and what planning returns for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import NormProblem
from convweld.ops.common.sizes import output_sides
from convweld.ops.common.tensors import Pair, Shape
from convweld.runtime.device import Device
from convweld.runtime.registry import Stage

STEM_CHANNELS = 4


@dataclass(frozen=True)
class ConvProblem:
    """Feature maps are dense, channels-last and aligned to 16 bytes. There is no bias: batch norm absorbs it."""

    device: Device
    dtype: torch.dtype  # of the feature maps and their gradients
    input: Shape
    weight: Shape
    weight_dtype: torch.dtype
    weight_strides: Shape
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))  # (top, bottom), (left, right)
    dilation: Pair = (1, 1)
    groups: int = 1
    tf32: bool = False
    moments: bool = False  # forward should gather the output's per-channel moments, if it can
    accumulates: bool = False  # the data gradient is added onto a tensor that already holds another
    overwrites: bool = True  # and that tensor is free to overwrite
    epilogue: NormProblem | None = None  # a norm with known statistics for forward to apply, in `run.normalized`

    @property
    def layout(self) -> str:
        return "channels_last"

    @cached_property
    def output(self) -> Shape:
        height, width = output_sides(self.input[2:], self.weight[2:], self.stride, self.padding, self.dilation)
        return self.input[0], self.weight[0], height, width

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.input[1] > 1


class ConvPasses(NamedTuple):
    """A planned convolution. `x` and `w` below are what `prepare` returned, and the unit keeps them for backward."""

    prepare: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (input, weight), in any dtype and layout -> (x, w)
    forward: Stage  # run(x, w) -> (y, moments or None); moments as `common.kernels.store_moments` writes them
    data_gradient: Stage  # run(dy, w, onto) -> dx; `onto` is None unless the problem accumulates
    weight_gradient: Stage  # run(x, dy) -> dw, with the weight's own dtype and strides


def keeps_mask(problem: ConvProblem) -> bool:
    return bool(problem.epilogue and problem.epilogue.differentiable and problem.epilogue.tail.after.name != "none")


def is_stem(problem: ConvProblem) -> bool:
    """Whether the input has so few channels that our kernels fold a row of the filter into one product."""
    return problem.input[1] <= STEM_CHANNELS and 1 < problem.weight[3] <= 16
