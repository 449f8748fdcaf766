"""The report of what `fuse` did with a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from convweld.fusion import probe
from convweld.fusion.observer import Observer, Ran
from convweld.fusion.recognize import has_own_kernel, is_layer, is_norm, kind_of
from convweld.graph import rewrites
from convweld.graph.nodes import Graph, Node
from convweld.nn._layers import is_watched
from convweld.runtime.context import Call
from convweld.runtime.torch_compat import has_global_hooks

_LAYERS_A_LINE = 4
_NORMS = {"batch": "norm", "group": "group norm", "instance": "instance norm", "scale": "layer scale"}
_OTHER_LAYERS = {"interpolate": "upsample", "avg_pool": "average pool", "max_pool": "max-pool", "cat": "concatenate"}


@dataclass(frozen=True, repr=False)
class Report:
    """Print it. `norms` counts the model's 2-D batch norms, and `fused_norms` those that convweld runs."""

    norms: int
    fused_norms: int
    _text: str

    def __repr__(self) -> str:
        return self._text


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
    name = _OTHER_LAYERS.get(node.parts[0].op) if node.op in ("resample", "maxima", "concatenate") else None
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


def _why_stock(module: nn.Module) -> str:
    if has_global_hooks():
        return "a hook is registered for all modules"
    if is_watched(module):
        return "it has a hook, or a forward of its own"
    if kind_of(type(module)) is None:
        return f"{type(module).__name__} is not a class that convweld knows"
    return "no fused forward calls it"


def _text(
    model: nn.Module, observer: Observer, seen_as: dict[nn.Module, nn.Module]
) -> tuple[set[nn.Module], dict[str, list[str]]]:
    """The modules that are fused, and the report's sections. The observer saw each module as `seen_as` gives it."""
    names = {module: name for name, module in model.named_modules()}
    modules = {id(seen_as.get(module, module)): module for module in names}

    def label(module: Any) -> str:
        return names.get(module) or type(module).__name__

    between = dict.fromkeys(text for ran in observer.ran for text in _between(ran, modules, label))
    kinds = (each(ran, modules, label) for ran in observer.ran for each in (_fused, _layer_norms))
    lines = {tuple(covered): text for kind in kinds for covered, text in kind}
    fused = {modules[identity] for covered in lines for identity in covered if identity in modules}
    left = (module for module in names if module not in fused)
    return fused, {
        "Fused": [line for text in lines.values() for line in text],
        "Fused with no norm": [line for text in between for line in text],
        "Left to stock PyTorch": [
            f"{label(module)}: {_why_stock(module)}"
            for module in left
            if is_norm(module) or has_own_kernel(module) or (is_watched(module) and is_layer(module))
        ],
        "Graph breaks, with fusion on both sides": [
            f"{label(modules.get(id(module), module))}: its forward {reason}"
            for module, reasons in observer.breaks.items()
            for reason in dict.fromkeys(reasons)
        ],
        "Forwards that run as written, their children fused one by one": [
            f"{label(modules.get(id(module), module))}: its forward {reason}"
            for module, reason in observer.as_written.items()
        ],
    }


def describe(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
    twins: dict[nn.Module, nn.Module] = {}
    if inputs or keywords:
        observer = probe.run_step(model, inputs, keywords)
    else:
        observer, twins = probe.run_without_data(model)
        observer.ran = [ran._replace(calls=[], declined={}) for ran in observer.ran]
    fused, sections = _text(model, observer, twins)
    norms = list(filter(is_norm, model.modules()))
    fused_norms = len(fused.intersection(norms))
    graphs = f"{observer.graphs} graph{'s' * (observer.graphs != 1)}"
    lines = [f"{type(model).__name__}: {fused_norms} of {len(norms)} batch norms fused", f"Captured as {graphs}."]
    for title, body in (sections | {"Copies back to the old layout": [] if twins else observer.copies}).items():
        lines += ["", title, *(f"  {line}" for line in body)] if body else []
    if twins:
        lines += ["", "Pass example inputs to see each stage's kernel and each copy between layouts."]
    return Report(len(norms), fused_norms, "\n".join(lines))
