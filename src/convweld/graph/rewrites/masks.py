"""The task that makes a Gram layer's incoming gradient applies that layer's mask too, which spares a pass."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from convweld.graph.nodes import Graph
from convweld.graph.problem import Known
from convweld.ops.conv import passes as conv_passes
from convweld.ops.conv.geometry import skips_pixels
from convweld.ops.conv.problem import is_stem
from convweld.ops.depthwise import passes as depthwise_passes
from convweld.ops.elementwise.activations import ZEROING
from convweld.runtime.registry import registry
from convweld.runtime.schedule import Task


def _masking(writer: Task, masking: Task, known: Known) -> Task | None:
    """The writer, changed to apply the mask, if its kernel can."""
    if (writer.op, writer.stage) == (depthwise_passes.OP, "gradients"):  # it reads the mask off its own input
        before = masking.problem.tail.after
        return (
            replace(writer, problem=replace(writer.problem, before=before))
            if writer.reads["x"] == masking.node
            else None
        )
    if (writer.op, writer.stage) != (conv_passes.OP, "data_gradient") or known.symbolic:
        return None
    if writer.problem.groups > 1 or is_stem(writer.problem):
        return None
    problem = replace(writer.problem, masked=True)
    if registry.choose(writer.op, writer.stage, problem, known.requested_backend, strict=False)[0].backend != "triton":
        return None
    return replace(writer, problem=problem, reads={**writer.reads, "mask": masking.reads["mask"]})


def _writers(masking: Task, writers: Mapping[str, Task], reads: Counter[str], known: Known) -> list[Task]:
    """The last writer of the gradient, and the one before it wherever that one leaves pixels as they were."""
    found: list[Task] = []
    gradient: str | None = masking.reads["gradient"]
    while gradient:
        writer = _masking(writers[gradient], masking, known) if gradient in writers and reads[gradient] == 1 else None
        if writer is None:
            return []
        found.append(writer)
        gradient = writer.reads["onto"] if writer.op == conv_passes.OP and skips_pixels(writer.problem) else None
    return found


def hand_over(tasks: Sequence[Task], graph: Graph, known: Known) -> list[Task]:
    writers = {task.writes["dx"]: task for task in tasks if "dx" in task.writes}
    reads = Counter(value for task in tasks for value in task.reads.values())
    changed: dict[str | None, Task] = {}  # by the gradient that each wrote
    spared = set()
    for task in (task for task in tasks if task.stage == "mask_gradient" and task.problem.tail.after.name in ZEROING):
        if found := _writers(task, writers, reads, known):
            changed |= {writer.writes["dx"]: writer for writer in found}
            # It writes the masked gradient itself, and the recording still shows the norm's backward.
            last = found[0]
            shown = (*last.shown, task.shown[0]._replace(kernel="fold_weight_gradient"))
            changed[last.writes["dx"]] = replace(last, writes={**last.writes, "dx": task.writes["masked"]}, shown=shown)
            spared.add(task.writes["masked"])
    return [changed.get(task.writes.get("dx"), task) for task in tasks if task.writes.get("masked") not in spared]
