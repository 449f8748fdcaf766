"""Frozen norms that a model spells out, as DETR's and Detectron's do, become markers. Their class does not matter.

    scale = weight * (variance + eps).rsqrt()       or  weight / (variance + eps).sqrt()
    x * scale + (bias - mean * scale)

Any vector may be reshaped on the way, and the scale and the shift may be cast to the map's dtype.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from convweld.fusion import aliasing, calls
from convweld.fusion.dynamo import example
from convweld.fusion.readings import is_plane
from convweld.nn import _markers
from convweld.ops.common.tensors import is_traced
from convweld.ops.norm.problem import NormSettings

_RESHAPES = ("reshape", "view", "unsqueeze", "getitem")
_CASTS = ("to", "type_as")
_ROOTS = {"mul": "rsqrt", "truediv": "sqrt", "div": "sqrt"}
_WHOLE_AXES = (None, ..., slice(None))
# The calls that may lie among a norm's own. None changes a tensor or a mode.
_PURE = (*_RESHAPES, *_CASTS, *_ROOTS, *_ROOTS.values(), "add", "sub", "item", "size")


class _Vectors(NamedTuple):
    weight: fx.Node
    bias: fx.Node
    mean: fx.Node
    variance: fx.Node


def _is_fixed(node: Any, channels: Any) -> bool:
    """Whether it has one float for each channel, and needs no gradient."""
    value = example(node)
    plain = is_traced(value) and value.is_floating_point() and not node.meta.get("opaque")
    return plain and not value.requires_grad and value.numel() == channels


def _is_reshape(node: Any) -> bool:
    if not (isinstance(node, fx.Node) and (name := calls.name_of(node)) in _RESHAPES and node.args):
        return False
    before, index = example(node.args[0]), node.args[1] if name == "getitem" else ()
    takes_all = all(each in _WHOLE_AXES for each in (index if isinstance(index, tuple) else (index,)))
    return takes_all and is_traced(before) and before.dtype == example(node).dtype


def _source(node: Any) -> Any:
    """What a vector was before it was reshaped."""
    while _is_reshape(node):
        node = node.args[0]
    return node


def _uncast(node: fx.Node) -> fx.Node:
    """The same through one cast too. A second would round."""
    found = _source(node)
    is_cast = calls.name_of(found) in _CASTS and example(found.args[0]).device == example(found).device
    return _source(found.args[0]) if is_cast else found


def _operands(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Those of a plain binary call of this name, in each order that means the same."""
    if isinstance(node, fx.Node) and calls.name_of(node) == name and len(node.args) == 2 and not node.kwargs:
        first, second = node.args
        yield first, second
        if name in ("add", "mul"):
            yield second, first


def _deviations(scale: fx.Node) -> Iterator[tuple[Any, Any, Any]]:
    """Each way to read the scale as made of a (weight, variance, eps)."""
    for name, root in _ROOTS.items():
        for weight, rooted in _operands(scale, name):
            if isinstance(rooted := _source(rooted), fx.Node) and calls.name_of(rooted) == root and not rooted.kwargs:
                under = _source(rooted.args[0])
                for variance, eps in _operands(under, "add"):
                    if isinstance(example(eps), float | torch.SymFloat):
                        yield _source(weight), _source(variance), eps
                yield _source(weight), under, 0.0


def _read(scale: fx.Node, shift: fx.Node, channels: Any) -> Iterator[tuple[_Vectors, Any]]:
    """The vectors and eps. Each step gives one number a channel, so none of them can have mixed channels."""

    def is_stored(vector: Any) -> bool:
        return _is_fixed(vector, channels) and (example(vector).dim(), example(vector).dtype) == (
            1,
            example(scale).dtype,
        )

    for bias, product in _operands(shift, "sub"):
        for mean, factor in _operands(_source(product), "mul"):
            for weight, variance, eps in _deviations(scale) if _source(factor) is scale else ():
                if all(map(is_stored, vectors := _Vectors(weight, _source(bias), _source(mean), variance))):
                    yield vectors, eps


def _steps(node: fx.Node, inputs: tuple[Any, ...]) -> set[fx.Node]:
    """The node, and all whose values it is made from since those inputs."""
    sources = node.all_input_nodes[: 1 if calls.name_of(node) in _RESHAPES + _CASTS else None]
    return {node}.union(*(_steps(source, inputs) for source in sources if source not in inputs))


def _is_uninterrupted(steps: set[fx.Node]) -> bool:
    """Whether the marker, in the last step's place, reads the values that the steps did."""
    node, last = min(steps), max(steps)
    while node is not last:
        if node.op != "placeholder" and (calls.name_of(node) not in _PURE or "out" in node.kwargs):
            return False
        node = node.next
    return True


def _is_by_channel(node: Any, x: Any) -> bool:
    channels = example(x).shape[1]
    return _is_fixed(node, channels) and example(node).shape[-3:] == (channels, 1, 1)


def _arguments(node: fx.Node, roots: dict[fx.Node, fx.Node]) -> Iterator[tuple[fx.Node, _Vectors, Any, bool]]:
    """For an add that ends a norm: its map, vectors and eps, and whether its result is as wide as the vectors."""
    for product, shift in _operands(node, "add"):
        for x, scale in _operands(product, "mul") if is_plane(product) and len(product.users) == 1 else ():
            if not (is_plane(x) and _is_by_channel(scale, x) and _is_by_channel(shift, x)):
                continue
            for vectors, eps in _read(_uncast(scale), _uncast(shift), example(x).shape[1]):
                own, stored = example(x).dtype, example(vectors.weight).dtype
                applied = {example(each).dtype for each in (scale, shift)}
                if applied == {stored}:
                    yield x, vectors, eps, True
                # That is PyTorch's own norm, which refuses other dtypes and saves its map for backward.
                elif applied == {own} and stored is torch.promote_types(own, torch.float32) and eps != 0:
                    if aliasing.is_private(x, roots):
                        yield x, vectors, eps, False


def mark(graph: fx.Graph) -> None:
    if not any(calls.name_of(node) in _ROOTS.values() for node in graph.nodes):
        return
    roots = aliasing.roots(graph)
    for node in [node for node in graph.nodes if is_plane(node)]:
        for x, vectors, eps, promotes in _arguments(node, roots):
            if _is_uninterrupted(steps := _steps(node, (x, *vectors, eps))):
                settings = tuple(NormSettings(batch_statistics=False, promotes=promotes))
                node.op, node.target = "call_function", _markers.norm
                node.args = (x, (*vectors, None), 0.0, eps, settings, True)
                for step in sorted(steps - {node}, reverse=True):
                    if not step.users:
                        graph.erase_node(step)
                break
