"""Capturing CUDA graphs, and the pools of memory that they share.

Graphs of one pool use the same bytes, so a pool serves one call at a time: from its forward to the end of its backward.
A call that comes meanwhile takes another pool.
"""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import Any

import torch

from convweld.runtime import torch_compat

MOST_POOLS = 8  # for one stream

_lock = threading.RLock()
_pools: list[weakref.ref["Pool"]] = []  # each lives as long as a graph of it does
_unended: list[Any] = []  # graphs at which PyTorch's allocators may still point


class Pool:
    def __init__(self, stream: Hashable) -> None:
        self.stream = stream
        self.handle: Any = None
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.nbytes = 0
        self.holder: Callable[[], object] = lambda: None  # a weak reference


def _alive() -> list[Pool]:
    found = [pool for reference in _pools if (pool := reference())]
    _pools[:] = map(weakref.ref, found)
    return found


def acquire(stream: Hashable, holder: object, preferred: Iterable[Pool]) -> Pool | None:
    """A pool that is free, until `release` or the holder's end. None if all of the stream's are taken."""
    with _lock:
        for pool in preferred:
            if pool.holder() is None:
                pool.holder = weakref.ref(holder)
                return pool
        pools = [pool for pool in _alive() if pool.stream == stream]
        free = [pool for pool in pools if pool.holder() is None]
        if not free and len(pools) >= MOST_POOLS:
            return None
        if not free:
            free.append(Pool(stream))
            _pools.append(weakref.ref(free[0]))
        free[0].holder = weakref.ref(holder)
        return free[0]


def release(pool: Pool) -> None:
    pool.holder = lambda: None


def bytes_held() -> int:
    with _lock:
        return sum(pool.nbytes for pool in _alive() if pool.graphs)


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def stream_of(device: torch.device) -> Hashable | None:
    """None while the user's own capture is under way."""
    if torch.cuda.is_current_stream_capturing():
        return None
    return device, (torch_compat.current_stream or torch.cuda.current_stream)(device.index)


def generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


def bytes_free(device: torch.device) -> int:
    """At least; it leaves out what PyTorch's allocator has cached."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free, allowed - torch.cuda.memory_reserved(device))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The allocator hands a block out again only on the stream that first had it."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """The collector could destroy a graph, and cuDNN could time its kernels. Either would spoil a capture.

    cuBLAS keeps a workspace for each stream. Dropped before and after, it is one of the graph's temporaries.
    """
    collects, benchmarks = gc.isenabled(), torch.backends.cudnn.benchmark
    gc.disable()
    torch.backends.cudnn.benchmark = False  # the plans that it has timed are still found
    torch_compat.clear_blas_workspaces()
    try:
        yield
    finally:
        torch_compat.clear_blas_workspaces()
        torch.backends.cudnn.benchmark = benchmarks
        if collects:
            gc.enable()


def _begin(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # The generator's state on the GPU is made here, and must be writable outside inference mode.
    with torch.inference_mode(False):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's threads go on pinning memory
    return graph


def _end(graph: torch.cuda.CUDAGraph, pool: Pool, device: torch.device) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            _unended.append(graph)
            with contextlib.suppress(RuntimeError):  # newer releases have done it
                torch_compat.abandon_pool(device.index, pool.handle)
            pool.handle = None
            _begin(None).capture_end()  # the generator learns of a capture's end only from one that succeeds
            raise


def capture(pool: Pool, device: torch.device, function: Callable[[], None]) -> Any:
    """A graph of the function's GPU work, none of which has run."""
    with _lock, torch.cuda.device(device), _undisturbed():
        torch.cuda.empty_cache()  # a capture cannot give memory back to the driver
        if pool.handle is None or not pool.graphs:
            pool.handle, pool.nbytes = torch.cuda.graph_pool_handle(), 0
        before = torch.cuda.memory_reserved()
        side, current = _side_stream(device), torch.cuda.current_stream()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            graph = _begin(pool.handle)
            try:
                function()
            finally:
                _end(graph, pool, device)
        current.wait_stream(side)
        pool.graphs.add(graph)
        pool.nbytes += torch.cuda.memory_reserved() - before
    return graph
