"""Launches of the general kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.sizes import alignment, ceil_div
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.kernels.general import depthwise_general, depthwise_general_weight_gradient
from convweld.ops.depthwise.kernels.records import constants
from convweld.ops.depthwise.launch.partials import Partials
from convweld.ops.depthwise.problem import DepthwiseProblem, Filtering
from convweld.runtime.launcher import Launch


def _arguments(problem: DepthwiseProblem, filtering: Filtering) -> tuple[int, int, dict[str, Any]]:
    """How many blocks of pixels and of channels there are, and the arguments that both kernels take."""
    images, channels, height, width = filtering.target
    pixels = images * height * width
    block_pixels, block_channels = configs.general_block(problem, channels)
    arguments = {
        "images": images,
        "channels": channels,
        "source_height": filtering.source[2],
        "source_width": filtering.source[3],
        "target_height": height,
        "target_width": width,
        "ROWS": constants(filtering.rows),
        "COLUMNS": constants(filtering.columns),
        "FAN_OUT": 1 if filtering.transposed else problem.multiplier,
        "CHANNELS_LAST": problem.channels_last,
        "WIDE": max(pixels, math.prod(filtering.source[2:])) >= configs.NARROW,
        "ALIGN": alignment(channels) if problem.channels_last else 1,
        "BLOCK_PIXELS": block_pixels,
        "BLOCK_CHANNELS": block_channels,
        "num_warps": problem.device.warps(128),
    }
    return ceil_div(pixels, block_pixels), ceil_div(channels, block_channels), arguments


class _Filter:
    kernel = "general"

    def __init__(self, problem: DepthwiseProblem, filtering: Filtering) -> None:
        pixel_blocks, channel_blocks, arguments = _arguments(problem, filtering)
        self._target, self._format = filtering.target, problem.memory_format
        self._launch = Launch(
            depthwise_general,
            problem.device,
            (pixel_blocks * channel_blocks,),
            **arguments,
            FAN_IN=problem.multiplier if filtering.transposed else 1,
            REVERSED=filtering.transposed,
            UNROLL=problem.weight[3] if problem.weight[3] <= 7 else 4,
        )

    def _run(self, source: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        target = torch.empty(self._target, dtype=source.dtype, device=source.device, memory_format=self._format)
        self._launch(source, w, bias, target)
        return target


class Forward(_Filter):
    def __init__(self, problem: DepthwiseProblem) -> None:
        super().__init__(problem, problem.forward)

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> tuple[Tensor, None]:
        return self._run(x, w, bias), None


class DataGradient(_Filter):
    def __init__(self, problem: DepthwiseProblem) -> None:
        super().__init__(problem, problem.data_gradient)

    def __call__(self, dy: Tensor, w: Tensor, onto: Tensor | None = None) -> Tensor:
        dx = self._run(dy, w, None)
        return dx if onto is None else dx.add_(onto)


class _Sums:
    kernel = "general"

    def __init__(self, problem: DepthwiseProblem, *, weight: bool) -> None:
        pixel_blocks, channel_blocks, arguments = _arguments(problem, problem.forward)
        programs = channel_blocks * (configs.slots(problem.taps) // 8 if weight else 1)
        parts = min(pixel_blocks, configs.MOST_PARTS, ceil_div(16 * problem.device.processors, programs))
        self._partials = Partials(problem, parts, weight=weight, bias=not weight)
        self._launch = Launch(
            depthwise_general_weight_gradient,
            problem.device,
            (programs * parts,),
            **arguments,
            parts=parts,
            SLOTS=self._partials.slots,
        )

    def _run(self, x: Tensor | None, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        partial = self._partials.allocate(dy)
        self._launch(x, dy, partial)
        return self._partials.add(partial)


class WeightGradient(_Sums):
    def __init__(self, problem: DepthwiseProblem) -> None:
        super().__init__(problem, weight=True)

    def __call__(self, x: Tensor, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return self._run(x, dy)


class BiasGradient(_Sums):
    def __init__(self, problem: DepthwiseProblem) -> None:
        super().__init__(problem, weight=False)

    def __call__(self, dy: Tensor) -> Tensor | None:
        return self._run(None, dy)[1]
