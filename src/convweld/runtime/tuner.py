"""Trying a pass's candidates on scratch buffers, and keeping the fastest that is right."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.runtime import clock, tuned
from convweld.runtime.device import Device
from convweld.runtime.memory import form_of
from convweld.runtime.steps import Plan

_LEAST_GAIN = 0.97  # a smaller one may be noise
_REPEATS = 10
Run = Callable[..., Any]


class Trial(NamedTuple):
    """One pass to tune."""

    key: tuned.Key
    device: Device
    operands: Callable[[torch.device], Sequence[Tensor | None]]  # the same values each time; a run may overwrite them
    candidates: Sequence[Any]  # named tuples of integers. The first is the rules' choice, and gives the right answer
    build: Callable[[Any], Plan]
    comparable: Run  # a run's results, in a form that does not depend on the candidate
    rounding: float  # the relative error that a right candidate stays within
    vendor: Run | None = None
    vendor_by_default: bool = False
    kernels: tuple[str, ...] = ()  # those that the candidates are for


def compile_ahead(trial: Trial) -> None:
    if not trial.device.is_gpu:
        return
    operands = trial.operands(torch.device("meta"))
    for candidate in trial.candidates:
        with contextlib.suppress(Exception):  # `search` meets the failure again
            plan = trial.build(candidate)
            given = zip(plan.reads, operands, strict=False)
            for launch, leading in plan.launches({role: form_of(each) for role, each in given if each is not None}):
                launch.compile_ahead(leading)


def _results(trial: Trial, run: Run, place: torch.device) -> list[Tensor]:
    written = run(*trial.operands(place))
    outputs = [written] if isinstance(written, Tensor) else [output for output in written if output is not None]
    results = [result.clone() for result in trial.comparable(*outputs) if result is not None]
    # The next run gets the same memory, where a right answer would hide an element that it does not write.
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else 0x5A)
    return results


def _agrees(found: Tensor, expected: Tensor, rounding: float) -> bool:
    if not found.is_floating_point():  # a mask, in which a value next to zero may fall either way
        return bool((found != expected).sum() <= found.numel() // 1000)
    gap = found - expected
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.promote_types(gap.dtype, torch.float32))
    return bool(norm(gap) <= rounding * norm(expected) and gap.abs().max() <= 4 * rounding * expected.abs().max())


def _is_right(trial: Trial, run: Run, expected: list[Tensor], place: torch.device, repeats: int) -> bool:
    """Right, and the same bits in every run: a race shows no other way."""
    first = _results(trial, run, place)
    if not all(_agrees(*pair, trial.rounding) for pair in zip(first, expected, strict=True)):
        return False
    return all(all(map(torch.equal, first, _results(trial, run, place))) for _ in range(repeats - 1))


def _time(trial: Trial, run: Callable[[], object]) -> float:
    return clock.device_time(run, 9) if trial.device.is_gpu else clock.host_time(run, 1)


@torch.no_grad()
def search(trial: Trial) -> tuned.Entry:
    """Only a candidate that would win is checked, since a check costs more than a timing."""
    place = torch.device("cuda", trial.device.index) if trial.device.is_gpu else torch.device("cpu")
    with torch.cuda.device(trial.device.index), torch.autocast(place.type, enabled=False):
        scratch, best = trial.operands(place), trial.candidates[0]
        best_run = trial.build(best)
        expected = _results(trial, best_run, place)
        untuned = fastest = _time(trial, functools.partial(best_run, *scratch))
        for candidate in trial.candidates[1:]:
            with contextlib.suppress(Exception):  # it does not compile, or does not fit on the GPU
                run = trial.build(candidate)
                time = _time(trial, functools.partial(run, *scratch))
                if time < min(fastest, _LEAST_GAIN * untuned) and _is_right(trial, run, expected, place, _REPEATS):
                    best, best_run, fastest = candidate, run, time
        backend = "vendor" if trial.vendor_by_default else "triton"
        if trial.vendor:
            # The vendor's calls cost the host far more than ours, and a step waits for the slower of host and GPU.
            theirs, ours = (functools.partial(run, *scratch) for run in (trial.vendor, best_run))
            time = _time(trial, theirs)
            untuned = time if trial.vendor_by_default else untuned
            margin = 1 / _LEAST_GAIN if trial.vendor_by_default else _LEAST_GAIN
            faster = time < margin * fastest and clock.host_time(theirs) < margin * max(fastest, clock.host_time(ours))
            wins = faster and (trial.vendor_by_default or _is_right(trial, trial.vendor, expected, place, 1))
            backend, fastest = ("vendor", time) if wins else ("triton", fastest)
    choice = tuned.Choice(backend, best._asdict(), trial.kernels)
    return tuned.Entry(trial.key, choice, round(fastest, 1), round(untuned, 1))
