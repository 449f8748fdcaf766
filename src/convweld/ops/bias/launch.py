"""Plans for a bias and what joins it."""

from typing import Any

from convweld.ops.bias import kernels
from convweld.ops.bias.problem import BiasProblem
from convweld.ops.common.rows import Place, Tiling, tiling
from convweld.ops.common.sizes import ceil_div, in_three_axes, volume_dividers
from convweld.ops.norm.kernels.backward import norm_slope_gradient
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form, table_form
from convweld.runtime.steps import Plan, Step

_OPERANDS = ("y", "bias", "residual")


def _tiles(problem: BiasProblem) -> Tiling:
    """They cover y, with its padding."""
    return tiling(problem.device, (problem.rows, problem.y_channels), 2048, Place(problem.shape[1]), problem.out)


def _grid(problem: BiasProblem) -> dict[str, Any]:
    """y's sides, and how its phases lie in the output."""
    sides, (factors, margin) = in_three_axes(problem.y_shape[2:]), problem.phases or ((1,), 0)
    phases = {"FACTORS": in_three_axes(factors), "MARGINS": in_three_axes([margin] * len(factors), 0)}
    return dict(zip(("depth", "height", "width"), sides, strict=True)) | volume_dividers(*sides) | phases


def _launch(kernel: Any, problem: BiasProblem, tiles: Tiling, **arguments: Any) -> Launch:
    arguments |= tiles.arguments | {"channels": problem.shape[1], "y_channels": problem.y_channels} | _grid(problem)
    return Launch(kernel, problem.device, tiles.grid, **arguments, pitch=problem.out.pitch, ACT=tuple(problem.act))


def _recomputes(problem: BiasProblem) -> bool:
    """Whether backward works the activation out again. That takes more registers, and its loads must run ahead."""
    return not (problem.keeps_mask or problem.act.is_linear)


def _summing(problem: BiasProblem) -> Tiling:
    """As many programs as stay resident."""
    tiles, resident = _tiles(problem), (4 if _recomputes(problem) else 6) * problem.device.processors
    return tiles._replace(row_tiles=min(tiles.row_tiles, max(1, resident // tiles.channel_tiles)))


def forward(problem: BiasProblem) -> Plan:
    """It writes the mask if it is given a destination for it."""
    step = Step(_launch(kernels.bias_apply, problem, _tiles(problem)), (*_OPERANDS, "mask", "out"))
    buffers = {"out": map_form(problem.shape, problem.dtype, problem.out.pitch)}
    return Plan("bias_apply", _OPERANDS, ("mask", "out"), buffers, (step,))


def input_gradient(problem: BiasProblem) -> Plan:
    """Given destinations for them, it writes y's gradient, and forward's output once more."""
    tiles, reads, writes = _summing(problem), ("gradient", "mask", *_OPERANDS), ("dy", "sums", "activated")
    stages = 3 if _recomputes(problem) and problem.device.kind == "cuda" else 1
    step = Step(_launch(kernels.bias_gradient, problem, tiles, parts=tiles.row_tiles, STAGES=stages), reads + writes)
    return Plan("bias_gradient", reads, writes, {"sums": table_form(tiles.row_tiles, problem.shape[1])}, (step,))


def bias_gradient(problem: BiasProblem) -> Plan:
    channels, (block_parts, block_channels) = problem.shape[1], (512, 4) if problem.device.is_gpu else (16, 16)
    launch = Launch(
        norm_slope_gradient, problem.device, (ceil_div(channels, block_channels),),
        parts=_summing(problem).row_tiles, slopes=channels,
        BLOCK_PARTS=block_parts, BLOCK_SLOPES=block_channels, num_warps=problem.device.warps(256),
    )  # fmt: skip
    return Plan("bias_gradient", ("sums",), ("out",), {}, (Step(launch, ("sums", "out")),))
