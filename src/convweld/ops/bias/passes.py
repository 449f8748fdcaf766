"""The bias's passes in the registry."""

from convweld.ops.bias.problem import BiasProblem
from convweld.ops.common import rows
from convweld.ops.common.tensors import FLOATS
from convweld.runtime.registry import Deferred, Kernel, registry

OP = "bias"


def _refusals(problem: BiasProblem) -> list[str]:
    return rows.refusals(problem.shape)


for _stage in ("forward", "input_gradient", "bias_gradient"):
    _build = Deferred(f"convweld.ops.bias.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", f"bias_{_stage}", _build, FLOATS, refuses=_refusals))
