"""cuDNN's data gradient cannot add onto another. If a norm's backward comes next, its first pass adds them.

That pass writes the sum as it is at the tail's add, where it is the residual's gradient too. So the second pass
needs neither to read the mask nor to write that gradient.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from convweld.graph.problem import Known
from convweld.ops.conv import passes
from convweld.ops.conv.geometry import is_product
from convweld.ops.elementwise.activations import Activation
from convweld.runtime.memory import Form
from convweld.runtime.registry import registry
from convweld.runtime.schedule import Task, without


def _adds_in_a_pass_of_its_own(task: Task, known: Known) -> bool:
    if (task.op, task.stage) != (passes.OP, "data_gradient") or "onto" not in task.reads or known.symbolic:
        return False
    if is_product(task.problem) and task.problem.overwrites:
        return False
    problems = task.problem, replace(task.problem, accumulates=False)
    chosen = (registry.choose(task.op, task.stage, each, known.requested_backend, strict=False)[0] for each in problems)
    return all(kernel.backend != "triton" for kernel in chosen)


def into_norms(tasks: Sequence[Task], known: Known, forms: dict[str, Form]) -> list[Task]:
    found, reads = list(tasks), Counter(value for task in tasks for value in task.reads.values())
    last_passes = {task.node: index for index, task in enumerate(tasks) if task.stage == "input_gradient"}
    for index, (conv, sums) in enumerate(itertools.pairwise(tasks)):
        if sums.stage != "sums" or sums.node not in last_passes or not _adds_in_a_pass_of_its_own(conv, known):
            continue
        total, last, tail = conv.writes["dx"], found[last_passes[sums.node]], sums.problem.tail
        if sums.reads["gradient"] != total or tail.pool:
            continue
        part, writes = f"{total}.part", last.writes
        forms[part] = forms[total]
        if tail.after.name != "none":
            residual = writes.get("residual_gradient")
            if reads[total] != 2:
                continue
            if residual and not tail.residual_normed and forms[residual] == forms[total]:
                total, writes = residual, without(writes, "residual_gradient")
        problem = replace(conv.problem, accumulates=False)
        found[index] = replace(conv, problem=problem, reads=without(conv.reads, "onto"), writes={"dx": part})
        parts = {"gradient": part, "more": conv.reads["onto"]}
        found[index + 1] = replace(sums, reads={**sums.reads, **parts}, writes={**sums.writes, "total": total})
        unread = ("mask", "after_slopes") if tail.residual_normed else ("mask", "after_slopes", "residual")
        found[last_passes[sums.node]] = replace(
            last, problem=replace(last.problem, tail=tail._replace(after=Activation())),
            reads={**without(last.reads, *unread), "gradient": total}, writes=writes,
        )  # fmt: skip
    return found
