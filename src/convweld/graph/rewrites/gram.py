"""A 1×1 layer that widens takes its statistics from its input's covariance, and never stores its own output.

gram             x, weight         in the product's place. Its output stands for the y that is not stored
gram_normalize   as normalize      the product, with the norm in its epilogue
"""

from dataclasses import replace

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import Changes
from convweld.ops.elementwise.activations import Activation
from convweld.ops.gram import configs, passes
from convweld.ops.gram.problem import GramProblem
from convweld.runtime.registry import registry


def _widens(conv: Node) -> bool:
    filters, channels, *taps = conv.settings.weight
    return filters > channels and set(taps) == {1} and conv.settings.groups == 1


def _declines(problem: GramProblem, known: Known) -> str | None:
    if problem.norm.settings.by_sample:
        return "its statistics are each sample's own"
    if problem.conv.folded:
        return "the layer is no 2-D convolution"
    if problem.norm.ranks > 1:
        return "its statistics are shared between ranks"
    if known.requested_backend not in (None, "triton"):
        return f"the {known.requested_backend} back end was requested"
    return registry.why_not_triton(passes.OP, "moments", problem, known.requested_backend)


def main_path(graph: Graph, known: Known) -> Changes:
    changes: Changes = {}
    for node in (node for node in graph.nodes if node.op == "normalize"):
        conv, norm = graph.made_by(node.inputs["y"], "product"), node.settings
        # Frozen and with no gradient wanted, any convolution's epilogue does as much.
        if not (conv and _widens(conv) and (norm.settings.batch_statistics or norm.differentiable)):
            continue
        if not norm.tail.residual:  # with nothing added, the activation is the one that the mask is kept for
            norm = replace(norm, tail=norm.tail._replace(act=Activation(), after=norm.tail.act))
        problem = GramProblem(conv.settings, norm)
        if (reason := _declines(problem, known)) is not None:
            changes[conv.output] = f"its output is stored: {reason}"
        else:
            changes[conv.output] = (conv._replace(op="gram", settings=problem),)
            changes[node.output] = (node._replace(op="gram_normalize", settings=norm),)
    return changes


def shortcut(graph: Graph, known: Known) -> Changes:
    """A shortcut takes the same form if one kernel can run both products."""
    changes: Changes = {}
    for node in (node for node in graph.nodes if node.op == "gram_normalize" and node.settings.tail.residual_normed):
        conv, main = graph.producers[node.inputs["residual"]], graph.producers[node.inputs["y"]]
        problem = GramProblem(conv.settings, graph.producers[node.inputs["residual_statistics"]].settings)
        if _declines(problem, known) is None and configs.pairs(main.settings, problem):
            changes[conv.output] = (conv._replace(op="gram", settings=problem),)
    return changes
