"""Repeating a planned pass with as little work for the host as there can be.

A pass makes the same allocations, launches and PyTorch calls every time. Once it has proved to be repeated, one real
run of it is watched, and written out as a flat function: launches take plain addresses, small scratch buffers share one
allocation, and the rest are freed after their last use. Nothing is captured on the GPU, and no memory is kept.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Tensors = Sequence[Tensor | None]

# Runs before a pass is watched. A shape that comes once, in a few like blocks, should not pay for that.
RUNS_BEFORE_WATCHING = 8
_SCRATCH_BYTES = 2 * 1024 * 1024  # the largest buffer that shares the scratch allocation
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

# By thread. `Launch` reports to these.
watchers: dict[int, "Watcher"] = {}


class _Unrepeatable(Exception):
    pass


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The tensor if it has these strides and is aligned to 16 bytes, and else such a copy."""
    if tensor.stride() == strides and not tensor.data_ptr() & 15:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    """(shape, strides, dtype) -> tensor. The one in torch.compile's code takes a third of `torch.empty`'s time."""
    fast = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None) if device.type == "cuda" else None
    return fast or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))


@dataclass
class _Buffer:
    name: str  # of the tensor in the written function; its address is `{name}_at`
    start: int
    size: int  # 1 for an input, which is known only by its first byte
    form: tuple[Any, ...]
    as_tensor: bool = False  # something needs the tensor, not just its address
    last_step: int = -1


@dataclass
class _Step:
    lines: list[str] = field(default_factory=list)
    allocates: _Buffer | None = None


class Watcher(TorchDispatchMode):
    """Follows buffers by address: the newest one that covers a live tensor's address is its own."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.failed = False
        self._device = next(tensor.device for tensor in inputs if tensor is not None)
        self._names: dict[str, Any] = {"allocate": _allocator(self._device), "with_strides": with_strides}
        self._buffers: list[_Buffer] = []
        self._steps: list[_Step] = []
        self._conditions: list[str] = []
        self._parameters = [f"input{index}" for index in range(len(inputs))]
        self._present = [name for name, tensor in zip(self._parameters, inputs, strict=True) if tensor is not None]
        for name, tensor in zip(self._present, (tensor for tensor in inputs if tensor is not None), strict=True):
            if twin := next((other for other in self._buffers if other.start == tensor.data_ptr()), None):
                self._conditions.append(f"{name}_at != {twin.name}_at")
            else:
                self._buffers.append(_Buffer(name, tensor.data_ptr(), 1, _form(tensor)))
        self._first_own = len(self._buffers)
        self._launching = False

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        self._names[name := f"constant{len(self._names)}"] = value
        return name

    def _owner(self, tensor: Tensor) -> tuple[_Buffer, int]:
        address = tensor.data_ptr()
        for buffer in reversed(self._buffers):
            if 0 <= address - buffer.start < buffer.size:
                buffer.last_step = len(self._steps)
                return buffer, address - buffer.start
        raise _Unrepeatable

    def _address(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return self._constant(value)
        buffer, offset = self._owner(value)
        return f"{buffer.name}_at + {offset}" if offset else f"{buffer.name}_at"

    def _value(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
                raise _Unrepeatable
            return self._constant(value)
        buffer, offset = self._owner(value)
        buffer.as_tensor = True
        if (offset, _form(value)) == (0, buffer.form):
            return buffer.name
        if value.dtype != buffer.form[2]:
            raise _Unrepeatable
        start = f"{buffer.name}.storage_offset() + {offset // value.itemsize}"
        return f"{buffer.name}.as_strided({tuple(value.shape)}, {value.stride()}, {start})"

    def _new(self, tensor: Tensor) -> _Buffer:
        if not tensor.numel() or tensor.device != self._device:
            raise _Unrepeatable
        size = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
        self._buffers.append(_Buffer(f"buffer{len(self._buffers)}", tensor.data_ptr(), size, _form(tensor)))
        self._buffers[-1].last_step = len(self._steps)
        return self._buffers[-1]

    def _operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func._schema.name.removeprefix("aten::")
        if name in _ALLOCATIONS:
            self._steps.append(_Step(allocates=self._new(result)))
            return
        given = {value.untyped_storage().data_ptr() for value in args if isinstance(value, Tensor)}
        results = result if isinstance(result, tuple | list) else (result,)
        if not all(each is None or isinstance(each, Tensor) for each in results):
            raise _Unrepeatable  # the host read a value
        fresh = [each is not None and each.untyped_storage().data_ptr() not in given for each in results]
        if not any(fresh) and not func._schema.is_mutable:
            return  # a view
        if name == "_to_copy":
            source, target = self._value(args[0]), self._new(result)
            target.as_tensor = True
            self._steps.append(_Step([f"{target.name}.copy_({source})"], target))
            return
        arguments = [*map(self._value, args), *(f"{key}={self._value(value)}" for key, value in kwargs.items())]
        callee = f"{arguments.pop(0)}.copy_" if name == "copy_" else self._constant(func)
        lines = [f"result = {callee}({', '.join(arguments)})"]
        for index in (index for index, is_fresh in enumerate(fresh) if is_fresh):
            buffer, item = self._new(results[index]), f"result[{index}]" if results is result else "result"
            # A library may choose another layout when the user changes its settings.
            lines += [
                f"{buffer.name} = with_strides({item}, {buffer.form[1]})",
                f"{buffer.name}_at = {buffer.name}.data_ptr()",
            ]
            buffer.as_tensor = True
        self._steps.append(_Step([*lines, "del result"]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (self.failed or self._launching):
            try:
                self._operator(func, args, kwargs or {}, result)
            except _Unrepeatable:
                self.failed = True
        return result

    def launch(self, launch: Any, leading: tuple[Any, ...]) -> bool:
        """Make and note a launch. False if this is the watcher's own call, which the launch is to carry out."""
        if self._launching:
            return False
        self._launching = True
        try:
            launch(*leading)
            function, before, after = launch.by_address(leading)
            if function is None:
                raise _Unrepeatable
            arguments = list(map(self._address, leading))
            head = f"{', '.join(map(str, launch.grid))}, stream, *{self._constant(before)}"
            self._steps.append(
                _Step([f"{self._constant(function)}({head}, {', '.join(arguments)}, *{self._constant(after)})"])
            )
        except _Unrepeatable:
            self.failed = True
        finally:
            self._launching = False
        return True

    def write(self, outputs: Tensors) -> Callable[..., Any]:
        """The flat function. It returns None, having done nothing, for a call unlike the one watched."""
        returned = f"return [{', '.join(map(self._value, outputs))}]"
        body, scratch = [], 0
        own = self._buffers[self._first_own :]
        for index, step in enumerate(self._steps):
            if (buffer := step.allocates) and not buffer.as_tensor and buffer.size <= _SCRATCH_BYTES:
                body.append(f"{buffer.name}_at = scratch_at + {scratch}")
                scratch += -(-buffer.size // 512) * 512
            elif buffer:
                buffer.as_tensor = True
                body.append(f"{buffer.name} = allocate(*{self._constant(buffer.form)})")
                body.append(f"{buffer.name}_at = {buffer.name}.data_ptr()")
            body += step.lines
            body += [f"del {buffer.name}" for buffer in own if buffer.last_step == index and buffer.as_tensor]
        conditions = [f"({' | '.join(name + '_at' for name in self._present)}) & 15", *self._conditions]
        stream = "None"
        if self._device.type == "cuda":
            conditions.append(f"{self._constant(torch._C._cuda_getDevice)}() != {self._device.index}")
            stream = f"{self._constant(torch._C._cuda_getCurrentRawStream)}({self._device.index})"
        head = [f"{name}_at = {name}.data_ptr()" for name in self._present]
        head += [f"if {' or '.join(conditions)}: return None", f"stream = {stream}"]
        if scratch:
            head += [
                f"scratch = allocate(({scratch},), (1,), {self._constant(torch.uint8)})",
                "scratch_at = scratch.data_ptr()",
            ]
        source = "\n    ".join([f"def replay({', '.join(self._parameters)}):", *head, *body, returned])
        exec(compile(source, "<convweld replay>", "exec"), self._names)
        return self._names["replay"]


class Replay:
    """Runs one pass of one plan. Every call must bring tensors of the same shapes, strides and dtypes, and None in the
    same places; the pass must read no other tensor and have no effect but its launches and PyTorch calls."""

    __slots__ = ("_flat", "_runs")

    def __init__(self) -> None:
        self._flat: Callable[..., Any] | None = None
        self._runs = 0

    def __call__(self, inputs: Tensors, run: Callable[..., Tensors], *arguments: Any) -> Tensors:
        """The same as `run(*arguments)`, which reads only `inputs`."""
        if torch._C._len_torch_dispatch_stack():  # a profiler or a checkpoint policy expects the same calls each time
            return run(*arguments)
        if self._flat is not None and (outputs := self._flat(*inputs)) is not None:
            return outputs
        self._runs += 1
        if self._runs != RUNS_BEFORE_WATCHING or any(
            tensor is not None and tensor.data_ptr() & 15 for tensor in inputs
        ):
            return run(*arguments)
        watchers[threading.get_ident()] = watcher = Watcher(inputs)
        try:
            with watcher:
                outputs = run(*arguments)
        finally:
            del watchers[threading.get_ident()]
        if not watcher.failed:
            with contextlib.suppress(_Unrepeatable):
                self._flat = watcher.write(outputs)
        return outputs
