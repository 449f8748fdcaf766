"""Launches of the sliding kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import Activation
from convweld.ops.common.sizes import ceil_div
from convweld.ops.common.tensors import Shape
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.choice import strip as chosen_strip
from convweld.ops.depthwise.kernels.records import constants
from convweld.ops.depthwise.kernels.sliding import depthwise_sliding
from convweld.ops.depthwise.kernels.sliding_both import depthwise_sliding_gradients
from convweld.ops.depthwise.kernels.sliding_weight import depthwise_sliding_weight_gradient
from convweld.ops.depthwise.launch.partials import Partials
from convweld.ops.depthwise.problem import Axis, DepthwiseProblem, Filtering
from convweld.runtime.launcher import Launch


def _sizes(name: str, shape: Shape, channels_last: bool, folded: bool) -> dict[str, int]:
    images, channels, height, width = shape
    image_stride = height * width * (1 if channels_last else channels)
    return {
        f"{name}_height": images if folded else height,
        f"{name}_width": width,
        f"{name}_image_stride": image_stride,
        f"{name}_channel_stride": height * width,
        f"{name}_row_stride": image_stride if folded else width,
    }


def _fold(filtering: Filtering) -> Filtering:
    """Signals have no rows to walk down, so a lane walks along the batch."""
    source, target = ((1, shape[1], shape[0], shape[3]) for shape in (filtering.source, filtering.target))
    return replace(filtering, source=source, target=target, rows=Axis(1, 1, 1, 1, 0))


def _arguments(
    problem: DepthwiseProblem, stage: str, choice: configs.StripChoice | None
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the arguments that all the kernels take."""
    filtering = problem.data_gradient if stage in ("data_gradient", "gradients") else problem.forward
    folded = problem.input[2] == problem.output[2] == problem.weight[2] == 1 and problem.padding[0] == (0, 0)
    sizes = _sizes("source", filtering.source, problem.channels_last, folded)
    sizes |= _sizes("target", filtering.target, problem.channels_last, folded)
    filtering = _fold(filtering) if folded else filtering
    choice = choice or chosen_strip(problem, stage, configs.choose_strip(problem, filtering, stage))
    tile = configs.strip(problem, filtering, choice, stage)
    walk = configs.walk(problem, filtering, choice, tile, stage)
    images, channels = filtering.target[:2]
    return (ceil_div(channels, tile.channels) * walk.parts,), {
        "images": images,
        "channels": channels,
        **sizes,
        **walk._asdict(),
        "ROWS": constants(filtering.rows),
        "COLUMNS": constants(filtering.columns),
        "TILE": constants(tile),
        "num_warps": problem.device.warps(configs.THREADS),
        **({"maxnreg": choice.registers} if problem.channels_last and problem.device.kind == "cuda" else {}),
    }


class Forward:
    kernel = "sliding"

    def __init__(self, problem: DepthwiseProblem, choice: configs.StripChoice | None = None) -> None:
        grid, arguments = _arguments(problem, "forward", choice)
        self._launch = Launch(depthwise_sliding, problem.device, grid, **arguments, REVERSED=False)
        self._output, self._format = problem.output, problem.memory_format
        self._moments = (arguments["parts"], 3, problem.output[1]) if problem.moments else None

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        y = torch.empty(self._output, dtype=x.dtype, device=x.device, memory_format=self._format)
        moments = None if self._moments is None else x.new_empty(self._moments, dtype=torch.float32)
        self._launch(x, w, bias, None, y, moments)
        return y, moments


class DataGradient:
    kernel = "sliding"

    def __init__(self, problem: DepthwiseProblem, choice: configs.StripChoice | None = None) -> None:
        grid, arguments = _arguments(problem, "data_gradient", choice)
        self._launch = Launch(depthwise_sliding, problem.device, grid, **arguments, REVERSED=True)
        self._input, self._format = problem.input, problem.memory_format

    def __call__(self, dy: Tensor, w: Tensor, onto: Tensor | None = None) -> Tensor:
        dx = torch.empty(self._input, dtype=dy.dtype, device=dy.device, memory_format=self._format)
        self._launch(dy, w, None, onto, dx, None)
        return dx


class WeightGradient:
    kernel = "sliding"

    def __init__(self, problem: DepthwiseProblem, choice: configs.StripChoice | None = None) -> None:
        grid, arguments = _arguments(problem, "weight_gradient", choice)
        bias = problem.bias_dtype is not None
        self._partials = Partials(problem, arguments["parts"], weight=True, bias=bias)
        self._launch = Launch(
            depthwise_sliding_weight_gradient, problem.device, grid, **arguments, BIAS=bias, SLOTS=self._partials.slots
        )

    def __call__(self, x: Tensor, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        partial = self._partials.allocate(dy)
        self._launch(x, dy, partial)
        return self._partials.add(partial)


class Gradients:
    """For a problem that `configs.joins_gradients`. dx goes on through `before`, the activation that made x."""

    def __init__(
        self, problem: DepthwiseProblem, before: Activation, choice: configs.StripChoice | None = None
    ) -> None:
        grid, arguments = _arguments(problem, "gradients", choice)
        self._partials = Partials(problem, arguments["parts"], weight=True, bias=False)
        self._launch = Launch(
            depthwise_sliding_gradients, problem.device, grid, **arguments,
            BEFORE=tuple(before), SLOTS=self._partials.slots,
        )  # fmt: skip

    def __call__(self, x: Tensor, dy: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
        dx, partial = torch.empty_like(x), self._partials.allocate(dy)
        self._launch(dy, w, x, dx, partial)
        return dx, self._partials.add(partial)[0]
