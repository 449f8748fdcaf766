"""Turning a forward into a torch.fx graph, with the guards under which the graph stays true.

Children that hold convolutions or norms are followed into. Every other call is recorded and replayed in its place, so
random numbers, logging and the like still happen at each call. A child that does not trace is such a call.
"""

import copy
import enum
import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from convweld.fusion import code, layout, roles
from convweld.fusion.classes import stock_method, stock_type
from convweld.fusion.guards import Guards
from convweld.fusion.kinds import holds_work, is_norm, kind_of
from convweld.fusion.standins import Globals, Reference, Untraceable, Value, name_of, value_of
from convweld.nn._layers import is_watched

_SCALARS = (bool, int, float, str, type(None), torch.dtype, enum.Enum)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# A fused forward never runs where these are true.
_ALWAYS_FALSE = (
    torch.jit.is_scripting,
    torch.jit.is_tracing,
    torch._C._get_tracing_state,
    torch.onnx.is_in_onnx_export,
)


def invoke(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    return callee(*args, **kwargs)


def _is_constant(value: Any) -> bool:
    # An empty list is likely to be filled by a hook while the forward runs.
    if type(value) is tuple or (type(value) is list and value):
        return all(map(_is_constant, value))
    return isinstance(value, _SCALARS)


class Tracer(fx.proxy.GraphAppendingTracer):
    """The graph's first inputs are what the guards' `Bind` returns, and the chains that will be found in it."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.guards = Guards()
        self.live, self.sites = self.graph.placeholder("live"), self.graph.placeholder("sites")
        self.replayed: list[str] = []  # variables that name the modules which the graph calls as they are
        self._assigned: set[str] = set()  # attributes that replayed code may have changed since the guards ran
        self._unknowns = 0

    def proxy(self, node: fx.Node) -> Value:
        return Value(node, self)

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: Any = None, type_expr: Any = None
    ) -> fx.Node:
        return self.graph.create_node(kind, target, args, kwargs, name)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> Value:
        node = self.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs))
        return self.marked(node, unknown=any(source.meta.get("unknown") for source in node.all_input_nodes))

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Reference):
            node = self.graph.call_function(operator.getitem, (self.live, self.guards.slot(name_of(a))))
            node.meta["role"] = roles.Role("pure")
            return node
        return self.constant_node(a) if isinstance(a, enum.Enum) else super().create_arg(a)

    def constant_node(self, value: Any) -> fx.Node:
        return self.create_arg(Reference(self, self.guards.constant(value), value))

    def marked(self, node: fx.Node, *, tensor: bool = False, unknown: bool = False) -> Value:
        """`unknown` says that the value might be None."""
        node.meta |= {"tensor": tensor, "unknown": unknown}
        self._unknowns += unknown
        return self.proxy(node)

    def check_unassigned(self, attribute: str) -> None:
        if attribute in self._assigned:
            raise Untraceable(f"reads `{attribute}` after a call that may assign it")

    def stand_in(self, expression: str, value: Any) -> Any:
        """What traced code gets for `value`, which guards find at `expression`."""
        guards, name = self.guards, self.guards.variable(expression)
        kind = guards.constant(type(value))
        if _is_constant(value):
            # Written out, since torch.compile would make a float that it finds in a variable symbolic.
            same = f"float('{value}')" if type(value) is float else guards.constant(copy.deepcopy(value))
            guards.require(f"type({name}) is {kind} and {name} == {same}")
            return fx.immutable_collections.immutable_list(value) if type(value) is list else value
        if isinstance(value, nn.Module):
            guards.require(f"type({name}) is {kind}")
            return Reference(self, name, value)
        if isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type):
            guards.require(f"{name} is {guards.constant(value)}")
            return Reference(self, name, value)
        tensor = isinstance(value, torch.Tensor)
        guards.require(f"isinstance({name}, {guards.constant(torch.Tensor)})" if tensor else f"type({name}) is {kind}")
        return self.marked(self.create_arg(Reference(self, name, value)), tensor=tensor, unknown=not tensor)

    def read(self, owner: Reference, attribute: str) -> Any:
        name, value = name_of(owner), value_of(owner)
        self.check_unassigned(attribute)
        if isinstance(value, nn.Module):
            if attribute in value._modules:
                return self.stand_in(f"{name}._modules[{attribute!r}]", value._modules[attribute])
            definer, defined = stock_method(value, attribute) or (None, None)
            if definer and hasattr(defined, "__get__") and attribute not in vars(value):
                return self._method(owner, definer, attribute)
        if not hasattr(value, attribute):
            self.guards.require(f"not hasattr({name}, {attribute!r})")
        return self.stand_in(f"getattr({name}, {attribute!r})", getattr(value, attribute))

    def _method(self, owner: Reference, definer: type, attribute: str) -> Any:
        defined = vars(definer)[attribute]
        if definer is nn.ModuleDict and attribute in ("keys", "values", "items"):
            return getattr(self.children(owner, attribute), attribute)
        if definer is nn.Module and attribute in ("children", "named_children"):
            children, names = self._all_children(owner), [name for name, _ in value_of(owner).named_children()]
            return lambda: iter(
                [children[name] if attribute == "children" else (name, children[name]) for name in names]
            )
        if definer is nn.Sequential and attribute == "forward":
            return lambda input: functools.reduce(lambda value, child: child(value), owner, input)
        if code.is_torchs(definer):
            raise Untraceable(f"uses {definer.__name__}.{attribute}")
        self.guards.require(f"{self.guards.constant(vars(definer))}[{attribute!r}] is {self.guards.constant(defined)}")
        if attribute != "forward":
            self.guards.require(f"{attribute!r} not in {name_of(owner)}.__dict__")
        if isinstance(defined, property):
            return self._follow(defined.fget, owner, definer, owner)
        if isinstance(defined, staticmethod):
            return functools.partial(self._follow, defined.__func__, owner, definer)
        return functools.partial(self._follow, defined, owner, definer, owner)

    def _follow(self, function: Any, owner: Reference, definer: type, /, *args: Any, **kwargs: Any) -> Any:
        """Run one of a module's own methods on stand-ins."""
        if not isinstance(function, FunctionType):
            raise Untraceable("is not a plain Python function")
        screening = code.screen(function.__code__)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if screening.refusal or not all(map(_is_constant, defaults)):
            raise Untraceable(screening.refusal or "has a default argument that is not a constant")
        namespace = Globals(self, function.__globals__, super=functools.partial(_Super, self, owner, definer))
        twin = FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        before = self._unknowns
        result = twin(*args, **kwargs)
        if screening.tests_for_none:
            given = [leaf.node for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Value)]
            if self._unknowns > before or any(node.meta["unknown"] for node in given):
                raise Untraceable("tests whether a value known only at run time is None")
        return result

    def children(self, container: Reference, method: str) -> dict[str, Any]:
        module = value_of(container)
        if not isinstance(module, _CONTAINERS) or (stock_method(module, method) or (None,))[0] not in _CONTAINERS:
            raise Untraceable(f"uses {method} of a {type(module).__name__}")
        return self._all_children(container)

    def _all_children(self, parent: Reference) -> dict[str, Any]:
        name, module = name_of(parent), value_of(parent)
        self.guards.require(f"tuple({name}._modules) == {tuple(module._modules)!r}")
        return {key: self.stand_in(f"{name}._modules[{key!r}]", child) for key, child in module._modules.items()}

    def call(self, callee: Reference, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = value_of(callee)
        if not isinstance(value, nn.Module):
            return False if value in _ALWAYS_FALSE else self.replay(callee, args, kwargs)
        watched = is_watched(value)
        self.guards.require(f"is_watched({name_of(callee)}) is {watched}")
        if watched:
            return self.replay(callee, args, kwargs)
        start, state = len(self.graph.nodes), (len(self.replayed), self._unknowns)
        try:
            result = self.enter(callee, args, kwargs)
            # A module with no work of ours is followed only to see through a thin wrapper around an activation.
            added = [node for node in self._nodes_since(start) if node.args[:1] != (self.live,)]
            if kind_of(value) or holds_work(value) or isinstance(value, nn.Sequential) or len(added) <= 1:
                return result
        except Exception:  # whatever stopped the trace, calling the child is right
            pass
        for node in self._nodes_since(start):
            self.graph.erase_node(node)
        del self.replayed[state[0] :]
        self._unknowns = state[1]
        return self.replay(callee, args, kwargs)

    def _nodes_since(self, start: int) -> list[fx.Node]:
        """Newest first."""
        return [node for node, _ in zip(reversed(self.graph.nodes), range(len(self.graph.nodes) - start), strict=False)]

    def enter(self, callee: Reference, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace a module's forward, its hooks aside."""
        module = value_of(callee)
        if kind := kind_of(module):
            self.guards.require(f"{self.guards.constant(stock_type(module))}.forward is {self._forward_of(module)}")
            return roles.record(self, kind, callee, *args, **kwargs)
        if is_norm(module) or isinstance(module, nn.modules.conv._ConvNd):
            raise Untraceable("belongs to a subclass that convweld does not know")
        if (stock_method(module, "__call__") or (None,))[0] is not nn.Module:
            raise Untraceable("is reached through the class's own __call__")
        definer, _ = stock_method(module, "forward") or (nn.Module, None)
        return self._method(callee, definer, "forward")(*args, **kwargs)

    def _forward_of(self, module: nn.Module) -> str:
        forward = stock_type(module).forward  # type: ignore[attr-defined]
        if forward.__module__.partition(".")[0] != stock_type(module).__module__.partition(".")[0]:
            raise Untraceable("has been replaced on its class")
        return self.guards.constant(forward)

    def replay(self, callee: Reference, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """Record a call that runs as it is."""
        value = value_of(callee)
        is_module = isinstance(value, nn.Module)
        trusted = code.is_torchs(type(value) if is_module else value) and not isinstance(value, _CONTAINERS)
        if not trusted and any(isinstance(given, list | dict) for given in (*args, *kwargs.values())):
            raise Untraceable("passes a list or a dict to code that may change it")
        target: Callable[..., Any] = layout.invoke_rescuing_views if code.reach(value).views else invoke
        for part in value.modules() if is_module else (value,):
            self._assigned |= code.reach(part).assigns
        if is_module:
            self.replayed.append(name_of(callee))
        node = self.create_node("call_function", target, self.create_arg((callee, *args)), self.create_arg(kwargs))
        node.meta["callee"] = None if is_module else value
        return self.marked(node, unknown=not trusted)


class _Super:
    def __init__(self, tracer: Tracer, owner: Reference, definer: type, *explicit: Any) -> None:
        order = type(value_of(owner)).__mro__
        self.__state = (tracer, owner, order[order.index(value_of(explicit[0]) if explicit else definer) + 1 :])

    def __getattr__(self, attribute: str) -> Any:
        tracer, owner, later = self.__state
        return tracer._method(owner, next(definer for definer in later if attribute in vars(definer)), attribute)
