"""The part that each node of a traced graph can play in a chain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch.nn.functional as F
from torch import fx, nn

from convweld.fusion import kinds, leaves
from convweld.fusion.standins import Reference, Untraceable, Value, name_of, value_of

if TYPE_CHECKING:
    from convweld.fusion.trace import Tracer


class Role(NamedTuple):
    kind: str  # "conv", "norm", "act", "add", "max_pool", "drop_path", or "pure" for any other call with no effects
    operands: tuple[Any, ...] = ()
    slot: int = -1  # of the module
    detail: Any = None  # an Activation; a MaxPool; whether a convolution pads "same"; the norm; a pure call's name
    in_place: bool = False


def _module_node(
    tracer: Tracer, kind: str, module: Reference, x: Value, detail: Any = None, in_place: bool = False
) -> Value:
    """A call of the module, which the matcher may take into a chain."""
    node = tracer.create_proxy("call_function", leaves.runner(value_of(module), module), (module, x), {}).node
    node.meta["role"] = Role(kind, (x.node,), tracer.guards.slot(name_of(module)), detail, in_place)
    node.meta["module"] = module
    return tracer.marked(node, tensor=True)


def _drops_nothing(tracer: Tracer, module: Reference) -> bool:
    """Guards only whether the rate is zero, since schedules change it."""
    rate = "drop_prob" if hasattr(value_of(module), "drop_prob") else "p"
    zero = bool(getattr(value_of(module), rate) == 0)
    tracer.guards.require(f"({name_of(module)}.{rate} == 0) == {zero}")
    return zero or not module.training


def _unit(tracer: Tracer, unit: Reference, x: Value, z: Value | None = None) -> Value:
    if (z is not None) != (unit.fuse_add or unit.has_shortcut):
        raise Untraceable("is given the wrong number of tensors")
    out = unit.bn(unit.conv(x))
    if z is not None:
        out = out + (unit.shortcut_bn(unit.shortcut_conv(z)) if unit.has_shortcut else z)
    if unit.act is None:
        return out
    function = getattr(F, unit.act.removesuffix("_tanh"))
    options = {"approximate": "tanh"} if unit.act == "gelu_tanh" else {}
    return tracer.replay(Reference(tracer, tracer.guards.constant(function), function), (out,), options)


def record(tracer: Tracer, kind: str, module: Reference, /, *args: Any, **kwargs: Any) -> Any:
    """Trace a call of a module of a known kind."""
    if kind == "unit":
        return _unit(tracer, module, *args, **kwargs)
    (x,) = *args, *kwargs.values()
    if kind == "identity" or (kind in ("dropout", "drop_path") and _drops_nothing(tracer, module)):
        return x
    if kind == "norm":
        return _module_node(tracer, "norm", module, x, value_of(module))
    if kind == "norm_act":
        x = _module_node(tracer, "norm", module, x, value_of(module))
        for child in ("drop", "act"):
            x = getattr(module, child)(x) if hasattr(module, child) else x
        return x
    if kind in ("conv", "conv_same") and module.padding_mode == "zeros":
        return _module_node(tracer, "conv", module, x, kind == "conv_same")
    if kind == "act" and (found := kinds.module_activation(value_of(module), module)):
        return _module_node(tracer, "act", module, x, *found)
    if kind == "max_pool" and (pool := kinds.max_pool(module)):
        return _module_node(tracer, "max_pool", module, x, pool)
    if kind == "drop_path" and getattr(module, "mode", "row") == "row":
        return _module_node(tracer, "drop_path", module, x)
    if kind == "pure" and getattr(module, "output_size", None) in (1, (1, 1), [1, 1]):
        return _module_node(tracer, "pure", module, x, "global mean")
    if kind in ("sigmoid", "hardsigmoid") and not getattr(module, "inplace", False):
        return _module_node(tracer, "pure", module, x, kind)
    if kind == "hardsigmoid":
        return tracer.replay(Reference(tracer, tracer.guards.constant(F.hardsigmoid), F.hardsigmoid), (x, True), {})
    if kind in ("pure", "conv", "conv_same", "conv1d", "softmax"):
        return _module_node(tracer, "pure", module, x)
    return tracer.replay(module, (x,), {})


def call_of(node: fx.Node) -> tuple[Any, tuple[Any, ...]]:
    """The function, or the method's name, that a node calls, and its positional arguments."""
    if "callee" in node.meta:
        return node.meta["callee"], node.args[1:]
    return (node.target, node.args) if node.op in ("call_function", "call_method") else (None, ())


def role_of(node: fx.Node) -> Role | None:
    """None for a node that may have any effect."""
    if "role" in node.meta:
        return node.meta["role"]
    callee, args = call_of(node)
    if not args or not isinstance(args[0], fx.Node):
        return None
    if found := kinds.call_activation(callee, args[1:], node.kwargs):
        return Role("act", args[:1], -1, *found)
    if callee in kinds.ADDS and len(args) == 2 and isinstance(args[1], fx.Node) and not node.kwargs:
        return Role("add", args, in_place=kinds.ADDS[callee])
    return None


def takes_any_rank(norm: Role) -> bool:
    """SyncBatchNorm also stands in for BatchNorm1d and BatchNorm3d."""
    return isinstance(norm.detail, nn.SyncBatchNorm)
