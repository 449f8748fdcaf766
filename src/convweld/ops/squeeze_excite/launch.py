"""A gated layer's plans. Batch norm's two finalizes run between them."""

from typing import Any

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block
from convweld.ops.elementwise.activations import Activation
from convweld.ops.norm.configs import Tile
from convweld.ops.squeeze_excite import configs
from convweld.ops.squeeze_excite.kernels import maps, network
from convweld.ops.squeeze_excite.problem import GATE_PARAMETERS, GateProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form, table_form
from convweld.runtime.steps import Plan, Step, joined


def _over_map(kernel: Any, problem: GateProblem, tile: Tile) -> Launch:
    samples, channels, height, width = problem.norm.shape
    block_channels = fitting_block(channels, 16, tile.widest)
    block_pixels, strips = tile.elements // block_channels, samples * ceil_div(channels, block_channels)
    cuts = ceil_div(height * width, block_pixels)
    own = {"pitch": problem.table.pitch, "factors": problem.table.factors, "OUT_PITCH": problem.norm.pitch}
    if tile.programs_per_processor:
        cuts = max(1, min(cuts // 4, tile.programs_per_processor * problem.device.processors // strips, 32))
        own = {"segments": cuts, "STAGES": tile.stages if problem.device.kind == "cuda" else 1}
    return Launch(
        kernel, problem.device, (strips * cuts,), pixels=height * width, channels=channels, **own,
        ACT=tuple(problem.norm.tail.act), ALIGN=alignment(channels), BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels, num_warps=problem.device.warps(tile.threads),
    )  # fmt: skip


def _over_sums(kernel: Any, problem: GateProblem, segments: int, **own: Any) -> Launch:
    samples, channels, height, width = problem.norm.shape
    return Launch(
        kernel, problem.device, (samples, ceil_div(channels, 256)), pixels=height * width, channels=channels,
        segments=segments, pitch=problem.table.pitch, **own, BLOCK=256, num_warps=problem.device.warps(128),
    )  # fmt: skip


def _layer(kernel: Any, problem: GateProblem, inputs: int, outputs: int, **own: Any) -> Launch:
    samples, block = problem.norm.shape[0], configs.NETWORK_BLOCK
    rows, deep, wide = (ceil_div(count, block) for count in (samples, inputs, outputs))
    return Launch(
        kernel, problem.device, (rows * wide if kernel is network.gate_layer else (rows + wide) * deep,),
        samples=samples, inputs=inputs, outputs=outputs, pitch=problem.table.pitch, **own,
        TF32=problem.tf32, BLOCK=block, BLOCK_DEPTH=configs.NETWORK_DEPTH, num_warps=problem.device.warps(128),
        num_stages=3,
    )  # fmt: skip


def _network(problem: GateProblem) -> tuple[dict[str, int], dict[str, int]]:
    """The sizes of the small network's two layers, and their columns in the table."""
    table, channels = problem.table, problem.norm.channels
    return (
        {"inputs": channels, "outputs": problem.hidden, "source": 0, "target": table.reduced},
        {"inputs": problem.hidden, "outputs": channels, "source": table.hidden, "target": table.logits},
    )


def _merge(problem: GateProblem, segments: int) -> Launch:
    return _over_sums(network.gate_merge, problem, segments, logits=problem.table.logits, SQUASH=tuple(problem.squash))


def _sums(problem: GateProblem, gradient: str | None) -> Plan:
    """The pass over the map, which leaves each sample's sums in parts."""
    launch = _over_map(maps.gate_sums, problem, configs.sums_tile(problem, bool(gradient)))
    form = table_form(problem.norm.shape[0], launch.arguments["segments"], 5 if gradient else 1, problem.norm.channels)
    reads, step = ("y", "statistics"), Step(launch, ("y", "statistics", gradient, "sample_sums"))
    return Plan(
        "gate_sums", (gradient, *reads) if gradient else reads, ("sample_sums",), {"sample_sums": form}, (step,)
    )


def factors(problem: GateProblem) -> Plan:
    """The table of the small network's values."""
    (first, second), squeeze, table = _network(problem), _sums(problem, None), problem.table
    reduce = _layer(network.gate_layer, problem, **first, activated=table.hidden, ACT=tuple(problem.act))
    expand = _layer(network.gate_layer, problem, **second, activated=table.factors, ACT=tuple(problem.squash))
    steps = (
        *squeeze.steps,
        Step(_merge(problem, squeeze.buffers["sample_sums"].shape[1]), ("sample_sums", "values", None)),
        Step(reduce, ("values", "reduce_weight", "reduce_bias")),
        Step(expand, ("values", "expand_weight", "expand_bias")),
    )
    buffers = {**squeeze.buffers, "values": problem.values}
    return Plan("gate_layer", (*squeeze.reads, *GATE_PARAMETERS), ("values",), buffers, steps)


def forward(problem: GateProblem) -> Plan:
    launch, norm = _over_map(maps.gate_apply, problem, configs.elementwise_tile(problem, False)), problem.norm
    reads, buffers = ("y", "statistics", "values"), {"out": map_form(norm.shape, norm.out_dtype, norm.pitch)}
    scale = Plan("gate_apply", reads, ("out",), buffers, (Step(launch, (*reads, "out")),))
    return joined(scale.kernel, factors(problem), scale)


def after_sums(problem: GateProblem, segments: int) -> Plan:
    """From each sample's sums, in so many parts: the table of the values' gradients, the norm's sums, and the
    gradients of the gate's parameters."""
    (first, second), table = _network(problem), problem.table
    backward, tables = network.gate_layer_gradients, ("values", "gradients")
    expand = _layer(backward, problem, **second, before=table.reduced, BEFORE=tuple(problem.act))
    reduce = _layer(backward, problem, **first, before=0, BEFORE=tuple(Activation()))
    of_norm = _over_sums(network.gate_norm_sums, problem, segments, factors=table.factors)
    steps = (
        Step(_merge(problem, segments), ("sample_sums", *tables)),
        Step(expand, (*tables, "expand_weight", "expand_weight_gradient", "expand_bias_gradient")),
        Step(reduce, (*tables, "reduce_weight", "reduce_weight_gradient", "reduce_bias_gradient")),
        Step(of_norm, ("sample_sums", *tables, "sums")),
    )
    samples, channels = problem.norm.shape[:2]
    buffers = {"gradients": problem.values, "sums": table_form(samples, 2, channels)}
    writes = ("gradients", "sums", *(f"{role}_gradient" for role in GATE_PARAMETERS))
    return Plan(
        "gate_layer_gradients", ("sample_sums", "values", "reduce_weight", "expand_weight"), writes, buffers, steps
    )


def network_gradients(problem: GateProblem) -> Plan:
    sums = _sums(problem, "gradient")
    return joined("gate_input_gradient", sums, after_sums(problem, sums.buffers["sample_sums"].shape[1]))


def input_gradient(problem: GateProblem) -> Plan:
    launch = _over_map(maps.gate_input_gradient, problem, configs.elementwise_tile(problem, True))
    reads = ("gradient", "y", "statistics", "values", "gradients", "terms")
    return Plan("gate_input_gradient", reads, ("dy",), {"dy": problem.norm.y_gradient}, (Step(launch, (*reads, "dy")),))
