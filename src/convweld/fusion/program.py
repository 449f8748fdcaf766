"""A module's generated forward for one kind of call, and the few of those that a module keeps."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from convweld.fusion import code, layout, leaves
from convweld.fusion.classes import PROGRAMS, stock_method
from convweld.fusion.gates import rewrite_gates
from convweld.fusion.guards import Bind
from convweld.fusion.match import find_chains
from convweld.fusion.sites import Site, linked, run_site, site_of
from convweld.fusion.standins import Untraceable
from convweld.fusion.trace import Tracer

# One entry an argument: TENSOR, OTHER, or the argument itself if it is None, a bool or a string; then the keywords.
Signature = tuple[tuple[Any, ...], tuple[str, ...]]
TENSOR, OTHER = ("tensor",), ("other",)  # equal to no argument that stands for itself

_KEPT_PROGRAMS = 8
# A module whose settings change at every call stops being traced, and its children are fused by themselves.
_MOST_TRACES = 64


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    entries = [
        TENSOR if isinstance(given, Tensor) else given if given is None or type(given) in (bool, str) else OTHER
        for given in (*args, *kwargs.values())
    ]
    return tuple(entries), tuple(kwargs)


def usual_signature(module: nn.Module) -> Signature:
    """A tensor for each parameter of the forward that has no default."""
    _, forward = stock_method(module, "forward") or (None, nn.Module.forward)
    parameters = list(inspect.signature(forward).parameters.values())[1:]  # type: ignore[arg-type]
    required = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    required += bool(getattr(module, "fuse_add", False) or getattr(module, "has_shortcut", False)) and required == 1
    return (TENSOR,) * max(required, 1), ()


@dataclass(frozen=True, eq=False)
class Program:
    signature: Signature
    bind: Bind
    run: Callable[..., Any] | None = (
        None  # run(None, live, sites, *arguments); None if the module's own forward has to run
    )
    reason: str = ""  # why it has to
    views: bool = False  # and whether it may call a view on a feature map
    sites: tuple[Site, ...] = ()
    leaves: tuple[int, ...] = ()  # slots of the modules that run alone on our kernels
    replayed: tuple[int, ...] = ()  # slots of the modules that are called as they are


def _trace(tracer: Tracer, module: nn.Module, signature: Signature) -> None:
    entries, keywords = signature
    values = []
    for index, entry in enumerate(entries):
        node = tracer.graph.placeholder(f"argument_{index}")
        values.append(
            tracer.marked(node, tensor=entry == TENSOR, unknown=entry == OTHER) if entry in (TENSOR, OTHER) else entry
        )
    split = len(values) - len(keywords)
    root = tracer.stand_in("root", module)
    result = tracer.enter(root, tuple(values[:split]), dict(zip(keywords, values[split:], strict=True)))
    tracer.graph.output(tracer.create_arg(result))


def _rewrite(tracer: Tracer, channels_last: bool) -> tuple[tuple[Site, ...], tuple[int, ...]]:
    """Put one call in each chain's place, and look after the layout of what is left."""
    graph, alone = tracer.graph, []
    matches = find_chains(graph)
    sites = linked([site_of(match, channels_last) for match in matches], matches)
    results: dict[Any, fx.Node] = {}
    for index, match in enumerate(matches):
        with graph.inserting_before(match.nodes[-1]):
            site = graph.call_function(operator.getitem, (tracer.sites, index))
            operands = [results.get(node, node) for node in (match.source, match.added)]
            results[match.nodes[-1]] = graph.call_function(run_site, (site, tracer.live, *operands))
        match.nodes[-1].replace_all_uses_with(results[match.nodes[-1]])
        for node in reversed(match.nodes):
            graph.erase_node(node)
    for node in reversed(graph.nodes):
        role = node.meta.get("role")
        if node.args[:1] == (tracer.live,) and not node.users:
            graph.erase_node(node)
        elif role and role.slot >= 0 and node.target is not leaves.run_stock:
            alone.append(role.slot)
        if channels_last and role and role.kind == "conv":
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(layout.to_channels_last, (node.args[1],)))
        elif channels_last and node.op == "call_method" and node.target in ("view", "view_as"):
            node.op, node.args, node.target = "call_function", (node.args[0], node.target, *node.args[1:]), layout.view
    rewrite_gates(graph, tracer.constant_node)
    return sites, tuple(reversed(alone))


def build(module: nn.Module, signature: Signature, channels_last: bool) -> Program:
    tracer = Tracer()
    try:
        _trace(tracer, module, signature)
    except Exception as error:  # the module's own forward will run, and raise if the fault is real
        reason = str(error) if isinstance(error, Untraceable) else f"does not trace ({type(error).__name__}: {error})"
        views = channels_last and any(code.reach(part).views for part in (module, *module.children()))
        return Program(signature, tracer.guards.compile(), reason=reason.partition("\n")[0], views=views)
    sites, alone = _rewrite(tracer, channels_last)
    generated = tracer.graph.python_code(root_module="self")
    namespace = dict(generated.globals)
    exec(compile(generated.src, f"<convweld {type(module).__name__}.forward>", "exec"), namespace)
    replayed = tuple(map(tracer.guards.slot, tracer.replayed))
    return Program(signature, tracer.guards.compile(), namespace["forward"], "", False, sites, alone, replayed)


class Programs:
    """A module's programs, the last used first. Replicas share this object, from several threads."""

    def __init__(self) -> None:
        self._kept: tuple[Program, ...] = ()
        self._traces = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A class with its own way of copying or pickling gets None here, and the forward starts afresh."""
        return type(None), ()

    def find(self, module: nn.Module, signature: Signature, channels_last: bool) -> tuple[Program, Any]:
        """The program for this call and its live objects, tracing again if no guard holds."""
        kept = self._kept
        for program in kept:
            if program.signature == signature and (live := program.bind(module)) is not None:
                if program is not kept[0]:
                    self._kept = (program, *(other for other in kept if other is not program))
                return program, live
        self._traces += 1
        if self._traces <= _MOST_TRACES:
            program = build(module, signature, channels_last)
            if (live := program.bind(module)) is not None:
                self._kept = (program, *kept[: _KEPT_PROGRAMS - 1])
                return program, live
        reason = "reads settings that keep changing"
        return Program(signature, lambda _: (), reason=reason, views=channels_last and code.reach(module).views), ()


def programs_of(module: nn.Module) -> Programs:
    programs = module.__dict__.get(PROGRAMS)
    if programs is None:  # as in a slice of a fused Sequential
        programs = module.__dict__[PROGRAMS] = Programs()
    return programs
