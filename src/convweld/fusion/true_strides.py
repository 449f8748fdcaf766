"""Stock's strides, where fake tensors get them wrong.

The boundary rule learns stock's strides from Dynamo's fake tensors. They are right for NCHW maps and for most
channels-last ones. But a map of one channel, row or column is in several layouts at once, and a transposed one is in
none. There each kernel has a rule of its own, which differs between devices and dtypes, and the fake tensors follow
other rules. So while Dynamo traces, such a call runs once on real tensors of ones, and its example takes their strides.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from convweld.fusion import calls
from convweld.fusion.aliasing import storages_of
from convweld.graph.strides import channels_last_order, order_of, strides_in
from convweld.nn import _markers
from convweld.ops.common.tensors import is_traced
from convweld.ops.norm.problem import NormSettings
from convweld.runtime.torch_compat import hint, tree_leaves, tree_map_only, without_fake_tensors, wrapped_examples

# Calls that are known to change nothing else, and to take ones. An index of ones could be out of range.
_SAFE = (calls.BLIND | {"dropout", "group_norm", "instance_norm"}) - {"getitem"}
# What these make of a channels-last map depends on the device or on its channels, as for any call in 1-D or 3-D.
_OWN_RULES = ("interpolate", "group_norm", "instance_norm")


def _hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def _is_unusual(tensor: Tensor, name: str | None) -> bool:
    if tensor.dim() < 3:
        return False
    shape, order = _hints(tensor.shape), order_of(tensor)
    if order == channels_last_order(len(shape)):
        return 1 in shape[1:] or len(shape) != 4 or name in _OWN_RULES
    return order != tuple(range(len(shape)))


def _is_in_doubt(node: fx.Node, arguments: Any, result: Any) -> bool:
    name = calls.name_of(node)
    if not (is_traced(result) and result.dim() > 2 and (name in _SAFE or node.target in calls.MARKERS)):
        return False
    leaves = [result, *tree_leaves(arguments)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not all(is_traced(tensor) and tensor.layout == torch.strided for tensor in tensors):
        return False
    sizes = [size for tensor in tensors for size in (*tensor.shape, *tensor.stride())]
    if None in _hints([*sizes, *(leaf for leaf in leaves if isinstance(leaf, torch.SymInt | torch.SymFloat))]):
        return False  # a size that depends on values
    if storages_of(result) & storages_of(arguments) or 0 in _hints(result.shape):
        return False  # views, and calls in place, have no choice
    if node.target is _markers.norm and NormSettings(*arguments[0][4]).group is not None:
        return False  # the other ranks would have to take part
    is_convolution = node.target is _markers.convolution or name in calls.CONVOLUTIONS
    return any(_is_unusual(tensor, name) for tensor in tensors[1 : 2 if is_convolution else None])


def _real(fake: Any) -> Any:
    if not isinstance(fake, Tensor):
        return hint(fake)
    shape, strides = _hints(fake.shape), _hints(fake.stride())
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device).fill_(1)


def _correcting(run_node: Callable[..., Any]) -> Callable[..., Any]:
    def run(tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        result = run_node(tracer, node, args, kwargs, module)
        if not _is_in_doubt(node, (args, kwargs), result):
            return result
        gpus = [result.device] if result.device.type == "cuda" else []
        with without_fake_tensors(), torch.random.fork_rng(gpus):
            real = tree_map_only((Tensor, torch.SymInt, torch.SymFloat), _real, (args, kwargs))
            stock = run_node(tracer, node, *real, module)
        if stock.stride() == _hints(result.stride()):
            return result
        strides = stock.stride()
        if any(isinstance(size, torch.SymInt) for size in result.shape):
            strides = strides_in(order_of(stock), result.shape)
        return result.new_empty_strided(result.shape, strides).copy_(result)

    return run


def in_examples() -> AbstractContextManager[None]:
    """For one trace, while no other can run."""
    return wrapped_examples(_correcting)
