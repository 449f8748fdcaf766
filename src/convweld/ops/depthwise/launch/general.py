"""Plans of the general kernels."""

import math
from functools import partial
from typing import Any

from convweld.ops.common.sizes import alignment, ceil_div
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.kernels.general import depthwise_general, depthwise_general_weight_gradient
from convweld.ops.depthwise.kernels.records import constants
from convweld.ops.depthwise.launch.shared import Work, add_parts, filtered_data_gradient, filtered_forward
from convweld.ops.depthwise.problem import DepthwiseProblem, Filtering
from convweld.runtime.launcher import Launch
from convweld.runtime.steps import Plan, Step


def _arguments(problem: DepthwiseProblem, filtering: Filtering) -> tuple[int, int, dict[str, Any]]:
    """How many blocks of pixels and of channels there are, and the arguments that both kernels take."""
    images, channels, *_, width = filtering.target
    height = math.prod(filtering.target[2:-1])
    pixels = images * height * width
    block_pixels, block_channels = configs.general_block(problem, channels)
    arguments = {
        "images": images,
        "channels": channels,
        "source_height": math.prod(filtering.source[2:-1]),
        "source_width": filtering.source[-1],
        "target_height": height,
        "target_width": width,
        "source_plane_height": filtering.source[-2] if filtering.depth else None,
        "target_plane_height": filtering.target[-2] if filtering.depth else None,
        "DEPTH": constants(filtering.depth) if filtering.depth else None,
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


def _filter(problem: DepthwiseProblem, filtering: Filtering, source: str, target: str) -> Work:
    pixel_blocks, channel_blocks, arguments = _arguments(problem, filtering)
    launch = Launch(
        depthwise_general, problem.device, (pixel_blocks * channel_blocks,), **arguments,
        FAN_IN=problem.multiplier if filtering.transposed else 1, REVERSED=filtering.transposed,
        OUT_PITCH=problem.pitch, UNROLL=problem.weight[-1] if problem.weight[-1] <= 7 else 4,
    )  # fmt: skip
    return [Step(launch, (source, "w", "bias", target))], {}


forward = partial(filtered_forward, "general", _filter)
data_gradient = partial(filtered_data_gradient, "general", _filter)


def _sums(problem: DepthwiseProblem, *, weight: bool) -> Plan:
    pixel_blocks, channel_blocks, arguments = _arguments(problem, problem.forward)
    slots = configs.slots(problem.taps if weight else 0)
    programs = channel_blocks * (slots // 8 if weight else 1)
    parts = min(pixel_blocks, configs.MOST_PARTS, ceil_div(16 * problem.device.processors, programs))
    grid = (programs * parts,)
    launch = Launch(depthwise_general_weight_gradient, problem.device, grid, **arguments, parts=parts, SLOTS=slots)
    added, buffers = add_parts(problem, parts, weight=weight, bias=not weight)
    reads, writes = (("x", "dy"), ("dw", "db")) if weight else (("dy",), ("db",))
    return Plan("general", reads, writes, buffers, (Step(launch, ("x", "dy", "partial")), *added))


weight_gradient = partial(_sums, weight=True)
bias_gradient = partial(_sums, weight=False)
