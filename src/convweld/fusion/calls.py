"""What we know of the stock calls in a captured graph, by their names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from convweld.fusion.dynamo import example
from convweld.nn import _markers
from convweld.ops.common.library import might_overrun
from convweld.runtime.torch_compat import OPERATORS, tree_leaves

MARKERS = (_markers.convolution, _markers.norm, _markers.layer_norm, _markers.shift, _markers.softmax)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def at_any_rank(text: str) -> frozenset[str]:
    return frozenset(f"{name}{axes}d" for name in text.split() for axes in (1, 2, 3))


TRANSPOSED = at_any_rank("conv_transpose")
CONVOLUTIONS = at_any_rank("conv") | TRANSPOSED
_ARITHMETIC = _names("add sub mul truediv div neg pow abs exp log sqrt rsqrt square clamp clamp_min clamp_max clip")
_ACTIVATIONS = _names(
    "relu relu6 hardtanh leaky_relu silu hardswish hardsigmoid gelu sigmoid tanh mish elu selu celu softplus prelu"
)
_IN_PLACE_OPERATORS = _names("iadd isub imul itruediv ipow setitem")
# Calls whose values, and whose aliasing, do not depend on their operands' strides.
BLIND = _IN_PLACE_OPERATORS.union(
    (name + suffix for name in _ARITHMETIC | _ACTIVATIONS for suffix in ("", "_")),
    _names("maximum minimum where lerp addcmul lt le gt ge cat concat concatenate stack pad interpolate"),
    _names("linear batch_norm layer_norm pixel_shuffle pixel_unshuffle"),
    CONVOLUTIONS | at_any_rank("dropout max_pool avg_pool adaptive_avg_pool adaptive_max_pool"),
    _names("mean sum var std amax amin softmax log_softmax to float half bfloat16 double type_as clone"),
    _names("getitem chunk split split_with_sizes unbind narrow"),  # views
    _names("permute transpose squeeze unsqueeze expand expand_as detach"),  # more views
    _names("size dim numel new_empty new_zeros new_ones new_full"),  # these read no values
)
# Calls that only read their operands, though the layout matters to them.
_READ_ONLY = BLIND | _names("view view_as reshape flatten contiguous matmul bmm dropout cross_entropy group_norm")
_ADVANCING = _names("batch_norm instance_norm")
_MAY_WORK_IN_PLACE = _ACTIVATIONS | _names("dropout") | at_any_rank("dropout")
_VALUES = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_HARMLESS = ("_assert", "_assert_scalar", "_check", "_log_api_usage_once")
CHANGES_STRIDES = _names("transpose_ t_ squeeze_ unsqueeze_ swapaxes_ swapdims_ as_strided_ resize_ resize_as_ set_")


def name_of(node: fx.Node) -> str | None:
    """The name of the tensor method, Python operator or function of PyTorch's that a node calls."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function" or isinstance(node.target, OPERATORS):
        return None
    library = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return getattr(node.target, "__name__", None) if library in ("torch", "_operator") else None


def bound(node: fx.Node, parameters: Mapping[str, Any]) -> dict[str, Any] | None:
    """A call's arguments after its first, by name and with these defaults. None if it has others."""
    if not node.args or len(node.args) - 1 > len(parameters) or node.kwargs.keys() - parameters.keys():
        return None
    return {**parameters, **dict(zip(parameters, node.args[1:], strict=False)), **node.kwargs}


def is_blind(node: fx.Node) -> bool:
    if node.meta.get("opaque"):
        return False
    if node.target in MARKERS or node.meta.get("blind"):
        return True
    if name_of(node) in CONVOLUTIONS:
        weight = example(node.args[1] if len(node.args) > 1 else node.kwargs["weight"])
        return not (isinstance(weight, Tensor) and might_overrun(weight))
    if name_of(node) in ("avg_pool1d", "avg_pool2d"):  # see `ops.resample.reference.average_pool`
        return (node.args[3] if len(node.args) > 3 else node.kwargs.get("padding", 0)) in (0, (0,), [0], (0, 0), [0, 0])
    return name_of(node) in BLIND and not {"out", "memory_format"} & node.kwargs.keys()


def may_change(node: fx.Node) -> list[fx.Node]:
    """The operands that a stock call may write to."""
    name = name_of(node) or ""
    if name not in _READ_ONLY or name in _ADVANCING or "out" in node.kwargs:
        return node.all_input_nodes
    says_so = node.kwargs.get("inplace") or (name in _MAY_WORK_IN_PLACE and node.args[-1] is True)
    return node.all_input_nodes[:1] if says_so or name.endswith("_") or name in _IN_PLACE_OPERATORS else []


def changes_state(node: fx.Node) -> bool:
    """A call that gives no value is made for its effect, such as turning autocast or gradients on or off."""
    gives_value = any(isinstance(leaf, _VALUES) for leaf in tree_leaves(example(node)))
    return node.op.startswith("call") and not gives_value and name_of(node) not in _HARMLESS


def in_the_same_modes(first: fx.Node, last: fx.Node) -> bool:
    """Whether no such call lies between the two. A copy or a view that is made under `no_grad` stops a gradient."""
    while first is not last and not changes_state(first):
        first = first.next
    return first is last
