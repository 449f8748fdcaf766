"""The plan of several weights' copies on our kernel."""

from itertools import accumulate

from convweld.ops.casts.kernels import cast_weights
from convweld.ops.casts.passes import plan_of
from convweld.ops.casts.problem import CastsProblem, walk
from convweld.ops.common.sizes import ceil_div
from convweld.ops.common.slots import SLOTS, filled, sizes
from convweld.ops.layout.problem import Matrices
from convweld.runtime.launcher import TupleLaunch
from convweld.runtime.steps import Plan, Step

_BLOCK_ELEMENTS, _BLOCK_CHANNELS = 2048, 128  # of a program, for a weight that keeps its order and for any other


def _programs(weight: Matrices) -> int:
    filters, channels, taps = (axis.size for axis in weight)
    return filters * ceil_div(channels, _BLOCK_ELEMENTS if taps == 1 else _BLOCK_CHANNELS)


def copies(problem: CastsProblem) -> Plan:
    walks = list(filter(None, map(walk, problem.sources, problem.targets)))
    *first_programs, programs = accumulate(map(_programs, walks), initial=0)
    launch = TupleLaunch(
        cast_weights, problem.device, (programs,), SLOTS, first_programs=sizes(first_programs),
        channel_counts=sizes([each.rows.size for each in walks]),
        tap_counts=sizes([each.columns.size for each in walks]),
        BLOCK_ELEMENTS=_BLOCK_ELEMENTS, BLOCK_CHANNELS=_BLOCK_CHANNELS, BLOCK_TAPS=16,
        num_warps=problem.device.warps(128),
    )  # fmt: skip
    return plan_of(problem, "cast_weights", Step(launch, filled(problem.reads) + filled(problem.writes)))
