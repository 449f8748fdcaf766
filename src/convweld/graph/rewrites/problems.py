"""Each node's settings become the problem that its kernels take."""

from collections.abc import Callable
from typing import Any

import torch

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import Changes
from convweld.ops.common.sizes import gradient_strides
from convweld.ops.common.tensors import compute_dtype
from convweld.ops.conv.problem import ConvProblem
from convweld.ops.norm.problem import NormProblem, Tail
from convweld.ops.squeeze_excite.problem import GateProblem


def _product(graph: Graph, known: Known, node: Node) -> ConvProblem:
    x, weight, dtype = known.forms[node.inputs["x"]], known.forms[node.inputs["weight"]], known.forms[node.output].dtype
    window, statistics = node.settings, graph.readers[node.output][0][0]
    return ConvProblem(
        known.device, dtype, x.shape, weight.shape, weight.dtype, gradient_strides(weight.shape, weight.strides),
        window.stride, window.sides(x.shape[2:], weight.shape[2:]), window.dilation, window.groups,
        tf32=known.problem.modes.tf32 and dtype == torch.float32 and known.device.has_tf32,
        moments=statistics.settings.batch_statistics,
    )  # fmt: skip


def _norm(known: Known, statistics: Node, output: str, tail: Tail) -> NormProblem:
    y, settings = known.forms[statistics.inputs["y"]], statistics.settings
    return NormProblem(
        known.device, y.dtype, y.shape, known.forms[output].dtype, tail, settings, known.problem.ranks(settings.group),
        differentiable=output in known.needs_gradient,
    )  # fmt: skip


def _statistics(graph: Graph, known: Known, node: Node) -> NormProblem:
    return _norm(known, node, node.parts[0].output, Tail())


def _normalize(graph: Graph, known: Known, node: Node) -> NormProblem:
    residual = known.forms[node.inputs["residual"]].dtype if "residual" in node.inputs else None
    tail = node.settings._replace(residual=residual)
    return _norm(known, graph.producers[node.inputs["statistics"]], node.output, tail)


def _gate(graph: Graph, known: Known, node: Node) -> GateProblem:
    tail, act, squash = node.settings
    norm, modes = _norm(known, graph.producers[node.inputs["statistics"]], node.output, tail), known.problem.modes
    rounds = modes.tf32 or compute_dtype(norm.out_dtype, modes.autocast).itemsize == 2
    hidden = known.forms[node.inputs["reduce_weight"]].shape[0]
    return GateProblem(norm, hidden, act, squash, tf32=rounds and known.device.has_tf32)


_PROBLEMS: dict[str, Callable[[Graph, Known, Node], Any]] = {
    "product": _product,
    "statistics": _statistics,
    "normalize": _normalize,
    "gate": _gate,
}


def describe(graph: Graph, known: Known) -> Changes:
    return {node.output: (node._replace(settings=_PROBLEMS[node.op](graph, known, node)),) for node in graph.nodes}
