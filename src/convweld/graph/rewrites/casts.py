"""Weights are narrowed several at a time, where the first of them is needed."""

from collections.abc import Collection, Hashable, Mapping, Sequence

from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import grouped
from convweld.ops.casts.passes import OP
from convweld.ops.casts.problem import CastsProblem, walk
from convweld.ops.common.slots import SLOTS
from convweld.ops.elementwise import passes as elementwise
from convweld.runtime.memory import Form
from convweld.runtime.schedule import Task

_MOST_EARLY_BYTES = 8 * 2**20  # of the copies that backward does not keep, which take memory only by being made early


def together(tasks: Sequence[Task], known: Known, forms: Mapping[str, Form], saved: Collection[str]) -> list[Task]:
    weights = known.problem.given.keys() - set(known.problem.graph.batched)

    def kind(task: Task) -> Hashable:
        if (task.op, task.stage) != (elementwise.OP, "copy") or task.reads["x"] not in weights or known.symbolic:
            return None
        source, target = forms[task.reads["x"]], forms[task.writes["out"]]
        return walk(source, target) and (source.dtype, target.dtype)

    def has_room(group: Sequence[Task], cast: Task) -> bool:
        early = (each.writes["out"] for each in (*group[1:], cast))
        return len(group) < SLOTS and sum(forms[out].nbytes for out in early if out not in saved) <= _MOST_EARLY_BYTES

    return [_joined(group, known, forms) for group in grouped(tasks, kind, has_room)]


def _joined(copies: Sequence[Task], known: Known, forms: Mapping[str, Form]) -> Task:
    if len(copies) == 1:
        return copies[0]
    sources, targets = [copy.reads["x"] for copy in copies], [copy.writes["out"] for copy in copies]
    problem = CastsProblem(known.device, *(tuple(forms[value] for value in each) for each in (sources, targets)))
    reads, writes = dict(zip(problem.reads, sources, strict=True)), dict(zip(problem.writes, targets, strict=True))
    return Task(OP, "copies", problem, reads, writes, copies[0].node)
