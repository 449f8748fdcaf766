"""Plans of the sliding kernels."""

from dataclasses import replace
from typing import Any

from convweld.ops.common.sizes import ceil_div
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.choice import strip as chosen_strip
from convweld.ops.depthwise.kernels.records import constants
from convweld.ops.depthwise.kernels.sliding import depthwise_sliding
from convweld.ops.depthwise.kernels.sliding_both import depthwise_sliding_gradients
from convweld.ops.depthwise.kernels.sliding_weight import depthwise_sliding_weight_gradient
from convweld.ops.depthwise.launch.shared import add_parts
from convweld.ops.depthwise.problem import Axis, DepthwiseProblem, Filtering, Shape
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import table_form
from convweld.runtime.steps import Plan, Step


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


def forward(problem: DepthwiseProblem, choice: configs.StripChoice | None = None) -> Plan:
    grid, arguments = _arguments(problem, "forward", choice)
    launch = Launch(depthwise_sliding, problem.device, grid, **arguments, OUT_PITCH=problem.pitch, REVERSED=False)
    buffers = {"y": problem.written(problem.output)}
    if problem.moments:
        buffers["moments"] = table_form(arguments["parts"], 3, problem.output[1])
    reads, writes = ("x", "w", "bias"), ("y", "moments")
    return Plan("sliding", reads, writes, buffers, (Step(launch, (*reads, None, *writes)),))


def data_gradient(problem: DepthwiseProblem, choice: configs.StripChoice | None = None) -> Plan:
    grid, arguments = _arguments(problem, "data_gradient", choice)
    launch = Launch(depthwise_sliding, problem.device, grid, **arguments, OUT_PITCH=problem.pitch, REVERSED=True)
    step = Step(launch, ("dy", "w", None, "onto", "dx", None))
    return Plan("sliding", ("dy", "w", "onto"), ("dx",), {"dx": problem.written(problem.input)}, (step,))


def weight_gradient(problem: DepthwiseProblem, choice: configs.StripChoice | None = None) -> Plan:
    grid, arguments = _arguments(problem, "weight_gradient", choice)
    bias, slots = problem.bias_dtype is not None, configs.slots(problem.taps)
    launch = Launch(depthwise_sliding_weight_gradient, problem.device, grid, **arguments, BIAS=bias, SLOTS=slots)
    added, buffers = add_parts(problem, arguments["parts"], weight=True, bias=bias)
    return Plan("sliding", ("x", "dy"), ("dw", "db"), buffers, (Step(launch, ("x", "dy", "partial")), *added))


def gradients(problem: DepthwiseProblem, choice: configs.StripChoice | None = None) -> Plan:
    """For a problem that `configs.joins_gradients`."""
    grid, arguments = _arguments(problem, "gradients", choice)
    launch = Launch(
        depthwise_sliding_gradients, problem.device, grid, **arguments,
        OUT_PITCH=problem.pitch, BEFORE=tuple(problem.before), SLOTS=configs.slots(problem.taps),
    )  # fmt: skip
    added, buffers = add_parts(problem, arguments["parts"], weight=True, bias=False)
    steps = (Step(launch, ("dy", "w", "x", "dx", "partial")), *added)
    buffers["dx"] = problem.written(problem.input)
    return Plan("sliding_gradients", ("x", "dy", "w"), ("dx", "dw"), buffers, steps)
