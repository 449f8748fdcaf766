"""What a forward sees while it is traced. It gets no real object, so tracing can change nothing.

Tensors, and results of calls that are replayed rather than followed, are `Value`s. Modules, functions and classes are
`Reference`s, whose every read becomes a guard.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import fx, nn

if TYPE_CHECKING:
    from convweld.fusion.trace import Tracer


class Untraceable(Exception):
    """Says why, as the end of a sentence that begins "its forward"."""


class Value(fx.Proxy):
    """A proxy that also records what fx's would lose: updates in place."""

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

    def __bool__(self) -> NoReturn:
        raise Untraceable("branches on a value known only at run time")

    def __str__(self) -> NoReturn:
        raise Untraceable("formats a value known only at run time")


class _Attribute(fx.proxy.Attribute, Value):
    pass


def _record_in_place(name: str) -> None:
    def method(self: Value, *others: Any) -> Any:
        return self.tracer.create_proxy("call_function", getattr(operator, name), (self, *others), {})

    setattr(Value, f"__{name}__", method)


for _name in "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift setitem".split():  # noqa: SIM905
    _record_in_place(_name)


class Reference:
    """Stands for an object that guards call `name`."""

    __slots__ = ("__state",)

    def __init__(self, tracer: Tracer, name: str, value: Any) -> None:
        self.__state = (tracer, name, value)

    def __getattr__(self, attribute: str) -> Any:
        return self.__state[0].read(self, attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__state[0].call(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        children = self.__state[0].children(self, "__iter__")
        return iter(children if isinstance(self.__state[2], nn.ModuleDict) else children.values())

    def __len__(self) -> int:
        return len(self.__state[0].children(self, "__len__"))

    def __bool__(self) -> bool:
        return len(self) > 0 if hasattr(self.__state[2], "__len__") else True

    def __getitem__(self, index: Any) -> Any:
        children = self.__state[0].children(self, "__getitem__")
        if isinstance(self.__state[2], nn.ModuleDict):
            return children[index]
        return list(children.values())[index]

    def __eq__(self, other: object) -> bool:
        if other is None:
            return False
        raise Untraceable("compares modules or functions")

    def __hash__(self) -> NoReturn:
        raise Untraceable("uses a module or a function as a key")

    def __repr__(self) -> NoReturn:
        raise Untraceable("formats a module or a function")


def name_of(reference: Reference) -> str:
    return reference._Reference__state[1]


def value_of(reference: Reference) -> Any:
    return reference._Reference__state[2]


def _real(kinds: Any) -> Any:
    if isinstance(kinds, tuple):
        return tuple(map(_real, kinds))
    return value_of(kinds) if isinstance(kinds, Reference) else kinds


def _isinstance(value: Any, kinds: Any) -> bool:
    if not isinstance(value, Value):
        return isinstance(value_of(value) if isinstance(value, Reference) else value, _real(kinds))
    if not value.node.meta.get("tensor"):
        raise Untraceable("asks for the type of a value known only at run time")
    return issubclass(torch.Tensor, _real(kinds))


def _of_known(function: Any) -> Any:
    def checked(owner: Any, *rest: Any) -> Any:
        if isinstance(owner, Value):
            raise Untraceable(f"calls {function.__name__} on a value known only at run time")
        return function(owner, *rest)

    return checked


_PURE = "abs all any bool dict enumerate float int len list max min range reversed slice str sum tuple zip".split()  # noqa: SIM905
BUILTINS = {name: getattr(builtins, name) for name in _PURE}
BUILTINS |= {"isinstance": _isinstance, "getattr": _of_known(getattr), "hasattr": _of_known(hasattr)}


class Globals(dict[str, Any]):
    """A function's globals, each turned into a stand-in when it is first read."""

    def __init__(self, tracer: Tracer, real: dict[str, Any], **given: Any) -> None:
        super().__init__(given, __builtins__={})
        self._tracer, self._real = tracer, real

    def __missing__(self, name: str) -> Any:
        guards = self._tracer.guards
        if name in self._real:
            self._tracer.check_unassigned(name)
            return self._tracer.stand_in(f"{guards.constant(self._real)}[{name!r}]", self._real[name])
        if name in BUILTINS:
            return BUILTINS[name]
        if name != "print":
            raise Untraceable(f"uses `{name}`")
        return Reference(self._tracer, guards.constant(print), print)
