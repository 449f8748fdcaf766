"""Plans for upsampling and average pools."""

from functools import partial
from typing import Any, NamedTuple

import torch

from convweld.ops.common.rows import Place, tiling
from convweld.ops.common.sizes import grid_dividers, power_of_two
from convweld.ops.resample.axes import SAME, Axis, axis_of
from convweld.ops.resample.kernels import resample
from convweld.ops.resample.problem import Resampling, WindowProblem
from convweld.runtime.device import Device
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form
from convweld.runtime.steps import Plan, Step

# Past this many taps a pixel, the axes take a launch each, with a float32 map between them.
_MOST_TAPS = 36


class _Map(NamedTuple):
    shape: Any
    place: Place


def _launch(device: Device, backward: bool, x: _Map, z: Place | None, out: _Map, down: Axis, across: Axis) -> Launch:
    across_taps = min(power_of_two(across.reach), 4)
    down_taps = min(power_of_two(down.reach), 2 if across_taps > 1 else 4)
    tiles = tiling(device, out.shape, 2048 if down_taps * across_taps <= 4 else 1024, x.place, z, out.place)
    lanes = min(8 * tiles.arguments["ALIGN"] ** 2, tiles.arguments["BLOCK_CHANNELS"])
    numbers = {
        f"{name}_{field}": getattr(axis, field)
        for name, axis in (("down", down), ("across", across))
        for field in ("reach", "scale", "inverse", "slack")
    }
    return Launch(
        resample, device, tiles.grid, **tiles.arguments, **numbers, **grid_dividers(*out.shape[2:]),
        x_pitch=x.place.pitch, z_pitch=z.pitch if z else 0, out_pitch=out.place.pitch,
        x_height=x.shape[2], x_width=x.shape[3], height=out.shape[2], width=out.shape[3],
        DOWN=tuple(down.rule), ACROSS=tuple(across.rule), DOWN_TAPS=down_taps, ACROSS_TAPS=across_taps,
        BACKWARD=backward, LANES=lanes, num_stages=1,
    )  # fmt: skip


def _plan(problem: WindowProblem[Resampling], backward: bool) -> Plan:
    source, target = (problem.output, problem.input) if backward else (problem.input, problem.output)
    x, out, launch = _Map(source, problem.x), _Map(target, problem.out), partial(_launch, problem.device, backward)
    down, across = (axis_of(problem, axis, backward) for axis in (0, 1))
    buffers = {"out": map_form(target, problem.dtype, problem.out.pitch)}
    if down.reach * across.reach <= _MOST_TAPS or 1 in (down.reach, across.reach) or target[2] > source[2]:
        steps = [Step(launch(x, problem.z, out, down, across), ("x", "z", "out"))]
    else:
        lines = _Map((*target[:3], source[3]), Place(target[1]))
        buffers["lines"] = map_form(lines.shape, torch.float32)
        steps = [
            Step(launch(x, None, lines, down, SAME), ("x", None, "lines")),
            Step(launch(lines, problem.z, out, SAME, across), ("lines", "z", "out")),
        ]
    return Plan("resample", ("x", "z"), ("out",), buffers, tuple(steps))


def forward(problem: WindowProblem[Resampling]) -> Plan:
    return _plan(problem, backward=False)


def input_gradient(problem: WindowProblem[Resampling]) -> Plan:
    return _plan(problem, backward=True)
