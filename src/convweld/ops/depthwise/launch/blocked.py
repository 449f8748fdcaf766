"""Plans of the blocked kernels."""

import math
from functools import partial
from typing import Any, NamedTuple

from convweld.ops.common.sizes import ceil_div
from convweld.ops.depthwise import block_configs, configs
from convweld.ops.depthwise.block_configs import BlockChoice
from convweld.ops.depthwise.kernels.blocked import depthwise_blocked
from convweld.ops.depthwise.kernels.blocked_weight import depthwise_blocked_weight_gradient
from convweld.ops.depthwise.kernels.records import constants
from convweld.ops.depthwise.launch.shared import Work, add_parts, filtered_data_gradient, filtered_forward
from convweld.ops.depthwise.problem import DepthwiseProblem, Filtering
from convweld.runtime.launcher import Launch
from convweld.runtime.steps import Plan, Step


class _Tiled(NamedTuple):
    items: int
    programs: int  # that work on each item
    arguments: dict[str, Any]  # those that both kernels take


def _tiled(problem: DepthwiseProblem, filtering: Filtering, choice: BlockChoice, stage: str) -> _Tiled:
    assert filtering.depth is not None
    tile = block_configs.block(problem, filtering, choice, stage)
    counts = block_configs.counts(filtering, tile)
    images, channels = filtering.target[:2]
    arguments = {
        "images": images,
        **dict(zip(("source_depth", "source_height", "source_width"), filtering.source[2:], strict=True)),
        **dict(zip(("target_depth", "target_height", "target_width"), filtering.target[2:], strict=True)),
        **counts._asdict(),
        "CHANNELS": channels,  # so that the next tap, and in channels-last the next column, lie at a constant offset
        "DEPTH": constants(filtering.depth),
        "ROWS": constants(filtering.rows),
        "COLUMNS": constants(filtering.columns),
        "TILE": constants(tile),
        "num_warps": problem.device.warps(configs.THREADS),
        **({"maxnreg": choice.registers} if problem.device.kind == "cuda" else {}),
    }
    programs = ceil_div(channels, tile.channels) * filtering.depth.up * (filtering.depth.taps // tile.tap_planes)
    return _Tiled(ceil_div(images * math.prod(counts), tile.lanes), programs, arguments)


def _filter(
    problem: DepthwiseProblem, filtering: Filtering, source: str, target: str, choice: BlockChoice | None
) -> Work:
    stage = "data_gradient" if filtering.transposed else "forward"
    choice = choice or block_configs.choose_block(problem, filtering, stage)
    items, programs, arguments = _tiled(problem, filtering, choice, stage)
    launch = Launch(depthwise_blocked, problem.device, (items * programs,), **arguments, REVERSED=filtering.transposed)
    return [Step(launch, (source, "w", "bias", target))], {}


def forward(problem: DepthwiseProblem, choice: BlockChoice | None = None) -> Plan:
    return filtered_forward("blocked", partial(_filter, choice=choice), problem)


def data_gradient(problem: DepthwiseProblem, choice: BlockChoice | None = None) -> Plan:
    return filtered_data_gradient("blocked", partial(_filter, choice=choice), problem)


def weight_gradient(problem: DepthwiseProblem, choice: BlockChoice | None = None) -> Plan:
    choice = choice or block_configs.choose_block(problem, problem.forward, "weight_gradient")
    items, programs, arguments = _tiled(problem, problem.forward, choice, "weight_gradient")
    parts, bias = block_configs.parts(problem, choice, programs, items), problem.bias_dtype is not None
    launch = Launch(
        depthwise_blocked_weight_gradient, problem.device, (parts * programs,), **arguments,
        items=items, parts=parts, BIAS=bias, SLOTS=configs.slots(problem.taps),
    )  # fmt: skip
    added, buffers = add_parts(problem, parts, weight=True, bias=bias)
    return Plan("blocked", ("x", "dy"), ("dw", "db"), buffers, (Step(launch, ("x", "dy", "partial")), *added))
