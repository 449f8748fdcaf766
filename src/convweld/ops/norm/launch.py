"""The norms' plans, forward and backward."""

from functools import partial
from typing import Any

from torch import Tensor

from convweld.ops.common import slots
from convweld.ops.common.rows import rows_of
from convweld.ops.common.sizes import alignment, ceil_div
from convweld.ops.elementwise.activations import Activation
from convweld.ops.elementwise.kernels.masks import norm_mask_gradient
from convweld.ops.norm import configs, ranks
from convweld.ops.norm.kernels.backward import (
    norm_gradient_finalize,
    norm_gradient_sums,
    norm_input_gradient,
    norm_slope_gradient,
)
from convweld.ops.norm.kernels.forward import (
    norm_apply,
    norm_finalize,
    norm_frozen_statistics,
    norm_merge,
    norm_moments,
)
from convweld.ops.norm.problem import FROZEN_ROLES, STATISTICS, FrozenNorms, NormProblem
from convweld.runtime.launcher import Launch, TupleLaunch
from convweld.runtime.memory import Form, table_form
from convweld.runtime.steps import Length, Plan, Step

# What the kernels read of a tail, in their order.
_TAIL = ("y", "statistics", "residual", "residual_statistics", "sample_scale", "act_slopes", "after_slopes")
PARAMETER_GRADIENTS = ("conv_bias_gradient", "weight_gradient", "bias_gradient")


def over_rows(kernel: Any, problem: NormProblem, rows: int, tile: configs.Tile, **arguments: Any) -> Launch:
    """Bind a kernel that walks a map of `rows` pixels, giving it those of the usual arguments that it takes."""
    layout = configs.lay_out(problem, rows, tile)
    usual = {
        "rows": rows,
        "channels": problem.channels,
        "sample_rows": rows // problem.shape[0],
        "segments": problem.segments,
        "parts": layout.grid[0],
        "BY_SAMPLE": problem.settings.by_sample,
        "STAGES": tile.stages if problem.device.kind == "cuda" else 1,
        "ACT": tuple(problem.tail.act),
        "AFTER": tuple(problem.tail.after),
        "FIXED": problem.tail.fixed,
        "BY_CHANNEL": problem.tail.by_channel,
        "Y_PITCH": problem.y_pitch,
        "GRADIENT_PITCH": problem.gradient_pitch,
        "OUT_PITCH": problem.pitch,
        "ONTO_PITCH": problem.onto_pitch,
        "ALIGN": alignment(problem.channels),
        "BLOCK_ROWS": layout.rows,
        "BLOCK_CHANNELS": layout.channels,
    }
    arguments |= {name: value for name, value in usual.items() if name in kernel.arg_names}
    grid = (problem.segments * layout.grid[0] * layout.grid[1],)
    return Launch(kernel, problem.device, grid, **arguments, num_warps=layout.warps)


def over_parts(kernel: Any, problem: NormProblem, **arguments: Any) -> Launch:
    """Bind a kernel that merges per-channel parts. Their number comes with each call."""
    parts, channels = configs.finalize_block(problem)
    return Launch(
        kernel, problem.device, (ceil_div(problem.channels, channels),), channels=problem.channels, **arguments,
        BLOCK_PARTS=parts, BLOCK_CHANNELS=channels, num_warps=problem.device.warps(256),
    )  # fmt: skip


def _single(launch: Launch, reads: tuple[str, ...], writes: tuple[str, ...], buffers: dict[str, Form]) -> Plan:
    return Plan(launch.kernel.__name__, reads, writes, buffers, (Step(launch, reads + writes),))


def _elementwise(kernel: Any, problem: NormProblem) -> Launch:
    return over_rows(kernel, problem, problem.rows, configs.elementwise_tile(problem))


def _parts(problem: NormProblem, launch: Launch) -> int:
    return problem.segments * launch.arguments["parts"]


def moments(problem: NormProblem) -> Plan:
    """Given a destination, it also copies y to there, channels-last."""
    launch = over_rows(norm_moments, problem, problem.rows, configs.moments_tile(problem))
    form = table_form(_parts(problem, launch), 3, problem.channels)
    return _single(launch, ("y",), ("copy", "moments"), {"moments": form})


def _merging(problem: NormProblem) -> Launch:
    pitch, first = problem.table or (problem.channels, 0)
    return over_parts(norm_merge, problem, pitch=pitch, first=first)


def merge(problem: NormProblem) -> Plan:
    """It is always given the table."""
    step = Step(_merging(problem), ("moments", "table", Length("moments")))
    return Plan("norm_merge", ("moments",), ("table",), {}, (step,))


def _advance(counter: Tensor) -> None:
    counter.add_(1)


def statistics(problem: NormProblem) -> Plan:
    """Finalize. With moments it advances the running statistics in place, and without it takes them as they are."""
    buffers, steps, source = {"statistics": problem.statistics}, [], "moments"
    if problem.ranks > 1 and problem.settings.group is not None:
        source = "gathered"
        buffers |= {"own": table_form(1, 3, problem.channels), source: table_form(problem.ranks, 3, problem.channels)}
        steps.append(Step(_merging(problem), ("moments", "own", Length("moments"))))
        steps.append(Step(partial(ranks.gather_moments, problem.settings.group), ("own",), source))
    if problem.settings.cumulative:
        steps.append(Step(_advance, ("counter",)))
    norm = ("weight", "bias", "running_mean", "running_var", "counter", "conv_bias", "momentum", "eps")
    pitch = problem.table.pitch if problem.table else 0
    finalize = over_parts(norm_finalize, problem, CUMULATIVE=problem.settings.cumulative, PITCH=pitch)
    steps.append(Step(finalize, (source, "statistics", *norm, Length(source))))
    return Plan("norm_finalize", ("moments", *norm), ("statistics",), buffers, tuple(steps))


def frozen_statistics(problem: FrozenNorms) -> Plan:
    count, block = len(problem.channels), 128
    launch = TupleLaunch(
        norm_frozen_statistics, problem.device, (ceil_div(max(problem.channels), block), count), slots.SLOTS,
        channel_counts=slots.sizes(problem.channels), BLOCK_CHANNELS=block, num_warps=problem.device.warps(block),
    )  # fmt: skip
    reads, writes = [slots.roles(role, count) for role in FROZEN_ROLES], slots.roles("statistics", count)
    buffers = {role: table_form(STATISTICS, channels) for role, channels in zip(writes, problem.channels, strict=True)}
    step = Step(launch, sum(map(slots.filled, (writes, *reads)), ()))
    return Plan("norm_frozen_statistics", sum(reads, ()), writes, buffers, (step,))


def forward(problem: NormProblem) -> Plan:
    buffers = {"out": problem.written(problem.out_dtype)}
    if problem.differentiable and problem.tail.keeps_mask:
        buffers["mask"] = problem.mask
    return _single(_elementwise(norm_apply, problem), _TAIL, ("mask", "out"), buffers)


def _summing(problem: NormProblem) -> Launch:
    return over_rows(norm_gradient_sums, problem, rows_of(problem.output), configs.sums_tile(problem))


def sums(problem: NormProblem) -> Plan:
    """Per-channel parts for this norm, the residual's and each PReLU. After a pool, y is that of the winners."""
    launch, tail, channels = _summing(problem), problem.tail, problem.channels
    writes, parts = ("sums", "residual_sums", "act_sums", "after_sums"), _parts(problem, launch)
    buffers = dict.fromkeys(writes[: 1 + tail.residual_normed], table_form(parts, 2, channels))
    for role, act in zip(writes[2:], (tail.act, tail.after), strict=True):
        if act.is_learned:
            buffers[role] = table_form(parts, channels)
    return _single(launch, ("gradient", "more", *_TAIL, "mask"), (*writes, "total"), buffers)


def _slope_gradient(problem: NormProblem, act: Activation) -> Plan:
    slopes = 1 if act.name == "prelu_shared" else problem.channels
    block_parts, block_slopes = configs.slope_block(problem, slopes)
    launch = Launch(
        norm_slope_gradient, problem.device, (ceil_div(slopes, block_slopes),),
        parts=_parts(problem, _summing(problem)) * problem.channels // slopes, slopes=slopes,
        BLOCK_PARTS=block_parts, BLOCK_SLOPES=block_slopes, num_warps=problem.device.warps(256),
    )  # fmt: skip
    return _single(launch, ("sums",), ("slopes_gradient",), {})


def act_gradient(problem: NormProblem) -> Plan:
    return _slope_gradient(problem, problem.tail.act)


def after_gradient(problem: NormProblem) -> Plan:
    return _slope_gradient(problem, problem.tail.after)


def terms(problem: NormProblem) -> Plan:
    """The terms of y's gradient, which frozen statistics do not have, and the parameters' gradients."""
    reads, writes = ("sums", "statistics"), ("terms", *PARAMETER_GRADIENTS)
    buffers = {"terms": table_form(2, problem.channels)} if problem.settings.batch_statistics else {}
    steps = [Step(over_parts(norm_gradient_finalize, problem), (*reads, *writes, Length("sums")))]
    if problem.ranks > 1 and problem.settings.group is not None:
        steps.append(Step(partial(ranks.add_over_ranks, problem.settings.group), ("terms",)))
    return Plan("norm_gradient_finalize", reads, writes, buffers, tuple(steps))


def input_gradient(problem: NormProblem) -> Plan:
    """Given destinations for them, it also writes the residual's gradient, and forward's output once more."""
    reads, writes = (
        ("gradient", *_TAIL, "mask", "terms", "residual_terms", "onto"),
        ("dy", "residual_gradient", "activated"),
    )
    launch = over_rows(norm_input_gradient, problem, problem.rows, configs.input_gradient_tile(problem))
    return _single(launch, reads, writes, {"dy": problem.y_gradient})


def mask_gradient(problem: NormProblem) -> Plan:
    buffers = {"masked": problem.written(problem.out_dtype)}
    return _single(_elementwise(norm_mask_gradient, problem), ("gradient", "mask"), ("masked",), buffers)
