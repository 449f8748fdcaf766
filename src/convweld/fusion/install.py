"""Giving a module a generated forward by changing its class, and taking it back.

A forward on the instance would stay bound to the original in nn.DataParallel's replicas; one on the class does not.
"""

import copy
import copyreg
import functools
from typing import Any

import torch
from torch import fx, nn

from convweld.fusion import compiled, layout
from convweld.fusion.classes import CHANNELS_LAST, PROGRAMS, STOCK, is_fused
from convweld.fusion.program import programs_of, signature_of
from convweld.fusion.scope import scope
from convweld.nn._layers import has_global_hooks
from convweld.ops.common.tensors import is_transformed, is_transformed_while_compiling


def _dispatch(module: nn.Module, stock: Any, channels_last: bool, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        program, live = compiled.find_program(module, args, kwargs, channels_last)
        if program is None:
            return stock.forward(module, *args, **kwargs)
    else:
        program, live = programs_of(module).find(module, signature_of(args, kwargs), channels_last)
    if program.run is not None:
        return program.run(None, live, program.sites, *args, *kwargs.values())
    if scope.observer:
        scope.observer.untraced(module, program.reason)
    if program.views:
        return layout.invoke_rescuing_views(stock.forward, module, *args, **kwargs)
    return stock.forward(module, *args, **kwargs)


def _is_fx(args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], fx.Proxy)


@functools.cache
def fused_class(stock: Any, channels_last: bool) -> type:
    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        if has_global_hooks() or (is_transformed_while_compiling() if compiling else is_transformed() or _is_fx(args)):
            return stock.forward(self, *args, **kwargs)
        if scope.inside:
            if not compiling and layout.is_rescuing():
                with layout.not_rescuing():
                    return _dispatch(self, stock, channels_last, args, kwargs)
            return _dispatch(self, stock, channels_last, args, kwargs)
        scope.inside = True
        try:
            outputs = _dispatch(self, stock, channels_last, args, kwargs)
        finally:
            scope.inside = False
        return layout.restore(self, (args, kwargs), outputs) if channels_last else outputs

    # Dynamo limits the compilations of each code object, so every class has its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]

    def reduce(self: nn.Module, protocol: int) -> Any:
        reduced = stock.__reduce_ex__(self, max(protocol, 2))
        if reduced[0] is not copyreg.__newobj__ or type(self) is not fused:  # type: ignore[attr-defined]
            return reduced
        state = reduced[2]
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != PROGRAMS}
        return restore, (stock, channels_last), state, *reduced[3:]

    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce, "__prepare_scriptable__": _stock_twin}
    fused = type(stock)(stock.__name__, (stock,), members | {STOCK: stock, CHANNELS_LAST: channels_last})
    return fused


def _enrol(module: nn.Module) -> None:
    programs_of(module)
    compiled.modules[id(module)] = module


def restore(stock: type, channels_last: bool) -> nn.Module:
    """Pickles of fused models name this function: its place and its arguments are a stored format, and never change."""
    module: nn.Module = object.__new__(fused_class(stock, channels_last))
    _enrol(module)
    return module


def _stock_twin(module: Any) -> Any:
    """For torch.jit.script, which reads source code: stock modules that share the fused ones' tensors."""
    if module is None or not any(map(is_fused, module.modules())):
        return module
    twin = copy.copy(module)
    twin._modules = {name: _stock_twin(child) for name, child in module._modules.items()}
    uninstall(twin)
    return twin


def install(module: nn.Module, channels_last: bool) -> None:
    uninstall(module)
    stock: Any = type(module)
    module.__class__ = fused_class(stock, channels_last)
    _enrol(module)


def _without_ours(kind: type) -> type:
    """A class as it would be without `fuse`, also where another tool has since made a subclass of ours."""
    if STOCK in vars(kind) or not hasattr(kind, STOCK):
        return vars(kind).get(STOCK, kind)
    members = {name: member for name, member in vars(kind).items() if name not in ("__dict__", "__weakref__")}
    return type(kind)(kind.__name__, tuple(map(_without_ours, kind.__bases__)), members)


def uninstall(module: nn.Module) -> None:
    if is_fused(module):
        module.__class__ = _without_ours(type(module))
        module.__dict__.pop(PROGRAMS, None)
