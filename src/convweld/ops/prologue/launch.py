"""The plans of a layer with a prologue. A gate's small network runs inside them, and the norm's finalizes between."""

from typing import Any

from convweld.ops.common.sizes import ceil_div, fitting_block, power_of_two
from convweld.ops.conv.parts import summed
from convweld.ops.prologue import configs
from convweld.ops.prologue.kernels.backward import prologue_data_gradient, prologue_weight_gradient
from convweld.ops.prologue.kernels.forward import prologue_forward
from convweld.ops.prologue.problem import PrologueProblem
from convweld.ops.squeeze_excite import launch as gate_launch
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form, table_form
from convweld.runtime.steps import Plan, Step, joined

_BACKWARD_READS = ("y", "statistics", "values", "dy", "w")


def _launch(kernel: Any, problem: PrologueProblem, tile: configs.Tile, grid: tuple[int, ...], **own: Any) -> Launch:
    norm, table = problem.norm, problem.gate and problem.gate.table
    return Launch(
        kernel, problem.device, grid, rows=norm.rows, channels=problem.channels,
        sample_rows=norm.rows // problem.segments, table_pitch=table.pitch if table else 0,
        factors=table.factors if table else 0, ACT=tuple(norm.tail.act), FILTERS=problem.filters, Y_PITCH=norm.y_pitch,
        STAGES=tile.stages, BLOCK_ROWS=tile.rows, BLOCK_CHANNELS=tile.channels, **own,
        num_warps=problem.device.warps(tile.threads), num_stages=tile.stages,
    )  # fmt: skip


def _backward_launch(kernel: Any, problem: PrologueProblem, tile: configs.Tile, **own: Any) -> Launch:
    channel_tiles = ceil_div(problem.channels, tile.channels)
    cuts, pieces, programs = configs.shares(problem, tile, channel_tiles)
    own |= {"cuts": cuts, "pieces": pieces, "BLOCK_FILTERS": fitting_block(problem.filters, 16, 128)}
    return _launch(kernel, problem, tile, (channel_tiles, programs), **own)


def forward(problem: PrologueProblem) -> Plan:
    tile = configs.forward_tile(problem)
    cuts, pieces, _ = configs.shares(problem, tile, 1)
    filters = max(16, power_of_two(problem.filters))
    launch = _launch(
        prologue_forward, problem, tile, (pieces,), cuts=cuts, TRANSPOSED=tile.transposed, BLOCK_FILTERS=filters
    )
    reads, writes = ("y", "statistics", "values", "w"), ("out", "moments")
    buffers = {"out": map_form(problem.conv.output, problem.dtype)}
    if problem.conv.moments:
        buffers["moments"] = table_form(pieces, 3, problem.filters)
    plan = Plan("prologue_forward", reads, writes, buffers, (Step(launch, reads + writes),))
    return joined(plan.kernel, gate_launch.factors(problem.gate), plan) if problem.gate else plan


def weight_gradient(problem: PrologueProblem) -> Plan:
    """And the norm's sums."""
    launch = _backward_launch(prologue_weight_gradient, problem, configs.weight_gradient_tile(problem))
    sums = "sample_sums" if problem.gate else "sums"
    of_weight = summed(problem.conv, Step(launch, (*_BACKWARD_READS, "parts", sums)), (1, problem.channels))
    form = table_form(launch.arguments["pieces"], 5 if problem.gate else 2, problem.channels)
    plan = Plan(of_weight.kernel, _BACKWARD_READS, ("dw", sums), {**of_weight.buffers, sums: form}, of_weight.steps)
    if not problem.gate:
        return plan
    return joined(plan.kernel, plan, gate_launch.after_sums(problem.gate, launch.arguments["cuts"]))


def data_gradient(problem: PrologueProblem) -> Plan:
    """Through the norm too."""
    pitches = {"OUT_PITCH": problem.norm.pitch, "ONTO_PITCH": problem.norm.onto_pitch}
    launch = _backward_launch(prologue_data_gradient, problem, configs.data_gradient_tile(problem), **pitches)
    reads = (*_BACKWARD_READS, "gradients", "terms", "onto")
    buffers = {"dx": problem.norm.y_gradient}
    return Plan("prologue_data_gradient", reads, ("dx",), buffers, (Step(launch, (*reads, "dx")),))
