"""The softmax of an attention block, which autocast widens only for a matrix product to narrow it again."""

import torch
from torch import Tensor, fx

from convweld.fusion import aliasing, calls
from convweld.fusion.dynamo import example
from convweld.ops.common.tensors import is_traced
from convweld.ops.softmax.narrow import NarrowSoftmax
from convweld.runtime.registry import runs_kernels

# Below this many elements, the host would lose more time than the GPU gains.
LEAST_ELEMENTS = 2**22


def _softmax(x: Tensor, dim: int) -> Tensor:
    if not runs_kernels(x.device) or x.numel() < LEAST_ELEMENTS:
        return x.softmax(dim, torch.float32)
    return NarrowSoftmax.apply(x, dim)


def _only_multiplied(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether only matrix products in this dtype read the tensor, or its transposes."""

    def multiplies(user: fx.Node) -> bool:
        if calls.name_of(user) in ("transpose", "permute"):
            return _only_multiplied(user, dtype)
        return calls.name_of(user) in ("matmul", "bmm") and example(user).dtype == dtype and "out" not in user.kwargs

    return all(map(multiplies, node.users))


def narrow_softmaxes(graph: fx.Graph) -> None:
    """Our backward reads the scores again, so nothing else may be able to change them."""
    roots = None
    for node in graph.nodes:
        given = calls.bound(node, {"dim": None, "dtype": None}) if calls.name_of(node) == "softmax" else None
        if not (given and type(given["dim"]) is int and is_traced(x := example(node.args[0]))):
            continue
        if x.itemsize == 2 and example(node).dtype == torch.float32 and _only_multiplied(node, x.dtype):
            roots = roots or aliasing.roots(graph)
            if aliasing.is_private(node.all_input_nodes[0], roots) and not node.meta.get("opaque"):
                node.op, node.target, node.kwargs = "call_function", _softmax, {}
                node.args, node.meta["blind"] = (node.args[0], given["dim"]), True
