"""An activation or a max-pool joins the pass that applies a norm."""

from convweld.graph.nodes import Graph
from convweld.graph.rewrites.changes import Changes, absorbed


def activation(graph: Graph) -> Changes:
    """One straight after the norm, or one after its add."""
    changes: Changes = {}
    for node in graph.nodes:
        if node.op == "activation":
            norm = graph.private(node.inputs["x"], "normalize")
            if norm and norm.parts[-1].op in ("norm", "add"):
                place = "act" if norm.parts[-1].op == "norm" else "after"
                changes |= absorbed(graph, norm, node, settings=norm.settings._replace(**{place: node.settings}))
    return changes


def pool(graph: Graph) -> Changes:
    changes: Changes = {}
    for node in graph.nodes:
        if node.op == "max_pool" and node.settings.is_small and (norm := graph.private(node.inputs["x"], "normalize")):
            changes |= absorbed(graph, norm, node, settings=norm.settings._replace(pool=node.settings))
    return changes
