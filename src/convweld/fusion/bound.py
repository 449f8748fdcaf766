"""An attribute of a module that acts as a method of it, and does not keep it alive."""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling


def _let_go(attributes: dict[str, Any], _: object) -> None:
    for name in [name for name, value in attributes.items() if isinstance(value, Bound)]:
        del attributes[name]


class Bound:
    """It holds the module weakly, so that `del model` frees the weights at once.

    `Model().forward(x)` must work too, where nothing else holds the module. So it holds the module's attributes, and
    can make the module again from them. That is a cycle, which the module's end breaks.
    """

    # An entry's gives a fused module the entries that it lacks.
    adopt: Callable[[nn.Module], bool] = staticmethod(lambda module: False)

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name, self._class, self._attributes = name, type(module), vars(module)
        self.reference: Any = weakref.ref(module, partial(_let_go, self._attributes))

    def module(self) -> Any:
        module = self.reference()
        if module is None:
            module = self._revived = object.__new__(self._class)
            object.__setattr__(module, "__dict__", self._attributes)
            self.reference = weakref.ref(module)
        return module

    @property
    def __self__(self) -> Any:
        return self.module()

    @property
    def __func__(self) -> "_Unbound":
        return _Unbound(self._class, self.name, self.adopt)

    @property
    def __wrapped__(self) -> Any:
        """The method that it stands for, from which `inspect.signature` reads."""
        module = self.module()
        return inspect.getattr_static(type(module), self.name).__get__(module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__annotations__", "__defaults__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a bound method is pickled. A module's own pickle leaves this attribute out."""
        return getattr, (self.module(), self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.for_copy(copy.deepcopy(self.module(), memo))

    def for_copy(self, twin: nn.Module) -> Any:
        return getattr(twin, self.name)


class _Unbound:
    """What a method's function is to the method. Accelerate wraps it and binds the wrapper to the module.

    A wrapper around the `Bound` itself would be shared by a deep copy, which would then run the original's weights.
    """

    def __init__(self, kind: type, name: str, adopt: Callable[[nn.Module], bool]) -> None:
        update_wrapper(self, getattr(kind, name))
        self._name, self._adopt = name, adopt

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and is_rebound(vars(module).get(self._name)):
            self._adopt(module)
        # Whoever wraps a method keeps it under another name. Inside a trace, that would only call the class's method.
        for value in () if is_dynamo_compiling() else vars(module).values():
            if isinstance(value, Bound) and value.name == self._name and value.reference() is module:
                return value(*args, **kwargs)  # type: ignore[operator]
        return getattr(type(module), self._name)(module, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Accelerate takes wrappers off until it meets the method that it kept, and only then puts that one back."""
        if isinstance(other, Bound):
            return other.name == self._name
        return isinstance(other, _Unbound) and vars(other)["__wrapped__"] is vars(self)["__wrapped__"]

    def __hash__(self) -> int:
        return hash(self._name)


def is_rebound(value: object) -> bool:
    """Accelerate before 1.16 takes its wrapper off by binding the function to the module again, and drops the entry."""
    return isinstance(value, MethodType) and isinstance(value.__func__, _Unbound)


def release_aliases(module: nn.Module) -> None:
    """Where the module keeps one of its methods under another name, it gets the stock method."""
    attributes = vars(module)
    for name, value in attributes.items():
        if isinstance(value, Bound) and value.reference() is module:
            attributes[name] = value.__wrapped__
