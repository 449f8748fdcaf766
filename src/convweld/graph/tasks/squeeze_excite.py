"""A norm, its activation and the gate after it."""

from convweld.graph.nodes import Node
from convweld.graph.problem import Known
from convweld.graph.tasks import norm
from convweld.graph.tasks.builder import Backward, Builder, Forward
from convweld.ops.common.sizes import is_dense
from convweld.ops.squeeze_excite.passes import OP
from convweld.ops.squeeze_excite.problem import GATE_PARAMETERS
from convweld.runtime.schedule import Shown

_SHOWN = Shown("squeeze_excite")


def fits(node: Node, known: Known) -> bool:
    """Whether both weights are plain row-major matrices, and the product keeps the map's dtype."""
    channels, hidden = node.settings.norm.channels, node.settings.hidden
    for role, sides in ("reduce_weight", (hidden, channels)), ("expand_weight", (channels, hidden)):
        shape, strides, _ = known.forms[node.inputs[role]]
        row_major = 1 in sides or strides[1] == 1
        if not (hidden and shape[:2] == sides and set(shape[2:]) == {1} and row_major and is_dense(shape, strides)):
            return False
    return known.forms[node.output].dtype == known.forms[node.parts[0].output].dtype


def _values(tasks: Builder, node: Node) -> str:
    return tasks.value(f"{node.output}.values", node.settings.values)


def forward(tasks: Forward, node: Node) -> None:
    tasks.task(
        node, OP, "forward", node.settings, node.inputs, {"out": node.output, "values": _values(tasks, node)}, _SHOWN
    )


def backward(tasks: Backward, node: Node) -> None:
    y, statistics = node.inputs["y"], tasks.graph.producers[node.inputs["statistics"]]
    reads = {
        "gradient": tasks.complete(node.output),
        "y": y,
        "statistics": statistics.output,
        "values": _values(tasks, node),
    }
    weights = {role: node.inputs[role] for role in ("reduce_weight", "expand_weight")}
    found = {role: tasks.new_gradient(node.inputs[role]) for role in GATE_PARAMETERS if role in node.inputs}
    table, sums = f"{node.output}.table", f"{statistics.output}.sums"
    writes = {"gradients": table, "sums": sums, **{f"{role}_gradient": name for role, name in found.items()}}
    tasks.task(node, OP, "network_gradients", node.settings, reads | weights, writes, _SHOWN)
    for role, name in found.items():
        tasks.give(node, node.inputs[role], name)
    terms = norm.terms(tasks, statistics, sums)
    if dy := tasks.wanted(y):
        tasks.task(node, OP, "input_gradient", node.settings, {**reads, "gradients": table, "terms": terms}, {"dy": dy})
    norm.show(tasks, "gate_input_gradient", statistics)
    tasks.give(node, y, dy)
