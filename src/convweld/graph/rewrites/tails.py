"""A modulation, an activation, a max-pool, a drop-path or a dropout of channels joins the pass that applies a norm."""

from convweld.graph.nodes import Graph, Node
from convweld.graph.rewrites.changes import Changes, absorbed, merged, statistics_of


def modulation(graph: Graph, op: str, role: str) -> Changes:
    """A product or a sum with one number for each channel of a sample only changes the table of a norm by sample."""
    changes: Changes = {}
    for node in (node for node in graph.nodes if node.op == op and node.settings.by_channel):
        norm, z = graph.private(node.inputs["x"], "normalize"), node.inputs["z"]
        if norm and (statistics := statistics_of(graph, norm)).settings.by_sample:
            if graph.positions.get(z, -1) < graph.positions[statistics.output]:
                changes[statistics.output] = (statistics._replace(inputs={**statistics.inputs, role: z}),)
                changes |= merged(norm, node)
    return changes


def _place_of_activation(norm: Node) -> str | None:
    tail = norm.settings
    if tail.pool or tail.after.name != "none":
        return None
    if tail.scaled or "residual" in norm.inputs:
        return "after"
    return "act" if tail.act.name == "none" else None


def activation(graph: Graph) -> Changes:
    """One straight after the norm, or one after its scale or its add."""
    changes: Changes = {}
    for node in graph.nodes:
        if node.op == "activation":
            rows, norm = (graph.private(node.inputs["x"], op) for op in ("normalize_rows", "normalize"))
            if rows and len(rows.parts) == 1 and not node.settings.is_learned:
                changes |= merged(rows, node, settings=rows.settings._replace(act=node.settings))
            elif norm and (place := _place_of_activation(norm)):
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
