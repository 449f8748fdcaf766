"""Clocks for benchmarks. Unless said, each returns a median, in microseconds."""

import statistics
import time
from collections.abc import Callable

import torch

_FLUSH_BYTES = 256 * 1024 * 1024


def device_time(run: Callable[[], object], repeats: int = 15) -> float:
    """GPU time of `run` with a cold L2 cache. The GPU is busy while the host queues it, so host time is left out."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    run()
    events = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(1_000_000)
        flush.sum(dtype=torch.uint8)  # a read, since a fill would leave dirty lines for `run` to write back
        start.record()
        run()
        end.record()
        events.append((start, end))
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3


def wall_time(run: Callable[[], object], calls: int, rounds: int = 5) -> float:
    """Wall time of one call among `calls` made back to back, host and device together."""
    run()
    times = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times) * 1e6


def seconds(run: Callable[[], object]) -> float:
    """Wall time of a single call, with no warm-up, in seconds."""
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def copy_bandwidth() -> float:
    """Bytes read plus written per microsecond by a large device-to-device copy: a memory-bound kernel's ceiling."""
    source = torch.randn(_FLUSH_BYTES, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_time(lambda: target.copy_(source))
