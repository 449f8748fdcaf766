"""Clocks for the tuner and the benchmarks. Each returns a median, in microseconds."""

import statistics
import time
from collections.abc import Callable

import torch

from convweld.runtime.torch_compat import keep_gpu_busy

FLUSH_BYTES = 256 * 1024 * 1024


def device_time(run: Callable[[], object], repeats: int = 15) -> float:
    """GPU time of `run` with a cold L2 cache. The GPU is busy while the host queues it, so host time is left out."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    run()
    events = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        keep_gpu_busy(1_000_000)
        flush.sum(dtype=torch.uint8)  # a read, since a fill would leave dirty lines for `run` to write back
        start.record()
        run()
        end.record()
        events.append((start, end))
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3


def host_time(run: Callable[[], object], repeats: int = 9) -> float:
    """How long the host takes to queue `run`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
