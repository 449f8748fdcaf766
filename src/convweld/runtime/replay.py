"""A program written out as one flat function, which repeats it with as little work for the host as there can be.

Launches take plain addresses, and small buffers that only kernels touch share one allocation. Nothing is captured on
the GPU, and no memory is kept between calls.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from convweld.runtime import memory, torch_compat
from convweld.runtime.bundles import Member
from convweld.runtime.memory import Form, Lifetime

if TYPE_CHECKING:
    from convweld.runtime.execute import Instruction

_SHARED_BYTES = 2 * 1024 * 1024  # the largest buffer that shares an allocation


def _seen_by_torch(instructions: Sequence[Instruction]) -> set[Any]:
    return {operand for each in instructions if not each.step.is_launch for operand in each.step.operands}


def _shareable(instructions: Sequence[Instruction], forms: Mapping[str, Form]) -> dict[str, Lifetime]:
    first = {name: index for index, each in enumerate(instructions) for name in each.allocates}
    last = {name: index for index, each in enumerate(instructions) for name in each.frees}
    seen_by_torch = _seen_by_torch(instructions)
    return {
        name: Lifetime(index, last[name], forms[name].nbytes)
        for name, index in first.items()
        if name in last and name not in seen_by_torch and forms[name].nbytes <= _SHARED_BYTES
    }


def _literal(operand: str | tuple[str, ...]) -> str:
    return operand if isinstance(operand, str) else f"({', '.join(operand)},)"


class _Source:
    """A value is the variable `vN`, and its address `vN_at`."""

    def __init__(self, forms: Mapping[str, Form]) -> None:
        self.forms = forms
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._variables: dict[str, str] = {}
        self._addressed: set[str] = set()

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def value(self, operand: Any) -> str:
        if not isinstance(operand, str):
            return self.constant(operand)
        return self._variables.setdefault(operand, f"v{len(self._variables)}")

    def locate(self, name: str, address: str) -> None:
        self.lines.append(f"{self.value(name)}_at = {address}")
        self._addressed.add(name)

    def address(self, operand: Any) -> str:
        if not (isinstance(operand, str) and operand in self.forms):
            return self.value(operand)
        if operand not in self._addressed:
            self.locate(operand, f"{self.value(operand)}.data_ptr()")
        return f"{self.value(operand)}_at"


def write(
    instructions: Sequence[Instruction],
    inputs: Sequence[str],
    outputs: Sequence[str],
    forms: Mapping[str, Form],
    device: torch.device,
) -> Callable[[list[Any]], Any] | None:
    """For a program that has run. None if one of its launches takes no addresses.

    The function calls itself again, with the program's GPU made the current one, if it is not.
    """
    if any(each.step.is_launch and each.step.run.direct is None for each in instructions):
        return None
    source = _Source(forms)
    lines, constant, value = source.lines, source.constant, source.value
    allocate = constant(memory.allocator(device))
    if device.type == "cuda":
        lines.append(f"if {constant(torch_compat.current_device)}() != {device.index}:")
        lines.append(f"    with {constant(torch.cuda.device)}({device.index}): return replay(given)")
        lines.append(f"stream = {constant(torch_compat.current_stream)}({device.index})")
    else:
        lines.append("stream = None")
    lines += [f"[{', '.join(map(value, inputs))}] = given", "given.clear()"]
    offsets, size = memory.pack(_shareable(instructions, forms))
    if size:
        lines += [f"shared = {allocate}(({size},), (1,), {constant(torch.uint8)})", "shared_at = shared.data_ptr()"]
    # These get no `del`: an address is all there is of a member, and so its bundle has to outlive it.
    undeleted, seen_by_torch = set(offsets), _seen_by_torch(instructions)
    for step, allocates, frees in instructions:
        for name in allocates:
            if name in offsets:
                source.locate(name, f"shared_at + {offsets[name]}")
            else:
                lines.append(f"{value(name)} = {allocate}(*{constant(tuple(forms[name]))})")
        if step.is_launch:
            direct, grid = step.run.direct, ", ".join(map(str, step.run.grid))
            leading = step.run.arranged(tuple(map(source.address, step.operands)))
            operands = ", ".join([*map(_literal, leading), f"*{constant(direct.after)}"])
            operands = f"({operands})" if direct.packed else operands
            lines.append(f"{constant(direct.function)}({grid}, stream, *{constant(direct.before)}, {operands})")
        elif isinstance(member := step.run, Member) and step.result and step.result not in seen_by_torch:
            source.locate(
                step.result, f"{source.address(member.bundle)} + {member.offset * member.form.dtype.itemsize}"
            )
            undeleted |= {step.result, member.bundle}
        else:
            target = f"{value(step.result)} = " if step.result else ""
            lines.append(f"{target}{constant(step.run)}({', '.join(map(value, step.operands))})")
        lines += [f"del {value(name)}" for name in frees if name in forms and name not in undeleted]
    lines.append(f"return [{', '.join(map(value, outputs))}]")
    exec(compile("\n    ".join(["def replay(given):", *lines]), "<convweld replay>", "exec"), source.constants)
    return source.constants["replay"]
