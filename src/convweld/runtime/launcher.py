"""Direct kernel launches. All use of Triton's low-level launcher, which differs between releases, is in this file."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from triton.runtime.jit import MockTensor

from convweld.runtime import compiler, settings
from convweld.runtime.device import Device, triton_release
from convweld.runtime.disk import place_triton_cache
from convweld.runtime.precompile import current_listing
from convweld.runtime.torch_compat import current_device, current_stream

_COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")
_KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")


# Marks a pointer to a user's own tensor, at any address. Triton allows only its own names in annotations.
Unaligned: TypeAlias = tl.pointer_type


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but arguments annotated with a type of number, or as `Unaligned`, never cause a new compilation.

    Triton does not heed that inside a tuple. The numbers in one must all be multiples of 16 to compile alike.
    """
    kinds, unspecialized = function.__annotations__, (tl.int32, tl.int64, tl.float32, tl.tuple)
    sizes = [name for name, kind in kinds.items() if any(kind is each for each in unspecialized)]
    pointers = [name for name, kind in kinds.items() if kind is Unaligned]
    return triton.jit(function, do_not_specialize=sizes, do_not_specialize_on_alignment=pointers)


class Direct(NamedTuple):
    """`function(*grid, stream, *before, *leading, *after)` repeats a launch, and takes addresses for tensors."""

    function: Callable[..., None]
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    packed: bool = False  # the leading arguments and those after them go in one tuple
    compiled: Any = None  # Triton unloads a kernel once this object is dropped


def why_not_direct() -> str | None:
    """Why every launch goes through Triton's dispatch, which costs the host more than twice as much."""
    if triton_release() not in _KNOWN_RELEASES:
        return f"convweld does not know the launcher of Triton {triton_release()}"
    return None if current_stream else "this build of PyTorch does not give the current stream's handle"


def shortest_way(compiled: Any, trailing: tuple[Any, ...]) -> Direct | None:
    """Straight into the C function where Triton's Python wrapper around it has nothing to do, and else into that."""
    if why_not_direct():
        return None
    run, no_hooks = compiled.run, (compiled.packed_metadata, None, None, None)
    is_plain = torch.version.hip is None and not (run.global_scratch_size or run.profile_scratch_size)
    if is_plain and triton_release() in ("3.6", "3.7", "3.8") and not getattr(run, "gsan_enabled", False):
        flags, no_scratch = (compiled.function, run.launch_cooperative_grid, run.launch_pdl), (None, None)
        if triton_release() == "3.6":
            return Direct(run.launch, (*flags, *no_scratch, *no_hooks), trailing, False, compiled)
        before = (*flags, *no_hooks, *no_scratch, run.arg_annotations, run.kernel_signature)
        return Direct(run.launch, before, trailing, True, compiled)
    return Direct(run, (compiled.function, *no_hooks), trailing, False, compiled)


def _kind(argument: Any) -> Any:
    if type(argument) is tuple:
        return tuple(map(_kind, argument))
    return argument if isinstance(argument, torch.dtype) else getattr(argument, "dtype", type(argument))


class Launch:
    """A kernel bound to its grid and to its trailing arguments, given by name. A call passes the leading ones.

    The first call compiles, and raises BuildError if that fails. Later calls skip Triton's dispatch, so they must pass
    tensors of the same dtypes and 16-byte alignment, and None in the same places: a plan's key has to guarantee that.
    """

    __slots__ = ("_index", "arguments", "direct", "grid", "kernel")

    def __init__(self, kernel: Any, device: Device, grid: tuple[int, ...], **arguments: Any) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        # Triton 3.9 warns that its next release will no longer fuse a multiply with an add unless asked.
        self.arguments = arguments | {"enable_fp_fusion": True}
        self.direct: Direct | None = None  # after the first call, unless calls go through Triton's dispatch
        self._index = device.index

    def __call__(self, *leading: Any) -> None:
        if self.direct is None:
            self._dispatch(leading)
        elif current_device() != self._index:
            with torch.cuda.device(self._index):
                Launch.__call__(self, *leading)
        else:
            (x, y, z), (function, before, after, packed, _) = self.grid, self.direct
            if packed:
                function(x, y, z, current_stream(self._index), *before, leading + after)
            else:
                function(x, y, z, current_stream(self._index), *before, *leading, *after)

    def arranged(self, leading: tuple[Any, ...]) -> tuple[Any, ...]:
        """A call's arguments as the kernel takes them."""
        return leading

    def _dispatch(self, leading: tuple[Any, ...]) -> None:
        if listing := current_listing():
            listing.launches.append((self, leading))
            return
        if self._index < 0 or settings.interpreting():
            import numpy

            # The interpreter computes in NumPy, which warns of the infinities and NaNs that a GPU passes quietly.
            with numpy.errstate(all="ignore"):
                self.kernel[self.grid](*leading, **self.arguments)
            return
        place_triton_cache()
        compiler.check(variant := self._variant(leading))
        try:
            with torch.cuda.device(self._index):
                compiled = self.kernel[self.grid](*leading, **self.arguments)
        except Exception as error:
            raise compiler.failed(variant, error) from error
        count = sum(name not in _COMPILER_OPTIONS for name in self.arguments)
        names = self.kernel.arg_names[len(self.kernel.arg_names) - count :]
        self.direct = shortest_way(compiled, tuple(self.arguments[name] for name in names))

    def _variant(self, leading: tuple[Any, ...]) -> tuple[Any, ...]:
        """Equal for launches that share a compiled kernel."""
        kinds = tuple(map(_kind, leading))
        fixed = tuple(item for item in self.arguments.items() if item[0] not in self.kernel.do_not_specialize)
        return self.kernel, self._index, kinds, fixed

    def _compile(self, leading: tuple[Any, ...]) -> None:
        with torch.cuda.device(self._index):
            # Loading the kernel checks that it fits, and builds its C launcher, which takes Triton 3.6 as long again.
            stand_ins = self.arranged(tuple(map(MockTensor.wrap_dtype, leading)))
            self.kernel.warmup(*stand_ins, grid=self.grid, **self.arguments).run  # noqa: B018

    def _is_unbuilt(self) -> bool:
        return self._index >= 0 and self.direct is None and not (current_listing() or settings.interpreting())

    def compile_ahead(self, leading: tuple[Any, ...]) -> None:
        """Start compiling on another thread for a call like this one, with dtypes in place of its tensors."""
        if self._is_unbuilt() and not torch.cuda.is_current_stream_capturing():
            compiler.start(self._variant(self.arranged(leading)), partial(self._compile, leading))

    def build(self, leading: tuple[Any, ...]) -> None:
        """The same, to its end. Raises BuildError if such a call could not be made."""
        if self._is_unbuilt():
            compiler.finish(self._variant(self.arranged(leading)), partial(self._compile, leading))


class TupleLaunch(Launch):
    """A call's arguments reach the kernel in tuples of one length."""

    __slots__ = ("_length",)

    def __init__(self, kernel: Any, device: Device, grid: tuple[int, ...], length: int, **arguments: Any) -> None:
        super().__init__(kernel, device, grid, **arguments)
        self._length = length

    def arranged(self, leading: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(leading[first : first + self._length] for first in range(0, len(leading), self._length))

    def __call__(self, *leading: Any) -> None:
        super().__call__(*self.arranged(leading))
