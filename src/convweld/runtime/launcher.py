"""Direct kernel launches. All use of Triton's low-level launcher, which differs between releases, is in this file."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.runtime import build

from convweld.runtime.device import Device, triton_release
from convweld.runtime.disk import place_triton_cache
from convweld.runtime.precompile import current_listing
from convweld.runtime.torch_compat import current_device, current_stream

_COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")


# Marks a pointer to a user's own tensor, at any address. Triton allows only its own names in annotations.
Unaligned: TypeAlias = tl.pointer_type


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but arguments annotated `tl.int32`, `tl.int64` or `Unaligned` never cause a new compilation."""
    kinds = function.__annotations__
    sizes = [name for name, kind in kinds.items() if kind is tl.int32 or kind is tl.int64]
    pointers = [name for name, kind in kinds.items() if kind is Unaligned]
    return triton.jit(function, do_not_specialize=sizes, do_not_specialize_on_alignment=pointers)


_compiling: dict[Any, Future[None]] = {}


@functools.cache
def _keep_launchers_apart() -> None:
    """Make Triton's loading of C launchers safe on several threads, for the program's other kernels too.

    Triton 3.6 builds a module for each signature, and gives them all one name. Asked for one a second time, Python
    refills the module that `sys.modules` has under that name, which another thread may be about to read: its kernel
    then gets the wrong launcher. So they load one at a time, each into a new module. They still build in parallel.
    """
    load = getattr(build, "_load_module_from_path", None)
    if load is None:
        return
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def load_apart(name: str, *arguments: Any, **options: Any) -> Any:
        if name != "__triton_launcher":
            return load(name, *arguments, **options)
        with lock:
            sys.modules.pop(name, None)
            return load(name, *arguments, **options)

    build._load_module_from_path = load_apart


@functools.cache
def _compilers(process: int) -> ThreadPoolExecutor:
    """One pool a process, since a fork keeps no threads. Triton's compiler releases the GIL for most of its work."""
    _keep_launchers_apart()
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "convweld-compile")


@triton.jit
def _nothing() -> None:
    pass


@functools.cache
def start_triton(index: int) -> None:
    """Triton's first compilation hashes its own library and builds its driver, which takes seconds and seldom needs the
    GIL. An empty kernel gets that done on another thread. A failure is dropped, as in `compile_ahead`."""

    def work() -> None:
        with torch.cuda.device(index):
            _nothing.warmup(grid=(1,))

    place_triton_cache()
    _compiling[_nothing] = ahead = _compilers(os.getpid()).submit(work)
    ahead.add_done_callback(lambda _: _compiling.pop(_nothing, None))


def _kind(argument: Any) -> Any:
    return argument if isinstance(argument, torch.dtype) else getattr(argument, "dtype", type(argument))


class Launch:
    """A kernel bound to its grid and to its trailing arguments, given by name. A call passes the leading ones.

    The first call compiles. Later calls skip Triton's dispatch, so they must pass tensors of the same dtypes and
    16-byte alignment, and None in the same places: a plan's key has to guarantee that.
    """

    __slots__ = ("_direct", "_index", "_prefix", "_trailing", "arguments", "grid", "kernel")

    def __init__(self, kernel: Any, device: Device, grid: tuple[int, ...], **arguments: Any) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        # Triton 3.9 warns that its next release will no longer fuse a multiply with an add unless asked.
        self.arguments = arguments | {"enable_fp_fusion": True}
        self._index = device.index
        self._direct: Callable[..., None] | None = None
        self._prefix: tuple[Any, ...] = ()
        names = kernel.arg_names[len(kernel.arg_names) - sum(name not in _COMPILER_OPTIONS for name in arguments) :]
        self._trailing = tuple(arguments[name] for name in names)

    def __call__(self, *leading: Any) -> None:
        direct = self._direct
        if direct is not None and current_device() == self._index:
            x, y, z = self.grid
            direct(x, y, z, current_stream(self._index), *self._prefix, *leading, *self._trailing)
        elif listing := current_listing():
            listing.launches.append((self, leading))
        elif self._index < 0:
            import numpy

            # The interpreter computes in NumPy, which warns of the infinities and NaNs that a GPU passes quietly.
            with numpy.errstate(all="ignore"):
                self.kernel[self.grid](*leading, **self.arguments)
        else:
            place_triton_cache()
            if _compiling and (ahead := _compiling.get(self._variant(leading))):
                wait([ahead])
            with torch.cuda.device(self._index):
                self._bind(self.kernel[self.grid](*leading, **self.arguments))

    def by_address(self) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
        """After a call: `function(*grid, stream, *before, *leading, *after)` repeats it, and takes addresses for
        tensors. The function is None where calls go through Triton's dispatch."""
        return self._direct, self._prefix, self._trailing

    def _variant(self, leading: tuple[Any, ...]) -> tuple[Any, ...]:
        """Equal for launches that share a compiled kernel."""
        kinds = tuple(map(_kind, leading))
        fixed = tuple(item for item in self.arguments.items() if item[0] not in self.kernel.do_not_specialize)
        return self.kernel, self._index, kinds, fixed

    def compile_ahead(self, leading: tuple[Any, ...]) -> None:
        """Start compiling on another thread for a call like this one, with dtypes in place of its tensors.

        A failure is dropped here: the real call compiles again, and raises it.
        """

        def work() -> None:
            with torch.cuda.device(self._index):
                # Loading the kernel builds its C launcher, which takes Triton 3.6 as long again.
                self.kernel.warmup(*leading, grid=self.grid, **self.arguments).run  # noqa: B018

        place_triton_cache()
        variant = self._variant(leading)
        if variant not in _compiling:
            _compiling[variant] = ahead = _compilers(os.getpid()).submit(work)
            ahead.add_done_callback(lambda _: _compiling.pop(variant, None))

    def _bind(self, compiled: Any) -> None:
        """Keep the shortest way into the compiled kernel. Where none is known, calls keep using Triton's dispatch."""
        run = getattr(compiled, "run", None)
        release = tuple(map(int, triton_release().split(".")))
        if run is None or current_stream is None or release > (3, 9):
            return
        no_hooks = (compiled.packed_metadata, None, None, None)
        if (
            release == (3, 6)
            and torch.version.hip is None
            and not (run.global_scratch_size or run.profile_scratch_size)
        ):
            self._prefix = (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *no_hooks)
            self._direct = run.launch
        else:
            self._prefix = (compiled.function, *no_hooks)
            self._direct = run


def wait_for_compilers() -> None:
    wait(list(_compiling.values()))
