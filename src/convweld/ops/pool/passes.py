"""The pooling passes in the registry. They take the place of a norm's own where its tail ends in a pool."""

from convweld.ops.common.tensors import FLOATS
from convweld.ops.norm.passes import OP, refusals
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.registry import Deferred, Kernel, registry


def _pools(problem: NormProblem) -> bool:
    return problem.tail.pool is not None


for _stage in ("forward", "input_gradient"):
    _build = Deferred(f"convweld.ops.pool.launch:{_stage}")
    registry.register(
        Kernel(OP, _stage, "triton", f"norm_pool_{_stage}", _build, FLOATS, refuses=refusals, covers=_pools, priority=1)
    )
