"""An activation, a max-pool, a drop-path or a dropout of channels joins the pass that applies a norm."""

from convweld.graph.nodes import Graph
from convweld.graph.rewrites.changes import Changes, absorbed


def activation(graph: Graph) -> Changes:
    """One straight after the norm, or one after its scale or its add."""
    changes: Changes = {}
    for node in graph.nodes:
        if node.op == "activation":
            norm = graph.private(node.inputs["x"], "normalize")
            if norm and norm.parts[-1].op in ("norm", "scale", "add"):
                place = "act" if norm.parts[-1].op == "norm" else "after"
                slopes = {f"{place}_slopes": node.inputs["slopes"]} if node.settings.is_learned else {}
                tail = norm.settings._replace(**{place: node.settings})
                changes |= absorbed(graph, norm, node, inputs={**norm.inputs, **slopes}, settings=tail)
    return changes


def scale(graph: Graph) -> Changes:
    changes: Changes = {}
    for node in graph.nodes:
        if node.op == "scale" and (norm := graph.private(node.inputs["x"], "normalize")) and not norm.settings.pool:
            inputs = {**norm.inputs, "sample_scale": node.inputs["scale"]}
            tail = norm.settings._replace(scaled=True, by_channel=node.settings.by_channel)
            changes |= absorbed(graph, norm, node, inputs=inputs, settings=tail)
    return changes


def pool(graph: Graph) -> Changes:
    changes: Changes = {}
    for node in graph.nodes:
        norm = graph.private(node.inputs["x"], "normalize") if node.op == "max_pool" else None
        if norm and node.settings.is_small and not norm.settings.learns:
            changes |= absorbed(graph, norm, node, settings=norm.settings._replace(pool=node.settings))
    return changes
