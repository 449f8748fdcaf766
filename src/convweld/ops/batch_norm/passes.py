"""Batch norm's kernels in the registry, and the planning of its two passes."""

from collections.abc import Callable
from typing import Any

from convweld.ops.batch_norm import reference
from convweld.ops.batch_norm.problem import NormProblem
from convweld.ops.common.tensors import FLOATS
from convweld.runtime.registry import Deferred, Kernel, Stage, registry


def _refusals(problem: NormProblem) -> list[str]:
    if not problem.rows or not problem.channels:
        return ["the batch is empty"]
    if problem.rows > 2**31 - 2**22:
        return ["too many pixels for 32-bit indices"]
    return [] if problem.out_dtype in FLOATS else [f"no kernel for {problem.out_dtype}"]


def _reference(problem: NormProblem) -> Callable[..., Any]:
    return reference.batch_norm


for _stage in ("forward", "backward"):
    _ours = Deferred(f"convweld.ops.batch_norm.launch:{_stage.title()}")
    registry.register(Kernel("batch_norm", _stage, "triton", f"norm_{_stage}", _ours, FLOATS, refuses=_refusals))
# Autograd differentiates the reference, so it has no backward of its own.
registry.register(Kernel("batch_norm", "forward", "reference", "torch_batch_norm", _reference))


def why_reference(problem: NormProblem, named: str | None) -> str | None:
    """None if our kernels serve this norm; else the reason, which is empty if the reference was asked for."""
    kernel, reason = registry.choose("batch_norm", "forward", problem, named, strict=False)
    return None if kernel.backend == "triton" else reason


def plan_passes(problem: NormProblem, named: str | None) -> tuple[Stage, Stage]:
    return (
        registry.plan("batch_norm", "forward", problem, named, strict=False),
        registry.plan("batch_norm", "backward", problem, named, strict=False),
    )
