"""The long form of `explain`'s report: every fused layer, its kernels, and every case by itself."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from convweld.fusion.findings import AS_WRITTEN, BREAKS, COPIES, LEFT, NOT_REPLAYED, Case, Findings
from convweld.fusion.observer import Ran
from convweld.fusion.recognize import is_norm
from convweld.graph import rewrites
from convweld.graph.nodes import Graph, Node
from convweld.runtime.context import Call

_LAYERS_A_LINE = 4
_NORMS = {"batch": "norm", "group": "group norm", "instance": "instance norm", "scale": "layer scale"}
_OTHER_LAYERS = {
    "interpolate": "upsample",
    "avg_pool": "average pool",
    "max_pool": "max-pool",
    "cat": "concatenate",
    "transposed": "transposed conv",
}


def _tail(node: Node) -> Any:
    return node.settings.tail if node.op == "gate" else node.settings


def _lines_of_layers(graph: Graph) -> list[list[Node]]:
    """The nodes that apply norms, in short runs of layers that follow each other. An add or a pool ends a run."""
    runs: dict[str, list[Node]] = {}
    for node in (node for node in graph.nodes if node.op in ("normalize", "gate")):
        conv, run = graph.made_by(node.inputs["y"], "product"), []
        if conv and len(graph.readers[conv.inputs["x"]]) == 1 and (before := runs.get(conv.inputs["x"])):
            tail = _tail(before[-1])
            has_room = len(before) + (tail.act.name == "none") < _LAYERS_A_LINE
            if has_room and not tail.pool and "residual" not in before[-1].inputs:
                run = runs.pop(conv.inputs["x"])
        runs[node.output] = [*run, node]
    return list(runs.values())


def _formula(graph: Graph, node: Node) -> str:
    tail, statistics = _tail(node), graph.producers[node.inputs["statistics"]]
    steps = [
        "conv" * bool(graph.made_by(node.inputs["y"], "product")),
        "embedding" * ("embedding" in statistics.inputs),
        _NORMS[statistics.settings.spans],
        "scale and shift" * ("gain" in statistics.inputs or "shift" in statistics.inputs),
        tail.act.name.removesuffix("_shared"),
        "squeeze-excite" * (node.op == "gate"),
        "max-pool" * bool(tail.pool),
        ("channel dropout" if tail.by_channel else "drop-path") * tail.scaled,
        "add conv-norm shortcut" if tail.residual_normed else "add" * ("residual" in node.inputs),
        tail.after.name.removesuffix("_shared"),
    ]
    return ", ".join(step for step in steps if step not in ("", "none"))


def _layers(graph: Graph, node: Node) -> Iterator[str]:
    """The outputs of the convolutions and norms that the node finishes."""
    for y, statistics in ("y", "statistics"), ("residual", "residual_statistics"):
        if statistics in node.inputs:
            yield from (conv.output for conv in [graph.made_by(node.inputs[y], "product")] if conv)
            yield graph.producers[node.inputs[statistics]].parts[0].output
    yield from (part.output for part in node.parts if part.op == "conv")


def _kernels(calls: list[Call]) -> list[str]:
    lines = []
    for direction in ("forward", "backward"):
        used = dict.fromkeys(f"{call.kernel} ({call.backend})" for call in calls if call.direction == direction)
        lines += [f"    {direction}: {', '.join(used)}"] if used else []
    reasons = dict.fromkeys(call.reason for call in calls if call.reason)
    return lines + [f"    not on triton: {reason}" for reason in reasons]


def _without_a_norm(node: Node) -> str | None:
    """The formula of a node that finishes a layer with no norm."""
    added = ["add"] * ("z" in node.inputs or "residual" in node.inputs)
    if node.op == "bias":
        steps = ["conv" * (node.parts[0].op == "conv"), "bias" * ("bias" in node.inputs), *added, node.settings.name]
        return ", ".join(step for step in steps if step not in ("", "none"))
    if node.op == "convolution":
        return "conv" if node.output == node.parts[0].output else None
    name = _OTHER_LAYERS.get(node.parts[0].op) if node.op in ("resample", "maxima", "concatenate", "enlarge") else None
    return name and ", ".join([name, *added])


def _fused(
    ran: Ran, modules: dict[int, nn.Module], label: Callable[[Any], str]
) -> Iterator[tuple[list[int], list[str]]]:
    """For each line: the modules that it covers, and its text."""
    if ran.graph is None:
        module = modules.get(ran.modules[""])
        yield (
            [ran.modules[""]],
            [
                f"{label(module)}: {'norm' if module is not None and is_norm(module) else type(module).__name__}",
                *_kernels(ran.calls),
            ],
        )
        return
    graph = rewrites.fuse(ran.graph)
    for run in _lines_of_layers(graph):
        layers = [value for node in run for value in _layers(graph, node)]
        names = " ".join(label(modules.get(ran.modules[value])) for value in layers)
        values = {*layers, *(node.output for node in run)}
        lines = [f"{names}: {', '.join(_formula(graph, node) for node in run)}"]
        lines += _kernels([call for call in ran.calls if call.node in values])
        lines += [
            f"    {label(modules.get(ran.modules[value]))}: {ran.declined[value]}"
            for value in layers
            if value in ran.declined
        ]
        yield [ran.modules[value] for value in layers], lines


def _layer_norms(
    ran: Ran, modules: dict[int, nn.Module], label: Callable[[Any], str]
) -> Iterator[tuple[list[int], list[str]]]:
    graph = rewrites.fuse(ran.graph) if ran.graph else Graph(())
    for node in (node for node in graph.nodes if node.op == "normalize_rows"):
        conv = graph.made_by(node.inputs["y"], "product")
        layers = [*([conv.output] if conv else []), node.parts[0].output]
        steps = ["conv" * bool(conv), "layer norm", node.settings.act.name]
        names = " ".join(label(modules.get(ran.modules[value])) for value in layers)
        line = f"{names}: {', '.join(step for step in steps if step not in ('', 'none'))}"
        calls = [call for call in ran.calls if call.node in (*layers, node.output)]
        yield [ran.modules[value] for value in layers], [line, *_kernels(calls)]


def _between(ran: Ran, modules: dict[int, nn.Module], label: Callable[[Any], str]) -> Iterator[tuple[str, ...]]:
    """The lines of each fused layer that has no norm."""
    for node in rewrites.fuse(ran.graph).nodes if ran.graph else ():
        if formula := _without_a_norm(node):
            first = node.parts[0].output
            calls = [call for call in ran.calls if call.node in (node.output, first, node.inputs.get("y"))]
            yield f"{label(modules.get(ran.modules[first]))}: {formula}", *_kernels(calls)


def _at(source: str) -> list[str]:
    return [f"    {source}"] * bool(source)


def sections(found: Findings) -> dict[str, list[str]]:
    """The lines under each title."""
    modules, label, runs = found.modules, found.label, found.observer.ran
    between = dict.fromkeys(text for ran in runs for text in _between(ran, modules, label))
    kinds = (each(ran, modules, label) for ran in runs for each in (_fused, _layer_norms))
    lines = {tuple(covered): text for kind in kinds for covered, text in kind}

    def forwards(cases: list[Case]) -> list[str]:
        return [line for case in cases for line in (f"{label(case.module)}: {case.reason}", *_at(case.source))]

    return {
        "Fused": [line for text in lines.values() for line in text],
        "Fused with no norm": [line for text in between for line in text],
        LEFT: [f"{label(case.module)}: {case.reason}{found.time_of([case.module])}" for case in found.left],
        BREAKS: forwards(found.breaks),
        AS_WRITTEN: forwards(found.as_written),
        NOT_REPLAYED: forwards(found.not_replayed),
        COPIES: [line for copy in found.observer.copies for line in (f"{copy.shape} {copy.why}", *_at(copy.source))],
    }
