"""A fused forward under torch.compile. Dynamo traces the program and its guards, and so guards the same facts."""

import weakref
from typing import Any

from torch import nn

from convweld.fusion.program import Program, Signature, programs_of, signature_of

# Dynamo hands a module to plain Python only by its id.
modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class _Programs:
    """Those that compiled code uses. They are attributes, since Dynamo reads a list or a dict only once in a trace."""


_programs = _Programs()


def _name_of_program(module: int, signature: Signature, channels_last: bool) -> str | None:
    if module not in modules:
        return None
    program = programs_of(modules[module]).find(modules[module], signature, channels_last)[0]
    setattr(_programs, name := f"program_{id(program)}", program)
    return name


# What torch.compiler.assume_constant_result sets, without the second that importing Dynamo takes.
_name_of_program._dynamo_marked_constant = True  # type: ignore[attr-defined]


def find_program(module: nn.Module, args: Any, kwargs: Any, channels_last: bool) -> tuple[Program | None, Any]:
    name = _name_of_program(id(module), signature_of(args, kwargs), channels_last)
    if name is None:
        return None, None
    program = getattr(_programs, name)
    live = program.bind(module)
    return (None, None) if live is None else (program, live)
