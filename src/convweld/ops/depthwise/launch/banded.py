"""Plans of the banded kernels, with the copies into planes and back that a layout or an odd width needs."""

import math
from functools import partial
from typing import Any

from convweld.ops.common.sizes import alignment, ceil_div, divider, power_of_two
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.kernels.banded import (
    depthwise_banded,
    depthwise_banded_weight_gradient,
    depthwise_bands,
    depthwise_planes,
)
from convweld.ops.depthwise.kernels.records import constants
from convweld.ops.depthwise.launch.shared import Work, add_parts, filtered_data_gradient, filtered_forward
from convweld.ops.depthwise.problem import DepthwiseProblem, Filtering, Shape
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import table_form
from convweld.runtime.steps import Plan, Step


class _Planes:
    """A feature map as the banded kernels read or write it. `copy` is empty where the map itself will do."""

    def __init__(self, problem: DepthwiseProblem, shape: Shape, role: str, *, read: bool) -> None:
        images, channels, height, width = shape
        self.pitch = configs.pitch(width) if read or problem.channels_last else width
        self.shape = (images, channels, height, self.pitch)
        self.role = role
        self.copy: list[Step] = []
        self.buffers = {}
        if problem.channels_last or self.pitch != width:
            launch = Launch(
                depthwise_planes,
                problem.device,
                (images * ceil_div(channels, 64) * ceil_div(height * self.pitch, 64),),
                channels=channels,
                height=height,
                width=width,
                pitch=self.pitch,
                CHANNELS_LAST=problem.channels_last,
                TO_PLANES=read,
                OUT_PITCH=0 if read else problem.pitch,
                CHANNEL_ALIGN=alignment(channels),
                PITCH_ALIGN=alignment(self.pitch),
                BLOCK_CHANNELS=64,
                BLOCK_PIXELS=64,
                num_warps=problem.device.warps(128),
            )
            self.role = f"{role} in planes"
            self.copy.append(Step(launch, (role, self.role)))
            self.buffers[self.role] = table_form(*self.shape, dtype=problem.dtype)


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


def _filter(problem: DepthwiseProblem, filtering: Filtering, source_role: str, target_role: str) -> Work:
    source = _Planes(problem, filtering.source, source_role, read=True)
    target = _Planes(problem, filtering.target, target_role, read=False)
    span, (filters, _, tap_rows, tap_columns) = configs.window(filtering), problem.weight
    spread = Launch(
        depthwise_bands, problem.device, (filters * tap_rows,), filters=filters,
        ROWS=constants(filtering.rows), COLUMNS=constants(filtering.columns), REVERSED=filtering.transposed,
        START=span.start, CHUNKS=span.chunks, BLOCK_IN=span.block_in, BLOCK_OUT=span.block_out,
        BLOCK_TAPS=power_of_two(tap_columns + 1),  # the last is a zero, for the entries off the band
        num_warps=problem.device.warps(min(128, span.block_in * span.block_out // 8)),
    )  # fmt: skip
    arguments = _arguments(problem, filtering, source, target, span, block_lines=128)
    programs = arguments["channels"] * ceil_div(arguments["lines"], arguments["BLOCK_LINES"]) * arguments["tiles"]
    fan_in = problem.multiplier if filtering.transposed else 1
    launch = Launch(depthwise_banded, problem.device, (programs,), **arguments, FAN_IN=fan_in)
    product = Step(launch, (source.role, "bands", "bias", target.role))
    bands = table_form(filters, tap_rows, span.chunks * span.block_in, span.block_out, dtype=problem.dtype)
    steps = [Step(spread, ("w", "bands")), *source.copy, product, *target.copy]
    return steps, {"bands": bands, **source.buffers, **target.buffers}


forward = partial(filtered_forward, "banded", _filter)
data_gradient = partial(filtered_data_gradient, "banded", _filter)


def weight_gradient(problem: DepthwiseProblem) -> Plan:
    x, dy = _Planes(problem, problem.input, "x", read=True), _Planes(problem, problem.output, "dy", read=True)
    span = configs.window(problem.forward)
    stacked = 128 // span.block_in  # tap rows side by side in one product
    arguments = _arguments(problem, problem.forward, x, dy, span, block_lines=64)
    filters, _, tap_rows, tap_columns = problem.weight
    programs = filters * ceil_div(tap_rows, stacked) * span.chunks
    rounds = ceil_div(arguments["lines"], arguments["BLOCK_LINES"]) * arguments["tiles"]
    shares = max(1, min(rounds // 8, ceil_div(8 * problem.device.processors, programs)))
    multiplier, shift = divider(problem.output[2])
    launch = Launch(
        depthwise_banded_weight_gradient, problem.device, (programs * shares,), **arguments,
        height_multiplier=multiplier, height_shift=shift, shares=shares, SLOTS=configs.slots(problem.taps),
        WIDE=max(math.prod(x.shape), math.prod(dy.shape)) >= configs.NARROW,
        BLOCK_TAP_ROWS=stacked, BLOCK_TAPS=min(32, power_of_two(tap_columns)),
    )  # fmt: skip
    added, buffers = add_parts(problem, shares * span.chunks, weight=True, bias=False)
    steps = (*x.copy, *dy.copy, Step(launch, (x.role, dy.role, "partial")), *added)
    return Plan("banded", ("x", "dy"), ("dw", "db"), {**buffers, **x.buffers, **dy.buffers}, steps)
