"""A Gram layer: its moments from the input, its product with the norm in the epilogue, and their backward."""

from dataclasses import replace

from convweld.graph.nodes import Node
from convweld.graph.tasks import conv, norm
from convweld.graph.tasks.builder import Backward, Builder, Forward, Gradient
from convweld.ops.conv.passes import OP as CONV
from convweld.ops.elementwise.activations import MASKED
from convweld.ops.gram.passes import OP
from convweld.ops.norm.passes import OP as NORM
from convweld.ops.norm.problem import Tail
from convweld.runtime.schedule import Shown


def _spread(tasks: Builder, node: Node) -> str | None:
    trains = node.settings.norm.settings.batch_statistics
    return tasks.value(f"{node.output}.spread", node.settings.spread) if trains else None


def _lost(tasks: Builder, node: Node) -> str | None:
    return _spread(tasks, node) and tasks.value(f"{node.output}.lost", node.settings.lost)


def _statistics(tasks: Builder, node: Node) -> Node:
    return tasks.graph.readers[node.output][0][0]


def moments(tasks: Forward, node: Node) -> None:
    reads = conv.prepare(tasks, node)._asdict() | {"eps": _statistics(tasks, node).inputs["eps"]}
    if spread := _spread(tasks, node):
        tasks.moments[node.output] = f"{node.output}.moments"
        writes = {"moments": tasks.moments[node.output], "spread": spread, "lost": _lost(tasks, node)}
        tasks.task(node, OP, "moments", node.settings, reads, writes)


def forward(tasks: Forward, node: Node) -> None:
    main, shortcut = tasks.graph.producers[node.inputs["y"]], tasks.graph.made_by(node.inputs.get("residual"), "gram")
    reads = {role: value for role, value in node.inputs.items() if role != "y"} | conv.operands(tasks, main)._asdict()
    if shortcut:
        reads["residual"], reads["shortcut_w"] = conv.operands(tasks, shortcut)
    mask = tasks.if_saved(f"{node.output}.mask")
    epilogue = replace(node.settings, differentiable=mask is not None)
    problem = replace(
        main.settings.conv,
        moments=False,
        epilogue=epilogue,
        paired=shortcut is not None,
        pitch=tasks.pitch(node.output),
    )
    shown = []
    for layer in filter(None, (main, shortcut)):
        kernel = "fold_moments" if _spread(tasks, layer) else None
        shown += [Shown(CONV, None, layer.output), norm.shown_as(_statistics(tasks, layer), kernel)]
    tasks.task(node, CONV, "forward", problem, reads, {"y": node.output, "mask": mask}, *shown)


def through_mask(tasks: Backward, node: Node) -> None:
    """The masked gradient stands in for that of the y that is not stored, and is the residual's own. A smooth
    activation is left to the layer's weight gradient."""
    problem, gradient, residual = node.settings, tasks.complete(node.output), node.inputs.get("residual")
    masks = problem.tail.after.name in MASKED
    if masks:
        reads = {"gradient": gradient, "mask": tasks.value(f"{node.output}.mask", problem.mask)}
        gradient = tasks.new_gradient(node.output)
        tasks.task(
            node,
            NORM,
            "mask_gradient",
            problem,
            reads,
            {"masked": gradient},
            norm.shown_as(tasks.graph.producers[node.inputs["statistics"]]),
        )
    for y, role in (node.inputs["y"], "statistics"), (residual, "residual_statistics"):
        layer = tasks.graph.made_by(y, "gram")
        if y and layer and tasks.needs(tasks.graph.producers[node.inputs[role]].parts[0].output):
            tasks.gradients[y] = Gradient(gradient, disposable=False)
    if residual and problem.tail.residual_normed and not tasks.graph.made_by(residual, "gram"):
        statistics = tasks.graph.producers[node.inputs["residual_statistics"]]
        alone = Node("normalize", {"y": residual, "statistics": statistics.output}, statistics.parts[0].output)
        tail = Tail(fixed=not norm.needs_sums(tasks, statistics))
        norm.through_norm(tasks, alone, replace(statistics.settings, tail=tail), gradient)
    elif not problem.tail.residual_normed:
        tasks.give(node, residual, gradient, disposable=masks)


def backward(tasks: Backward, node: Node) -> None:
    problem, statistics, source = node.settings, _statistics(tasks, node), node.inputs["x"]
    spread, dw = _spread(tasks, node), tasks.new_gradient(node.inputs["weight"])
    reads = {**conv.operands(tasks, node)._asdict(), "dy": tasks.complete(node.output), "spread": spread}
    reads["statistics"] = statistics.output
    between = {"matrix": f"{node.output}.matrix", "terms": spread and f"{node.output}.terms"}
    writes = {**between, "dw": dw, **norm.parameter_gradients(tasks, statistics)}
    own = reads | {"lost": _lost(tasks, node)}
    if problem.is_smooth:
        own["gradient"] = own.pop("dy")
        reads["dy"] = writes["dy"] = tasks.new_gradient(node.output)
    tasks.task(node, OP, "weight_gradient", problem, own, writes, Shown(CONV))
    if problem.norm.tail.after.name not in MASKED:  # else the task that applied the mask has shown it
        norm.show(tasks, "fold_weight_gradient", statistics)
    tasks.give(node, node.inputs["weight"], dw)
    if tasks.needs(source):
        onto = tasks.take_dense(source, problem.dtype)
        dx = tasks.new_gradient(source)
        reads |= {**between, "onto": onto.name if onto else None}
        tasks.task(node, OP, "data_gradient", problem, reads, {"dx": dx}, Shown(CONV))
        tasks.give(node, source, dx)
