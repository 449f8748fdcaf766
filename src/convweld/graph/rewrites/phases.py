"""A layer that enlarges its map runs as a convolution on the small one, and a bias's pass puts each phase in its place.

phase_weights    weight       settings: the Phases

That serves a transposed convolution whose windows do not overlap, and a 3×3 one after nearest upsampling by two.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import Changes, applied
from convweld.ops.common import rows
from convweld.ops.common.tensors import Shape
from convweld.ops.conv.problem import Window
from convweld.ops.elementwise.activations import Activation
from convweld.ops.phases.problem import AFTER_UPSAMPLING, Phases
from convweld.ops.resample.problem import Resize
from convweld.runtime.memory import map_form

# Multiply-adds of the 3×3 layer. Below this, the weights' launches would cost the host more than the GPU gains.
_LEAST_WORK = 2e10
_LEAST_SIDE = 8  # of the small map. The phases take one more line and column of it


class _Enlarging(NamedTuple):
    x: str
    phases: Phases
    taps: int  # along each axis


def pays(small: Shape, filters: int, dtype: torch.dtype) -> bool:
    is_large = all(side >= _LEAST_SIDE for side in small[2:]) and math.prod(small) * filters * 4 * 9 >= _LEAST_WORK
    return dtype.itemsize == 2 and is_large


def _doubles(resample: Node, known: Known) -> bool:
    settings, small, large = resample.settings, known.forms[resample.inputs["x"]], known.forms[resample.output]
    if not isinstance(settings, Resize) or settings.is_linear or "z" in resample.inputs:
        return False
    return settings.factor in (None, (2, 2)) and list(large.shape[2:]) == [2 * side for side in small.shape[2:]]


def _is_plain(window: Window, weight: Shape) -> bool:
    unstrided = (window.stride, window.dilation, window.groups) == ((1, 1), (1, 1), 1)
    return unstrided and weight[2:] == (3, 3) and window.padding in ((1, 1), "same")


def _reads_through(graph: Graph, conv: Node, known: Known) -> bool:
    """Not for a shortcut, which is taken to be a convolution alone."""
    resample, weight = graph.private(conv.inputs["x"], "resample"), known.forms[conv.inputs["weight"]].shape
    readers = graph.readers.get(conv.output, ())
    is_shortcut = any(role == "residual" and "residual_statistics" in node.inputs for node, role in readers)
    if not resample or is_shortcut or not _is_plain(conv.settings, weight) or not _doubles(resample, known):
        return False
    batch, channels, height, width = small = known.forms[resample.inputs["x"]].shape
    fits = not rows.refusals((batch * AFTER_UPSAMPLING.per_pixel, channels, height + 1, width + 1))
    return fits and pays(small, weight[0], known.forms[conv.parts[0].output].dtype)


def _enlarging(graph: Graph, node: Node, known: Known) -> _Enlarging | None:
    if node.op == "enlarge":
        return _Enlarging(node.inputs["x"], node.settings, 1)
    if node.op in ("product", "convolution") and _reads_through(graph, node, known):
        return _Enlarging(graph.producers[node.inputs["x"]].inputs["x"], AFTER_UPSAMPLING, 2)
    return None


def _has_a_pass_after_it(graph: Graph, node: Node) -> bool:
    """A bias's, unless y's gradient there is the residual's too."""
    readers = graph.readers.get(node.output, [])
    if [(reader.op, role) for reader, role in readers] != [("bias", "y")]:
        return False
    return "residual" not in readers[0][0].inputs or readers[0][0].settings.name == "none"


def expand(graph: Graph, known: Known) -> tuple[Graph, Known]:
    """What is known then includes the new values."""
    changes: Changes = {}
    forms, needs_gradient = dict(known.forms), set(known.needs_gradient)
    for node in graph.nodes:
        if not (found := _enlarging(graph, node, known)):
            continue
        (x, phases, taps), out, axes = found, forms[node.parts[0].output], len(found.phases.factors)
        weights = Node("phase_weights", {"weight": node.inputs["weight"]}, f"{node.output}.weights", phases)
        forms[weights.output] = map_form(
            (phases.per_pixel * out.shape[1], forms[x].shape[1], *[taps] * axes), out.dtype
        )
        if node.inputs["weight"] in needs_gradient:
            needs_gradient.add(weights.output)
        window = Window((1,) * axes, (phases.margin,) * axes, (1,) * axes, 1)
        conv = Node("convolution", {"x": x, "weight": weights.output}, node.output, window, node.parts)
        changes[node.output] = (weights, conv)
        if not _has_a_pass_after_it(graph, node):
            forms[node.output] = out
            if not needs_gradient.isdisjoint(conv.inputs.values()):
                needs_gradient.add(node.output)
            conv = conv._replace(output=f"{node.output}.phases")
            changes[node.output] = (
                weights,
                conv,
                Node("bias", {"y": conv.output}, node.output, Activation(), node.parts),
            )
        if x != node.inputs["x"]:
            changes[node.inputs["x"]] = ()
    return applied(graph, changes), replace(known, forms=forms, needs_gradient=frozenset(needs_gradient))
