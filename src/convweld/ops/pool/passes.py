"""The max-pool's passes in the registry. Where a norm's tail ends in a pool, they take the place of the norm's own."""

from convweld.ops.common import rows
from convweld.ops.common.tensors import FLOATS
from convweld.ops.norm.passes import OP, refusals
from convweld.ops.norm.problem import NormProblem
from convweld.ops.pool.problem import MaxPool
from convweld.ops.resample.passes import POOL
from convweld.ops.resample.problem import WindowProblem
from convweld.runtime.registry import Deferred, Kernel, registry


def _pools(problem: NormProblem) -> bool:
    return problem.tail.pool is not None


def _is_alone(problem: object) -> bool:
    return isinstance(problem, WindowProblem) and isinstance(problem.settings, MaxPool)


def _refusals(problem: WindowProblem[MaxPool]) -> list[str]:
    return rows.refusals(problem.input, problem.output)


for _stage in ("forward", "input_gradient"):
    _build = Deferred(f"convweld.ops.pool.launch:{_stage}")
    registry.register(
        Kernel(OP, _stage, "triton", f"norm_pool_{_stage}", _build, FLOATS, refuses=refusals, covers=_pools, priority=1)
    )
    _build = Deferred(f"convweld.ops.pool.launch:{_stage}_alone")
    registry.register(
        Kernel(POOL, _stage, "triton", "max_pool", _build, FLOATS, refuses=_refusals, covers=_is_alone, priority=1)
    )
