"""Plans for upsampling and average pools."""

import math
from functools import partial
from typing import NamedTuple

import torch

from convweld.ops.common.rows import Place, tiling
from convweld.ops.common.sizes import ceil_div, in_three_axes, power_of_two, volume_dividers
from convweld.ops.resample.axes import SAME, Axis, axes_of, in_cells
from convweld.ops.resample.kernels import resample
from convweld.ops.resample.problem import Resampling, WindowProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form
from convweld.runtime.steps import Plan, Step

# By the number of axes that gather. Past this many taps a pixel, an axis takes its own launch, into a float32 map.
_MOST_TAPS = {2: 36, 3: 64}


class _Map(NamedTuple):
    name: str
    sides: tuple[int, ...]  # depth, height and width
    place: Place


def _launch(problem: WindowProblem[Resampling], backward: bool, x: _Map, out: _Map, axes: list[Axis]) -> Step:
    """Only the last launch adds z."""
    (x_depth, x_height, x_width), (depth, height, width) = x.sides, out.sides
    deep, down, across = in_cells(axes[0], x_depth, backward), axes[1], axes[2]
    z, cells = problem.z if out.name == "out" else None, (ceil_div(depth, deep.cell), height, width)
    across_taps = min(power_of_two(across.reach), 4)
    # A cell takes up to 4 × 4 taps in one round, and then finds them once for all its planes.
    is_one_round = deep.cell > 1 and max(down.reach, across.reach) <= 4
    down_taps = min(power_of_two(down.reach), 4 if across_taps == 1 or is_one_round else 2)
    elements = 2048 if down_taps * across_taps <= 4 and deep.cell == 1 else 1024
    tiles = tiling(problem.device, (*problem.input[:2], *cells), elements, x.place, z, out.place)
    lanes = min(8 * tiles.arguments["ALIGN"] ** 2, tiles.arguments["BLOCK_CHANNELS"])
    numbers = {
        f"{name}_{field}": getattr(axis, field)
        for name, axis in (("deep", deep), ("down", down), ("across", across))
        for field in ("reach", "scale", "inverse", "slack")
    }
    launch = Launch(
        resample, problem.device, tiles.grid, **tiles.arguments, **numbers, **volume_dividers(*cells),
        x_pitch=x.place.pitch, z_pitch=z.pitch if z else 0, out_pitch=out.place.pitch,
        x_depth=x_depth, x_height=x_height, x_width=x_width, depth=depth, height=height, width=width,
        DEEP=tuple(deep.rule), DOWN=tuple(down.rule), ACROSS=tuple(across.rule),
        PLANES=deep.cell, DOWN_TAPS=down_taps, ACROSS_TAPS=across_taps, ONE_ROUND=is_one_round,
        BACKWARD=backward, LANES=lanes, num_stages=1,
    )  # fmt: skip
    return Step(launch, (x.name, "z" if z else None, out.name))


def _has_too_many_taps(axes: list[Axis]) -> bool:
    reaches = [axis.reach for axis in axes if axis.reach > 1]
    return len(reaches) > 1 and math.prod(reaches) > _MOST_TAPS[len(reaches)]


def _plan(problem: WindowProblem[Resampling], backward: bool) -> Plan:
    source, target = (problem.output, problem.input) if backward else (problem.input, problem.output)
    x, out = _Map("x", in_three_axes(source[2:]), problem.x), _Map("out", in_three_axes(target[2:]), problem.out)
    axes, launch = axes_of(problem, backward), partial(_launch, problem, backward)
    buffers, steps = {"out": map_form(target, problem.dtype, problem.out.pitch)}, []
    for index, name in enumerate(("planes", "lines")):
        # An axis that grows stays, so a map between two launches never has more rows than x.
        if _has_too_many_taps(axes) and axes[index].reach > 1 and out.sides[index] <= x.sides[index]:
            sides = (*x.sides[:index], out.sides[index], *x.sides[index + 1 :])
            between = _Map(name, sides, Place(target[1]))
            buffers[name] = map_form((*target[:2], *sides), torch.float32)
            steps.append(launch(x, between, [axis if each == index else SAME for each, axis in enumerate(axes)]))
            x, axes[index] = between, SAME
    return Plan("resample", ("x", "z"), ("out",), buffers, (*steps, launch(x, out, axes)))


def forward(problem: WindowProblem[Resampling]) -> Plan:
    return _plan(problem, backward=False)


def input_gradient(problem: WindowProblem[Resampling]) -> Plan:
    return _plan(problem, backward=True)
