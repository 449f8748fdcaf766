"""Giving modules their entries, keeping them through copies and pickles, and taking them back."""

import copy
import copyreg
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from convweld.fusion.bound import Bound, is_rebound, release_aliases
from convweld.fusion.entry import Entry
from convweld.fusion.options import Options
from convweld.fusion.recognize import is_convolution, is_layer, is_torchs, kind_of
from convweld.fusion.trainers import copy_must_be_stock, is_front
from convweld.fusion.views import names_in
from convweld.runtime.torch_compat import (
    REPLICATE,
    children,
    compiled_inside,
    is_allowed_in_graph,
    is_compiled_in_place,
    set_children,
)


def entries(module: nn.Module) -> list[Entry]:
    return [value for value in vars(module).values() if isinstance(value, Entry)]


def is_fused(module: nn.Module) -> bool:
    return isinstance(vars(module).get("__reduce_ex__"), _Protocol)


class _Protocol(Bound):
    """A method by which Python or PyTorch copies a module. Left alone, the copy's entries would run the original."""

    def __init__(self, module: nn.Module, name: str, method: Callable[..., Any], options: Options) -> None:
        super().__init__(module, name)
        self.method, self.options = method, options

    def __call__(self, *args: Any) -> Any:
        return self.method(self.module(), *args)

    def for_copy(self, twin: nn.Module) -> Any:
        """For a class with a `__deepcopy__` of its own."""
        if not is_fused(twin):
            _install_like(self.module(), twin)
        return vars(twin)[self.name]


class _Entry(Entry):
    def for_copy(self, twin: nn.Module) -> Any:
        if not is_fused(twin) and copy_must_be_stock():
            return super().for_copy(twin)
        if not is_fused(twin):
            _install_like(self.module(), twin)
        return vars(twin).get(self.name) or _Entry(twin, self.name, self.options, self.adopt)


def _options(module: nn.Module) -> Options:
    return vars(module)["__reduce_ex__"].options


def _own_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, value in vars(module).items() if _is_ours(name, value) and name not in _PROTOCOLS)


def _is_ours(name: str, value: Any) -> bool:
    return (isinstance(value, Bound) and value.name == name) or is_rebound(value)


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    if isinstance(reduced, str):
        return reduced
    make, arguments, *rest = (_without_ours(part) for part in reduced)
    if copy_must_be_stock():
        return make, tuple(map(_without_ours, arguments)), *rest
    options = _options(module)
    settings = (options.channels_last, _own_names(module), *[True] * options.cuda_graphs)
    if make is copyreg.__newobj__ and arguments == (type(module),):  # type: ignore[attr-defined]
        return restore, (type(module), *settings), *rest
    return restore_made, (make, tuple(map(_without_ours, arguments)), *settings), *rest


def _without_ours(state: Any) -> Any:
    return {name: value for name, value in state.items() if not _is_ours(name, value)} if type(state) is dict else state


def restore(
    stock: type, channels_last: bool, methods: Sequence[str] = ("forward",), cuda_graphs: bool = False
) -> nn.Module:
    """Pickles of fused models name this function, so its place and its arguments are a stored format."""
    module: nn.Module = object.__new__(stock)
    _install(module, Options(channels_last, cuda_graphs), methods)
    return module


def restore_made(
    make: Any, arguments: Any, channels_last: bool, methods: Sequence[str], cuda_graphs: bool = False
) -> nn.Module:
    """The same for a class that is pickled in a way of its own. It is a stored format too."""
    module = make(*arguments)
    _install(module, Options(channels_last, cuda_graphs), methods)
    return module


def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), REPLICATE)(module)
    _remove(replica)
    for each in module, replica:  # the original may lack an entry too
        _install_like(module, each)
    for name in _own_names(module):  # there are new replicas at every step
        vars(replica)[name].captures = vars(module)[name].captures
    return replica


def _for_script(module: Any) -> Any:
    """torch.jit.script reads source code, so it gets stock modules that share the fused ones' tensors."""
    if module is None or not any(map(is_fused, module.modules())):
        return module
    twin = copy.copy(module)
    _remove(twin)
    set_children(twin, {name: _for_script(child) for name, child in children(module).items()})
    return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin


_PROTOCOLS: dict[str, Callable[..., Any]] = {
    "__reduce_ex__": _reduce,
    REPLICATE: _replicate,
    "__prepare_scriptable__": _for_script,
}


def _install(module: nn.Module, options: Options, methods: Sequence[str]) -> None:
    """An attribute that the instance has already is the user's, and stays."""
    attributes = vars(module)
    for name in methods:
        if (name not in attributes or is_rebound(attributes[name])) and hasattr(type(module), name):
            attributes[name] = _Entry(module, name, options, adopt)
    for name, method in _PROTOCOLS.items():
        if name not in attributes:
            attributes[name] = _Protocol(module, name, method, options)


def _install_like(module: nn.Module, twin: nn.Module) -> None:
    _install(twin, _options(module), _own_names(module))


def _remove(module: nn.Module) -> dict[str, Any]:
    attributes = vars(module)
    return {name: attributes.pop(name) for name, value in list(attributes.items()) if _is_ours(name, value)}


def _methods(module: nn.Module, working: set[str]) -> Iterator[str]:
    """The forward, unless it is a wrapper of PyTorch's; and other methods that use a child which holds layers."""
    kind = type(module)
    definer = next(owner for owner in kind.__mro__ if "forward" in vars(owner))
    if definer is nn.Sequential or not is_torchs(definer) or kind_of(kind) or isinstance(module, fx.GraphModule):
        yield "forward"
    for name in {name for owner in kind.__mro__ if not is_torchs(owner) for name in vars(owner)}:
        function = inspect.getattr_static(kind, name)
        if type(function) is not types.FunctionType or name.startswith("__") or hasattr(nn.Module, name):
            continue
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        trains = "backward" in (names := names_in(code))
        if names & working and code.co_argcount > 1 and not trains and not inspect.isgeneratorfunction(function):
            yield name


def _wanted(module: nn.Module, found: dict[nn.Module, tuple[str, ...] | None]) -> bool:
    """Whether the module holds a layer, or any convolution. `found` gets each such module's methods to give entries."""
    if module not in found:
        found[module] = None
        if not isinstance(module, torch.jit.ScriptModule):
            working = {name for name, child in children(module).items() if child is not None and _wanted(child, found)}
            if working or is_layer(module):
                found[module] = tuple(sorted(_methods(module, working)))
            elif is_convolution(module):
                found[module] = ()
    return found[module] is not None


def _survey(model: nn.Module) -> dict[nn.Module, tuple[str, ...]]:
    found: dict[nn.Module, tuple[str, ...] | None] = {}
    _wanted(model, found)
    return {module: methods for module, methods in found.items() if methods and not is_front(module)}


def install(model: nn.Module, options: Options) -> None:
    """If it fails, the model is as it was."""
    wanted = _survey(model)
    before = {module: _remove(module) for module in model.modules()}
    try:
        for module, methods in wanted.items():
            _install(module, options, methods)
    except BaseException:
        for module, attributes in before.items():
            _remove(module)
            vars(module).update(attributes)
        raise


def adopt(module: nn.Module) -> bool:
    """Before a trace: modules that have joined a fused one since get their entries. False if it is not fused."""
    if not is_fused(module):
        return False
    for each, methods in _survey(module).items():
        _install(each, _options(module), methods)
    compiled = set(map(compiled_inside, module.modules()))
    for each in module.modules():
        for entry in entries(each):
            entry.is_compiled = each in compiled or is_compiled_in_place(each)
            entry.hidden_method = getattr(type(each), entry.name) if is_allowed_in_graph(type(each)) else None
    return True


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        for entry in entries(module):
            entry.drop_graphs()
        _remove(module)
        release_aliases(module)
