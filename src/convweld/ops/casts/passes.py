"""Several weights' copies in the registry: copies(x0, x1, …) -> out0, out1, …"""

from torch import Tensor

from convweld.ops.casts.problem import CastsProblem
from convweld.ops.common.tensors import FLOATS
from convweld.runtime.registry import Deferred, Kernel, registry
from convweld.runtime.steps import Plan, Step

OP = "casts"


def plan_of(problem: CastsProblem, kernel: str, step: Step) -> Plan:
    buffers = dict(zip(problem.writes, problem.targets, strict=True))
    return Plan(kernel, problem.reads, problem.writes, buffers, (step,))


def _copy_pairs(*tensors: Tensor) -> None:
    for source, target in zip(tensors, tensors[len(tensors) // 2 :], strict=False):
        target.copy_(source)


def _by_torch(problem: CastsProblem) -> Plan:
    return plan_of(problem, "copies", Step(_copy_pairs, problem.reads + problem.writes))


def _refusals(problem: CastsProblem) -> list[str]:
    return [] if problem.sources[0].dtype in FLOATS else [f"no kernel for {problem.sources[0].dtype}"]


_ours = Deferred("convweld.ops.casts.launch:copies")
registry.register(Kernel(OP, "copies", "triton", "cast_weights", _ours, FLOATS, refuses=_refusals))
registry.register(Kernel(OP, "copies", "reference", "copies", _by_torch))
