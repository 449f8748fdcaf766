"""Each node's settings become the problem that its kernels take."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import Changes
from convweld.ops.common.sizes import ceil_div, gradient_strides
from convweld.ops.common.tensors import compute_dtype
from convweld.ops.conv.problem import ConvProblem, in_a_plane, is_stem
from convweld.ops.norm.problem import NormProblem, Tail
from convweld.ops.squeeze_excite.problem import GateProblem
from convweld.runtime.memory import map_form

LEAST_SAMPLE_ROWS = 512


def _unfused(known: Known, node: Node) -> ConvProblem:
    x, weight, window = known.forms[node.inputs["x"]], known.forms[node.inputs["weight"]], node.settings
    dtype = known.forms[node.parts[0].output].dtype
    ones = (1,) * (len(x.shape) - len(weight.shape))  # the taps of a linear layer, which cuDNN's TF32 does not reach
    shape, strides = weight.shape + ones, gradient_strides(weight.shape, weight.strides) + ones
    problem = ConvProblem(
        known.device, dtype, x.shape, shape, weight.dtype, strides,
        window.stride, window.sides(x.shape[2:], shape[2:]), window.dilation, window.groups,
        tf32=known.problem.modes.tf32 and dtype == torch.float32 and known.device.has_tf32 and not ones,
        is_linear=bool(ones), replayed=known.problem.modes.replayed,
    )  # fmt: skip
    problem = in_a_plane(problem)
    return replace(problem, from_data=len(problem.input) == 5 and node.inputs["x"] not in known.needs_gradient)


def _product(graph: Graph, known: Known, node: Node) -> ConvProblem:
    """A tile must not span samples that have moments of their own. Small samples would leave most of it idle."""
    problem, norm = _unfused(known, node), graph.readers[node.output][0][0]
    if norm.op != "statistics" or not norm.settings.by_sample:
        return replace(problem, moments=norm.op == "statistics" and norm.settings.batch_statistics)
    if known.symbolic or problem.groups > 1 or math.prod(problem.output[2:]) < LEAST_SAMPLE_ROWS:
        return problem
    return replace(problem, moments=True, segments=problem.input[0])


def _convolution(graph: Graph, known: Known, node: Node) -> ConvProblem:
    """Tensor cores want filters in eights, and cuDNN would pad the whole map in each pass. So filters of zeros are
    added instead, and the bias's pass leaves their channels out."""
    problem, readers = _unfused(known, node), graph.readers.get(node.output, [])
    reader = readers[0][0] if readers and node.output != node.parts[0].output else None
    if not reader or "residual" in reader.inputs or graph.phases_of(node.output):
        return problem
    if problem.weight[0] % 8 == 0 or is_stem(problem):
        return problem
    weight = (ceil_div(problem.weight[0], 8) * 8, *problem.weight[1:])
    return replace(problem, weight=weight, weight_strides=map_form(weight, problem.dtype).strides)


def _norm(known: Known, statistics: Node, output: str, tail: Tail) -> NormProblem:
    y, settings = known.forms[statistics.inputs["y"]], statistics.settings
    return NormProblem(
        known.device, y.dtype, y.shape, known.forms[output].dtype, tail, settings, known.problem.ranks(settings.group),
        differentiable=output in known.needs_gradient,
        tracks=settings.by_sample and "running_mean" in statistics.inputs,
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
    "convolution": _convolution,
    "statistics": _statistics,
    "normalize": _normalize,
    "gate": _gate,
}


def describe(graph: Graph, known: Known) -> Changes:
    """The other nodes' problems depend on where their maps lie, so their tasks make them."""
    nodes = (node for node in graph.nodes if node.op in _PROBLEMS)
    return {node.output: (node._replace(settings=_PROBLEMS[node.op](graph, known, node)),) for node in nodes}
