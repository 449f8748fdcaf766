"""Frozen norms' statistics depend on no map, so several are made in one launch, where the first of them is needed."""

from collections.abc import Hashable, Mapping, Sequence

from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import grouped
from convweld.ops.common.slots import SLOTS, in_slot
from convweld.ops.norm.passes import OP
from convweld.ops.norm.problem import FROZEN_ROLES, FrozenNorms
from convweld.runtime.memory import Form
from convweld.runtime.schedule import Task


def _reads(task: Task) -> dict[str, str]:
    return {role: task.reads[role] for role in FROZEN_ROLES if role in task.reads}


def together(tasks: Sequence[Task], known: Known, forms: Mapping[str, Form]) -> list[Task]:
    graph = known.problem.graph
    unchanging = {*graph.inputs, *graph.scalars}.difference(graph.advanced)

    def kind(task: Task) -> Hashable:
        if (task.op, task.stage) != (OP, "statistics") or task.problem.settings.batch_statistics or known.symbolic:
            return None
        dtypes = tuple((role, value in forms and forms[value].dtype) for role, value in _reads(task).items())
        return unchanging.issuperset(_reads(task).values()) and dtypes

    return [_joined(group, known) for group in grouped(tasks, kind, lambda group, _: len(group) < SLOTS)]


def _joined(group: Sequence[Task], known: Known) -> Task:
    if len(group) == 1:
        return group[0]
    problem = FrozenNorms(known.device, group[0].problem.dtype, tuple(task.problem.channels for task in group))
    reads = {in_slot(role, slot): value for slot, task in enumerate(group) for role, value in _reads(task).items()}
    writes = {in_slot("statistics", slot): task.writes["statistics"] for slot, task in enumerate(group)}
    shown = tuple(each for task in group for each in task.shown)
    return Task(OP, "frozen_statistics", problem, reads, writes, group[0].node, shown)
