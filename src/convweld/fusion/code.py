"""What can be told of a forward from its bytecode, without running it."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

_EFFECTS = {
    "STORE_ATTR": "assigns to an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "assigns to a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "imports a module",
    "PUSH_EXC_INFO": "has a `with` or `try` block",
}
_VIEWS = frozenset({"view", "view_as", "view_as_complex"})


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class Screening(NamedTuple):
    refusal: str  # why a trace would miss something that the code does; empty if it would not
    tests_for_none: bool  # something other than `self.attribute`, which a trace cannot intercept


@functools.lru_cache(maxsize=1024)
def screen(code: CodeType) -> Screening:
    if set(code.co_freevars) - {"__class__"}:
        return Screening("is wrapped by a decorator or uses a closure's variables", False)
    tests_for_none = False
    for block in _nested(code):
        steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in _EFFECTS:
                return Screening(_EFFECTS[step.opname], False)
            if step.opname == "IS_OP":
                if steps[index - 1].opname != "LOAD_CONST":
                    return Screening("compares objects with `is`", False)
                index -= 1
            elif not step.opname.endswith("_NONE"):
                continue
            owner, attribute = steps[index - 2], steps[index - 1]
            tests_for_none |= not (attribute.opname == "LOAD_ATTR" and owner.argval == code.co_varnames[0])
    return Screening("", tests_for_none)


def is_torchs(callee: Any) -> bool:
    owner = getattr(callee, "__module__", None) or ""
    return owner == "torch" or owner.startswith("torch.")


class Reach(NamedTuple):
    """What some code, or the code that it names, may do."""

    views: bool = False  # call a view that a channels-last map can refuse
    assigns: frozenset[str] = frozenset()  # attributes

    def __or__(self, other: "Reach") -> "Reach":
        return Reach(self.views or other.views, self.assigns | other.assigns)


def _functions(callee: Any) -> list[Any]:
    """The Python functions, other than PyTorch's and constructors, that calling this or its methods starts in."""
    while isinstance(callee, functools.partial):
        callee = callee.func
    callee = getattr(callee, "__func__", callee)
    if isinstance(callee, FunctionType):
        return [function for function in (callee, inspect.unwrap(callee)) if isinstance(function, FunctionType)]
    owners = [owner for owner in (callee if isinstance(callee, type) else type(callee)).__mro__ if not is_torchs(owner)]
    members = [member for owner in owners for name, member in vars(owner).items() if name != "__init__"]
    return [function for member in members if isinstance(function := getattr(member, "__func__", member), FunctionType)]


@functools.lru_cache(maxsize=4096)
def _reach_of_function(function: FunctionType, depth: int) -> Reach:
    if is_torchs(function) or function.__globals__.get("__name__", "").startswith("convweld."):
        return Reach()
    blocks = list(_nested(function.__code__))
    names = {name for block in blocks for name in block.co_names}
    assigned = (step.argval for block in blocks for step in dis.get_instructions(block) if step.opname == "STORE_ATTR")
    found = Reach(bool(names & _VIEWS), frozenset(assigned))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    named += [
        vars(owner)[name] for owner in named if isinstance(owner, ModuleType) for name in names & vars(owner).keys()
    ]
    for callee in named if depth else ():
        if isinstance(callee, FunctionType) or (isinstance(callee, type) and not issubclass(callee, nn.Module)):
            for inner in _functions(callee):
                found |= _reach_of_function(inner, depth - 1)
    return found


def reach(callee: Any) -> Reach:
    """Of a function, or of a module's own methods, its hooks and the functions that it holds."""
    callees = [callee]
    if isinstance(callee, nn.Module):
        callees += [*callee._forward_hooks.values(), *callee._forward_pre_hooks.values()]
        callees += [held for held in vars(callee).values() if inspect.isroutine(held)]
    found = Reach()
    for function in (function for each in callees for function in _functions(each)):
        found |= _reach_of_function(function, 3)
    return found
