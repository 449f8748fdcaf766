"""An attribute of a module that acts as a method of it, and does not keep it alive."""

import copy
import inspect
import weakref
from functools import partial
from typing import Any

from torch import nn


def _let_go(attributes: dict[str, Any], _: object) -> None:
    for name in [name for name, value in attributes.items() if isinstance(value, Bound)]:
        del attributes[name]


class Bound:
    """It holds the module weakly, so that `del model` frees the weights at once.

    `Model().forward(x)` must work too, where nothing else holds the module. So it holds the module's attributes, and
    can make the module again from them. That is a cycle, which the module's end breaks.
    """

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
