"""A depthwise layer's two gradients become one task, which reads dy once."""

from collections.abc import Sequence
from dataclasses import replace

from convweld.graph.nodes import Graph
from convweld.graph.problem import Known
from convweld.ops.depthwise import passes
from convweld.runtime.registry import registry
from convweld.runtime.schedule import Task


def _joins(weight: Task, data: Task, known: Known) -> bool:
    if (weight.op, weight.stage, data.stage, data.node) != (passes.OP, "weight_gradient", "data_gradient", weight.node):
        return False
    chosen = registry.choose(passes.OP, "data_gradient", data.problem, known.requested_backend, strict=False)[0]
    has_kernel = registry.why_not_triton(passes.OP, "gradients", data.problem, known.requested_backend) is None
    return chosen.backend == "triton" and has_kernel


def join(tasks: Sequence[Task], graph: Graph, known: Known) -> list[Task]:
    found: list[Task] = []
    for task in tasks:
        if found and _joins(found[-1], task, known):
            weight = found.pop()
            reads, writes = {**weight.reads, **task.reads}, {**weight.writes, **task.writes}
            found.append(replace(task, stage="gradients", reads=reads, writes=writes))
        else:
            found.append(task)
    return found
