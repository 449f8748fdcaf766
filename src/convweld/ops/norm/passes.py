"""The norms' passes in the registry."""

from collections.abc import Callable
from typing import Any

from convweld.ops.common import rows
from convweld.ops.common.tensors import FLOATS
from convweld.ops.norm import configs, reference
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.registry import Deferred, Kernel, registry

OP = "batch_norm"


def refusals(problem: NormProblem) -> list[str]:
    if reasons := rows.refusals(problem.shape):
        return reasons
    if problem.group_size > configs.LARGEST_GROUP:
        return [f"a group has more than {configs.LARGEST_GROUP} channels"]
    return [] if problem.out_dtype in FLOATS else [f"no kernel for {problem.out_dtype}"]


def _is_by_sample(problem: NormProblem) -> bool:
    return problem.settings.by_sample


def _reference(problem: NormProblem) -> Callable[..., Any]:
    return reference.norm


_BACKWARD = ("sums", "terms", "input_gradient", "mask_gradient", "act_gradient", "after_gradient")
for _stage in ("moments", "merge", "statistics", "forward", *_BACKWARD):
    _ours = Deferred(f"convweld.ops.norm.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", f"norm_{_stage}", _ours, FLOATS, refuses=refusals))
for _stage in ("statistics", "terms"):
    _ours = Deferred(f"convweld.ops.norm.launch_by_sample:{_stage}")
    registry.register(
        Kernel(
            OP,
            _stage,
            "triton",
            f"norm_sample_{_stage}",
            _ours,
            FLOATS,
            refuses=refusals,
            covers=_is_by_sample,
            priority=1,
        )
    )
_ours = Deferred("convweld.ops.norm.launch:frozen_statistics")
registry.register(Kernel(OP, "frozen_statistics", "triton", "norm_frozen_statistics", _ours))
# The reference is the whole norm, and autograd differentiates it.
registry.register(Kernel(OP, "forward", "reference", "torch_batch_norm", _reference))
