"""Weights are narrowed together, in one launch, at the start of forward."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch

from convweld.graph.problem import Known
from convweld.ops.elementwise import passes as elementwise
from convweld.runtime.memory import Form, has_strides
from convweld.runtime.schedule import Task


def together(tasks: Sequence[Task], known: Known, forms: Mapping[str, Form], saved: Collection[str]) -> list[Task]:
    """Only copies that backward reads, so that making them early costs no memory."""
    weights = known.problem.given.keys() - set(known.problem.graph.batched)
    groups: defaultdict[tuple[torch.dtype, torch.dtype], list[Task]] = defaultdict(list)
    rest = []
    for task in tasks:
        source, target = task.reads.get("x", ""), task.writes.get("out", "")
        is_cast = (task.op, task.stage) == (elementwise.OP, "copy") and source in weights and target in saved
        if is_cast and not known.symbolic and has_strides(forms[source], forms[target].strides):
            groups[forms[source].dtype, forms[target].dtype].append(task)
        else:
            rest.append(task)
    return [*(_joined(group, known, forms) for group in groups.values()), *rest]


def _joined(copies: Sequence[Task], known: Known, forms: Mapping[str, Form]) -> Task:
    if len(copies) == 1:
        return copies[0]
    reads = {f"x{index}": copy.reads["x"] for index, copy in enumerate(copies)}
    writes = {f"out{index}": copy.writes["out"] for index, copy in enumerate(copies)}
    problem = elementwise.CopiesProblem(known.device, tuple(forms[value] for value in writes.values()))
    return Task(elementwise.OP, "copies", problem, reads, writes, copies[0].node)
