"""A narrow map is not kept for the next layer's weight gradient: its own backward writes it again.

A bottleneck's narrow maps are a ninth of what it keeps, and writing one again is a hundredth of its traffic.
"""

from collections.abc import Sequence
from dataclasses import replace

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.ops.conv import passes
from convweld.runtime.schedule import Task


def _next_convolution(graph: Graph, norm: Node) -> Node | None:
    """The one reader of a norm's output, if that is a convolution and the norm's tail is only an activation."""
    readers, tail = graph.readers.get(norm.output, []), norm.settings.tail
    follows = len(readers) == 1 and readers[0][0].op in ("product", "gram")
    return (
        readers[0][0]
        if follows and tail.act.name != "none" and not (tail.residual or tail.pool or tail.scaled)
        else None
    )


def _is_narrow(graph: Graph, norm: Node, known: Known) -> bool:
    """Whether it lies inside a bottleneck: the next layer, or the one after it, has at least twice its channels."""
    if not (conv := _next_convolution(graph, norm)):
        return False
    following = graph.readers[conv.output][-1][0]
    if following.op == "normalize":
        conv = _next_convolution(graph, following) or conv
    return 2 * norm.settings.channels <= known.forms[conv.output].shape[1]


def narrow_inputs(tasks: Sequence[Task], graph: Graph, known: Known) -> list[Task]:
    norms = (graph.made_by(task.node, "normalize") for task in tasks if task.stage == "input_gradient")
    remade = {norm.output for norm in norms if norm and _is_narrow(graph, norm, known)}
    waiting: dict[str, Task] = {}
    found = []
    for task in tasks:
        if (task.op, task.stage) == (passes.OP, "weight_gradient") and task.reads["x"] in remade:
            waiting[task.reads["x"]] = task
        elif task.stage == "input_gradient" and (weight := waiting.pop(task.node, None)):
            # The value keeps its name, and so its form. Written in backward, it is no longer saved.
            found += [replace(task, writes={**task.writes, "activated": task.node}), weight]
        else:
            found.append(task)
    return found
