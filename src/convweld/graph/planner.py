"""From a graph and the facts of one call to a schedule. Nothing is compiled or launched, and sizes may be symbolic."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convweld.graph import checks, rewrites
from convweld.graph.homes import Part, homes
from convweld.graph.nodes import CONVOLUTIONS, Graph, Node
from convweld.graph.problem import GraphProblem, Known
from convweld.graph.rewrites import boundary, in_place, phases
from convweld.graph.rewrites.precision import dtype_wanted
from convweld.graph.tasks import OPS, conv, layer_norm, squeeze_excite, windows
from convweld.graph.tasks.builder import Backward, Builder, Forward, Gradient
from convweld.ops.common import rows
from convweld.ops.layer_norm.passes import OP as LAYER_NORM
from convweld.ops.norm.passes import OP as NORM
from convweld.ops.squeeze_excite.passes import OP as GATE
from convweld.runtime.device import describe, triton_refusals
from convweld.runtime.errors import BackendError
from convweld.runtime.memory import Form, map_form
from convweld.runtime.registry import registry
from convweld.runtime.schedule import Schedule, Task


class Scheduled(NamedTuple):
    schedule: Schedule
    declined: dict[str, str]  # by value, why a rewrite left it as it was


class Refusal(NamedTuple):
    reason: str  # empty if the reference was requested
    is_local: bool = True  # other parts of the graph may still run on our kernels


def _known(problem: GraphProblem, forms: dict[str, Form]) -> Known:
    symbolic = any(type(size) is not int for facts in problem.inputs for size in facts.form.shape)
    return Known(problem, describe(problem.device), forms, problem.needs_gradient, symbolic)


def _why_not_ours(node: Node, known: Known) -> str | None:
    if node.op == "gate" and not squeeze_excite.fits(node, known):
        return "the gate's weights are strided, or do not fit the map"
    if node.op == "gate":
        return registry.why_not_triton(GATE, "forward", node.settings, known.requested_backend)
    if node.op in ("statistics", "normalize"):
        return registry.why_not_triton(NORM, "forward", node.settings, known.requested_backend)
    if node.op == "normalize_rows":
        rows_problem = layer_norm.problem_of(node, known.device, known.forms)
        return registry.why_not_triton(LAYER_NORM, "forward", rows_problem, known.requested_backend)
    if node.op in ("resample", "maxima"):
        problem = windows.problem_of(node, known.device, known.forms, node.inputs["x"], None, node.output)
        return registry.why_not_triton(windows.op_of(node), "forward", problem, known.requested_backend)
    if node.op in ("bias", "concatenate", "convolution"):
        return "; ".join(rows.refusals(known.forms[node.parts[0].output].shape))
    return None


def _forms(graph: Graph, known: Known) -> dict[str, Form]:
    """As the tasks hold each value. A map that is given is brought into this form first."""
    forms = dict(known.forms)
    for value in known.problem.graph.batched:
        readers = graph.readers.get(value, [])
        is_packed = all(role == "x" and node.op in CONVOLUTIONS and conv.packs(node, known) for node, role in readers)
        if not is_packed and any(role != "sample_scale" for _, role in readers):
            forms[value] = map_form(forms[value].shape, dtype_wanted(graph, value) or forms[value].dtype)
    for node in graph.nodes:
        if node.op == "cast":
            forms[node.output] = node.settings
        elif node.op == "statistics":
            forms[node.output] = node.settings.statistics
        elif node.op == "convolution":
            forms[node.output] = map_form(node.settings.unfolded_output, node.settings.dtype)
        else:
            forms[node.output] = map_form(
                forms[node.output].shape, dtype_wanted(graph, node.output) or forms[node.output].dtype
            )
    return forms


def _backward_order(graph: Graph) -> Sequence[Node]:
    """Forward's, reversed; but a shortcut's convolution waits for the other readers of its input. If it is strided,
    it can then add onto their gradient, and skip the pixels that it did not read."""
    shortcuts = {node.inputs["residual"] for node in graph.nodes if "residual_statistics" in node.inputs}

    def place(node: Node) -> float:
        if node.output in shortcuts:
            return graph.positions[graph.readers[node.inputs["x"]][0][0].output] - 0.5
        return graph.positions[node.output]

    return sorted(graph.nodes, key=place, reverse=True)


def _backward(tasks: Backward) -> tuple[str | None, dict[str, str]]:
    """The name of the output's gradient, and those of the inputs'."""
    graph, given = tasks.graph, tasks.known.problem.graph
    incoming = tasks.wanted(graph.output)
    if incoming:
        tasks.gradients[graph.output] = Gradient(incoming, disposable=False)
    for node in _backward_order(graph):
        if node.output in tasks.gradients and (backward := OPS[node.op].backward):
            backward(tasks, node)
    for share in tasks.shares:
        tasks.add(*share)
    reached = [value for value in given.inputs if value in tasks.gradients]
    return incoming, {
        value: tasks.complete(value) if value in given.batched else tasks.gradients[value].name for value in reached
    }


def _with_views(tasks: Sequence[Task], views: Builder) -> tuple[Task, ...]:
    """A slice of a concatenation is never saved itself: backward names it again."""
    for value in sorted({value for task in tasks for value in task.reads.values()} & views.homes.keys()):
        views.find_home(views.graph.producers[value])
    return (*views.tasks, *tasks)


def _housed(graph: Graph, forms: dict[str, Form]) -> Mapping[str, Part]:
    """It gives the maps that live in a concatenation their pitch."""
    found = homes(graph, forms)
    for value, home in found.items():
        forms[value] = map_form(forms[value].shape, forms[value].dtype, forms[home.value].shape[1])
    return found


def plan(problem: GraphProblem) -> Scheduled | Refusal:
    """Raises InputError for what stock would refuse."""
    known = _known(problem, checks.infer(problem))
    requested = known.requested_backend
    if reasons := triton_refusals(known.device, requested=requested == "triton"):
        if requested == "triton":
            raise BackendError(f"the triton back end cannot run a unit: {'; '.join(reasons)}")
        return Refusal("" if requested == "reference" else "; ".join(reasons), is_local=False)
    if requested == "reference":
        return Refusal("", is_local=False)
    if reason := checks.refusal(problem, known.forms):
        return Refusal(reason)
    graph, known = phases.expand(rewrites.fuse(problem.graph, known.needs_gradient), known)
    graph, declined = rewrites.specialize(graph, known)
    if reason := next(filter(None, (_why_not_ours(node, known) for node in graph.nodes)), None):
        return Refusal(reason)

    # Backward comes first, so that forward keeps only what it reads.
    forms = _forms(graph, known)
    shared = graph, known, forms, _housed(graph, forms)
    incoming, gradients = _backward(built := Backward(*shared))
    backward = _with_views(rewrites.rewrite_backward(built), Builder(*shared))
    forward = Forward(*shared, {value for task in backward for value in task.reads.values()})
    for node in in_place.order(graph, known):
        forward.find_home(node)
        OPS[node.op].forward(forward, node)
    inputs, tasks = problem.graph.inputs, tuple(rewrites.rewrite_forward(forward))
    schedule = Schedule(inputs, problem.graph.scalars, graph.output, tasks, forms, backward, incoming, gradients)
    return Scheduled(schedule if known.symbolic else boundary.take_over_copies(schedule, problem), declined)
