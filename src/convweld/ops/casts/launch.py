"""The plan of several weights' copies on our kernel."""

from itertools import accumulate

from convweld.ops.casts.kernels import cast_weights
from convweld.ops.casts.passes import plan_of
from convweld.ops.casts.problem import CastsProblem, walk
from convweld.ops.common.sizes import ceil_div
from convweld.ops.common.slots import SLOTS, filled, sizes
from convweld.runtime.launcher import TupleLaunch
from convweld.runtime.steps import Plan, Step

_BLOCK_WINDOWS = 1024


def copies(problem: CastsProblem) -> Plan:
    walks = list(filter(None, map(walk, problem.sources, problem.targets)))
    windows = [each.batch.size * each.rows.size for each in walks]
    *first_programs, programs = accumulate((ceil_div(count, _BLOCK_WINDOWS) for count in windows), initial=0)
    launch = TupleLaunch(
        cast_weights, problem.device, (programs,), SLOTS,
        first_programs=sizes(first_programs), window_counts=sizes(windows),
        channel_counts=sizes([each.rows.size for each in walks]),
        tap_counts=sizes([each.columns.size for each in walks]),
        BLOCK_WINDOWS=_BLOCK_WINDOWS, num_warps=problem.device.warps(128),
    )  # fmt: skip
    return plan_of(problem, "cast_weights", Step(launch, filled(problem.reads) + filled(problem.writes)))
