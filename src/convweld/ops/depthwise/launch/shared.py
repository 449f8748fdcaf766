"""What the families' plans have in common."""

from collections.abc import Callable

from torch import Tensor

from convweld.ops.common.sizes import ceil_div
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.kernels.partials import depthwise_add_parts
from convweld.ops.depthwise.problem import DepthwiseProblem, Filtering
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import Form, has_strides, table_form
from convweld.runtime.steps import Plan, Step

Work = tuple[list[Step], dict[str, Form]]  # steps, and the buffers that they write
# Given a problem, one of its two filterings, and the roles of the source and the target. It also reads "w" and "bias".
Filter = Callable[[DepthwiseProblem, Filtering, str, str], Work]


def filtered_forward(family: str, work: Filter, problem: DepthwiseProblem) -> Plan:
    steps, buffers = work(problem, problem.forward, "x", "y")
    buffers["y"] = problem.written(problem.output)
    return Plan(family, ("x", "w", "bias"), ("y", "moments"), buffers, tuple(steps))


def filtered_data_gradient(family: str, work: Filter, problem: DepthwiseProblem) -> Plan:
    steps, buffers = work(problem, problem.data_gradient, "dy", "dx")
    buffers["dx"] = problem.written(problem.input)
    added = [Step(Tensor.add_, ("dx", "onto"))] if problem.accumulates else []
    return Plan(family, ("dy", "w", "onto"), ("dx",), buffers, (*steps, *added))


def add_parts(problem: DepthwiseProblem, parts: int, *, weight: bool, bias: bool) -> Work:
    """The last step of every weight and bias gradient: adding up the programs' sums, which are in "partial"."""
    filters, taps = problem.weight[0], problem.taps if weight else 0
    slots, block_parts = configs.slots(taps), 16 if parts <= 32 else 256
    block_slots = 4096 // block_parts
    # The kernel knows rows and columns of taps. In 3-D the rows run on from plane to plane, which needs them in order.
    row_major = table_form(*problem.weight, dtype=problem.weight_dtype)
    strides = problem.weight_strides if problem.forward.depth is None else row_major.strides
    launch = Launch(
        depthwise_add_parts, problem.device, (ceil_div(filters * slots, block_slots),), parts=parts, channels=filters,
        channel_stride=strides[0], row_stride=strides[-2], column_stride=strides[-1],
        TAPS=taps, ROW_TAPS=problem.weight[-1], SLOTS=slots,
        BLOCK_PARTS=block_parts, BLOCK_SLOTS=block_slots, num_warps=problem.device.warps(256),
    )  # fmt: skip
    buffers = {"partial": table_form(parts, filters, slots)}
    if weight:
        buffers["dw"] = problem.weight_gradient
    if bias and problem.bias_dtype:
        buffers["db"] = table_form(filters, dtype=problem.bias_dtype)
    if weight and not has_strides(problem.weight_gradient, strides):
        steps = [Step(launch, ("partial", "dw in order", "db")), Step(Tensor.copy_, ("dw", "dw in order"))]
        return steps, buffers | {"dw in order": row_major}
    return [Step(launch, ("partial", "dw", "db"))], buffers
