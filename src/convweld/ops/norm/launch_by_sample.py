"""The plans in which group and instance norm differ from batch norm: the finalizes."""

from typing import Any

from torch import Tensor

from convweld.ops.common.sizes import ceil_div
from convweld.ops.norm import configs
from convweld.ops.norm.kernels import by_sample
from convweld.ops.norm.launch import PARAMETER_GRADIENTS, over_parts
from convweld.ops.norm.problem import BY_SAMPLE_ROLES, NormProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import table_form
from convweld.runtime.steps import Length, Plan, Step


def _over_groups(kernel: Any, problem: NormProblem, **arguments: Any) -> Launch:
    block, samples, size = configs.group_block(problem), problem.segments, problem.group_size
    return Launch(
        kernel, problem.device, (samples * ceil_div(problem.channels // size, block["GROUPS"]),), **arguments,
        samples=samples, channels=problem.channels, size=size, **block, num_warps=problem.device.warps(128),
    )  # fmt: skip


def _advance(seen: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float) -> None:
    """Towards the average over the instances."""
    for running, new in zip((running_mean, running_var), seen.mean(0), strict=True):
        running.copy_((1 - momentum) * running.float() + momentum * new)


def statistics(problem: NormProblem) -> Plan:
    operands, running = ("weight", "bias", "conv_bias", *BY_SAMPLE_ROLES, "eps"), ("running_mean", "running_var")
    finalize = _over_groups(by_sample.norm_sample_finalize, problem)
    buffers = {"statistics": problem.statistics}
    steps = [Step(finalize, ("moments", "statistics", "seen", *operands, Length("moments")))]
    if problem.tracks:
        buffers["seen"] = table_form(problem.segments, 2, problem.channels)
        steps.append(Step(_advance, ("seen", *running, "momentum")))
    return Plan(
        "norm_sample_finalize", ("moments", *operands, *running, "momentum"), ("statistics",), buffers, (*steps,)
    )


def terms(problem: NormProblem) -> Plan:
    reads, own = ("sums", "statistics", "weight", "bias", "gain"), tuple(f"{role}_gradient" for role in BY_SAMPLE_ROLES)
    finalize = _over_groups(
        by_sample.norm_sample_gradient_finalize, problem, sample_rows=problem.rows // problem.segments
    )
    steps = (
        Step(finalize, (*reads, "terms", "shares", *own, Length("sums"))),
        Step(
            over_parts(by_sample.norm_parameter_gradients, problem), ("shares", *PARAMETER_GRADIENTS, Length("shares"))
        ),
    )
    buffers = {
        role: table_form(problem.segments, count, problem.channels) for role, count in (("terms", 2), ("shares", 3))
    }
    return Plan("norm_sample_gradient_finalize", reads, ("terms", *PARAMETER_GRADIENTS, *own), buffers, steps)
