"""Clocks for benchmarks. Unless said, each returns a median, in microseconds."""

import statistics
import time
from collections.abc import Callable

import torch

from convweld.runtime.clock import FLUSH_BYTES, device_time
from convweld.runtime.torch_compat import keep_gpu_busy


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


def autograd_time(run: Callable[[], object], repeats: int) -> float:
    """Device time of a step through autograd, whose long share on the host would else leave the GPU waiting."""
    run()
    keep_gpu_busy(2_000_000 * repeats)  # a head start of about a millisecond a repeat
    return device_time(run, repeats)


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
    source = torch.randn(FLUSH_BYTES, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_time(lambda: target.copy_(source))
