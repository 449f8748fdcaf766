"""Launches of the banded kernels, with the copies into planes and back that a layout or an odd width needs."""

import math
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.sizes import alignment, ceil_div, divider, power_of_two
from convweld.ops.common.tensors import Shape
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.kernels.banded import (
    depthwise_banded,
    depthwise_banded_weight_gradient,
    depthwise_bands,
    depthwise_planes,
)
from convweld.ops.depthwise.kernels.records import constants
from convweld.ops.depthwise.launch.partials import Partials
from convweld.ops.depthwise.problem import DepthwiseProblem, Filtering
from convweld.runtime.launcher import Launch


class _Planes:
    """A feature map as the banded kernels read or write it. `copy` is None where the map itself will do."""

    def __init__(self, problem: DepthwiseProblem, shape: Shape, *, read: bool) -> None:
        images, channels, height, width = shape
        self.pitch = configs.pitch(width) if read or problem.channels_last else width
        self.shape = (images, channels, height, self.pitch)
        self.copy = None
        if problem.channels_last or self.pitch != width:
            self.copy = Launch(
                depthwise_planes,
                problem.device,
                (images * ceil_div(channels, 64) * ceil_div(height * self.pitch, 64),),
                channels=channels,
                height=height,
                width=width,
                pitch=self.pitch,
                CHANNELS_LAST=problem.channels_last,
                TO_PLANES=read,
                CHANNEL_ALIGN=alignment(channels),
                PITCH_ALIGN=alignment(self.pitch),
                BLOCK_CHANNELS=64,
                BLOCK_PIXELS=64,
                num_warps=problem.device.warps(128),
            )

    def of(self, feature_map: Tensor) -> Tensor:
        if self.copy is None:
            return feature_map
        planes = feature_map.new_empty(self.shape)
        self.copy(feature_map, planes)
        return planes


def _arguments(
    problem: DepthwiseProblem,
    filtering: Filtering,
    source: _Planes,
    target: _Planes,
    span: configs.Window,
    block_lines: int,
) -> dict[str, Any]:
    images, channels, height, width = filtering.target
    return {
        "lines": images * height,
        "channels": channels,
        "source_height": filtering.source[2],
        "source_pitch": source.pitch,
        "target_height": height,
        "target_pitch": target.pitch,
        "tiles": ceil_div(width, span.block_out),
        "ROWS": constants(filtering.rows),
        "COLUMNS": constants(filtering.columns),
        "FAN_OUT": 1 if filtering.transposed else problem.multiplier,
        "START": span.start,
        "CHUNKS": span.chunks,
        "SOURCE_ALIGN": alignment(source.pitch),
        "TARGET_ALIGN": alignment(target.pitch),
        "BLOCK_LINES": block_lines,
        "BLOCK_IN": span.block_in,
        "BLOCK_OUT": span.block_out,
        "num_warps": problem.device.warps(configs.THREADS),
        "num_stages": configs.pipeline_stages(problem.device),
    }


class _Filter:
    kernel = "banded"

    def __init__(self, problem: DepthwiseProblem, filtering: Filtering) -> None:
        self._source = _Planes(problem, filtering.source, read=True)
        self._target = _Planes(problem, filtering.target, read=False)
        self._shape = filtering.target
        span = configs.window(filtering)
        filters, _, tap_rows, tap_columns = problem.weight
        self._bands = (filters, tap_rows, span.chunks * span.block_in, span.block_out)
        self._spread = Launch(
            depthwise_bands,
            problem.device,
            (filters * tap_rows,),
            filters=filters,
            ROWS=constants(filtering.rows),
            COLUMNS=constants(filtering.columns),
            REVERSED=filtering.transposed,
            START=span.start,
            CHUNKS=span.chunks,
            BLOCK_IN=span.block_in,
            BLOCK_OUT=span.block_out,
            BLOCK_TAPS=power_of_two(tap_columns + 1),  # the last is a zero, for the entries off the band
            num_warps=problem.device.warps(min(128, span.block_in * span.block_out // 8)),
        )
        arguments = _arguments(problem, filtering, self._source, self._target, span, block_lines=128)
        programs = arguments["channels"] * ceil_div(arguments["lines"], arguments["BLOCK_LINES"]) * arguments["tiles"]
        fan_in = problem.multiplier if filtering.transposed else 1
        self._launch = Launch(depthwise_banded, problem.device, (programs,), **arguments, FAN_IN=fan_in)

    def _run(self, source: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        bands, planes = source.new_empty(self._bands), source.new_empty(self._target.shape)
        self._spread(w, bands)
        self._launch(self._source.of(source), bands, bias, planes)
        if self._target.copy is None:
            return planes
        target = torch.empty(self._shape, dtype=source.dtype, device=source.device, memory_format=torch.channels_last)
        self._target.copy(target, planes)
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


class WeightGradient:
    kernel = "banded"

    def __init__(self, problem: DepthwiseProblem) -> None:
        self._x = _Planes(problem, problem.input, read=True)
        self._dy = _Planes(problem, problem.output, read=True)
        span = configs.window(problem.forward)
        stacked = 128 // span.block_in  # tap rows side by side in one product
        arguments = _arguments(problem, problem.forward, self._x, self._dy, span, block_lines=64)
        filters, _, tap_rows, tap_columns = problem.weight
        programs = filters * ceil_div(tap_rows, stacked) * span.chunks
        rounds = ceil_div(arguments["lines"], arguments["BLOCK_LINES"]) * arguments["tiles"]
        shares = max(1, min(rounds // 8, ceil_div(8 * problem.device.processors, programs)))
        self._partials = Partials(problem, shares * span.chunks, weight=True, bias=False)
        multiplier, shift = divider(problem.output[2])
        self._launch = Launch(
            depthwise_banded_weight_gradient,
            problem.device,
            (programs * shares,),
            **arguments,
            height_multiplier=multiplier,
            height_shift=shift,
            shares=shares,
            SLOTS=self._partials.slots,
            WIDE=max(math.prod(self._x.shape), math.prod(self._dy.shape)) >= configs.NARROW,
            BLOCK_TAP_ROWS=stacked,
            BLOCK_TAPS=min(32, power_of_two(tap_columns)),
        )

    def __call__(self, x: Tensor, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        partial = self._partials.allocate(dy)
        self._launch(self._x.of(x), self._dy.of(dy), partial)
        return self._partials.add(partial)
