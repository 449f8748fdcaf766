"""Building Triton kernels side by side, each once, and keeping the cause where one cannot be built."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
import triton

# Triton would import these during its first build. Their modules import each other, so two threads that begin at
# different ones can deadlock, and Python then fails one of the builds.
import triton.compiler.code_generator
import triton.experimental.gluon
import triton.tools.tensor_descriptor
from triton.runtime import build

from convweld.runtime.disk import place_triton_cache
from convweld.runtime.errors import BuildError, Fault

_builds: dict[Hashable, Future[Fault | None]] = {}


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

    def load_apart(name: str, *arguments: object, **options: object) -> object:
        if name != "__triton_launcher":
            return load(name, *arguments, **options)
        with lock:
            sys.modules.pop(name, None)
            return load(name, *arguments, **options)

    build._load_module_from_path = load_apart


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One a process, since a fork keeps no threads. Triton's compiler releases the GIL for most of its work."""
    _keep_launchers_apart()
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "convweld-compile")


def _fault_of(error: Exception) -> Fault:
    """A compilation error shows the kernel's source first, so the cause is the last line of the innermost error."""
    in_c = any(frame.f_code.co_filename == build.__file__ for frame, _ in traceback.walk_tb(error.__traceback__))
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    kind, detail = type(cause).__name__, str(cause).strip().rpartition("\n")[2][:300]
    needs = "Triton's C compiler failed (it needs gcc, clang or CC, and Python's headers): " if in_c else ""
    return Fault(kind, f"{needs}{kind}: {detail}")


def _attempt(work: Callable[[], object], outcome: Future[Fault | None]) -> None:
    try:
        work()
    except Exception as error:
        outcome.set_result(_fault_of(error))
    else:
        outcome.set_result(None)


def _claim(key: Hashable) -> Future[Fault | None] | None:
    """Where to put the outcome, for the one thread that is first to ask."""
    if key in _builds:
        return None
    outcome: Future[Fault | None] = Future()
    return outcome if _builds.setdefault(key, outcome) is outcome else None


def start(key: Hashable, work: Callable[[], object]) -> None:
    """Run `work` on another thread, unless a build with this key has begun."""
    if outcome := _claim(key):
        place_triton_cache()
        _pool(os.getpid()).submit(_attempt, work, outcome)


def finish(key: Hashable, work: Callable[[], object]) -> None:
    """Wait for the build with this key, or do it now. Raises BuildError if it failed, now or before."""
    if outcome := _claim(key):
        try:
            place_triton_cache()
            _attempt(work, outcome)
        except BaseException:  # such as Ctrl-C, after which the next call tries again
            del _builds[key]
            outcome.cancel()
            raise
    check(key)


def check(key: Hashable) -> None:
    """The same, but only for a build that has begun."""
    if key in _builds and (fault := _builds[key].result()):
        raise BuildError(fault)


def failed(key: Hashable, error: Exception) -> BuildError:
    """For a build that Triton's own dispatch tried, so that it is not tried at every call."""
    fault = _fault_of(error)
    if outcome := _claim(key):
        outcome.set_result(fault)
    return BuildError(fault)


def wait_for_all() -> None:
    wait(list(_builds.values()))


@triton.jit
def _nothing() -> None:
    pass


def _build_nothing(index: int) -> None:
    with torch.cuda.device(index):
        getattr(_nothing.warmup(grid=(1,)), "run", None)  # this loads it. The interpreter has nothing to load


def start_triton(index: int) -> None:
    """Triton's first compilation hashes its own library and builds its driver, which takes seconds and seldom needs the
    GIL. An empty kernel gets that done on another thread."""
    start((_nothing, index), functools.partial(_build_nothing, index))


def why_nothing_builds(index: int) -> str | None:
    """Why even the empty kernel cannot be built for this GPU."""
    try:
        finish((_nothing, index), functools.partial(_build_nothing, index))
    except BuildError as error:
        return str(error)
    return None
