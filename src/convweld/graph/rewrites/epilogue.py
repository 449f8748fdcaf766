"""A frozen norm that needs no gradient rides, with its tail, in the epilogue of the convolution before it.

normalized_product    x, weight, and a normalize's roles but y
"""

from dataclasses import replace

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import Changes
from convweld.ops.conv import passes
from convweld.runtime.registry import registry


def _without_y(node: Node) -> dict[str, str]:
    return {role: value for role, value in node.inputs.items() if role != "y"}


def frozen_norm(graph: Graph, known: Known) -> Changes:
    changes: Changes = {}
    for node in (node for node in graph.nodes if node.op == "normalize" and not known.symbolic):
        conv, norm = graph.made_by(node.inputs["y"], "product"), node.settings
        if not conv or norm.settings.batch_statistics or norm.differentiable or norm.tail.scaled or norm.tail.pool:
            continue
        problem = replace(conv.settings, epilogue=norm)
        if problem.is_depthwise or norm.tail.learns:
            continue
        kernel, reason = registry.choose(passes.OP, "forward", problem, known.requested_backend, strict=False)
        if kernel.backend != "triton":
            changes[conv.output] = f"its norm takes a pass of its own: {reason or 'the vendor was requested'}"
            continue
        statistics = graph.producers[node.inputs["statistics"]]
        inputs, parts = {**conv.inputs, **_without_y(node)}, (*conv.parts, *node.parts)
        changes[conv.output] = ()
        changes[statistics.output] = (statistics._replace(inputs=_without_y(statistics)),)
        changes[node.output] = (Node("normalized_product", inputs, node.output, problem, parts),)
    return changes
