"""Which kernels exist, why each would refuse a problem, and the choice between them."""

import importlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from convweld.runtime import plans, settings
from convweld.runtime.context import BACKENDS, Call, Context, state
from convweld.runtime.device import Device, describe, triton_refusals
from convweld.runtime.errors import BackendError, BuildError


class Problem(Hashable, Protocol):
    @property
    def device(self) -> Device: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def layout(self) -> str: ...


def _no_reasons(problem: Any) -> list[str]:
    return []


def _always(problem: Any) -> bool:
    return True


@dataclass(frozen=True)
class Deferred:
    """A builder named "module:function" and imported at first use, so that convweld imports without Triton."""

    path: str

    def __call__(self, problem: Any) -> Any:
        module, function = self.path.split(":")
        return getattr(importlib.import_module(module), function)(problem)


@dataclass(frozen=True)
class Kernel:
    op: str
    stage: str  # "forward", or the name of a backward pass
    backend: str
    name: str
    build: Callable[[Any], Any]  # problem -> what runs it; a `kernel` attribute on that names the variant chosen
    dtypes: tuple[torch.dtype, ...] | None = None  # None for all
    layouts: tuple[str, ...] | None = None
    refuses: Callable[[Any], list[str]] = _no_reasons  # why it cannot serve a problem
    yields: Callable[[Any], list[str]] = _no_reasons  # why the automatic choice should prefer the vendor
    covers: Callable[[Any], bool] = _always  # whether the problem is of its kind at all
    priority: int = 0  # among one back end's kernels for a pass, the highest that is willing runs

    def refusals(self, problem: Problem, *, requested: bool) -> list[str]:
        reasons = []
        if self.backend == "triton":
            reasons += triton_refusals(problem.device, requested=requested)
        elif self.backend == "vendor" and not requested:
            if settings.vendor_disabled(self.op):
                reasons.append("CONVWELD_DISABLE_VENDOR turns it off")
            if not problem.device.is_gpu:
                reasons.append(f"the tensors are on {problem.device.kind}, not on a GPU")
        if self.dtypes is not None and problem.dtype not in self.dtypes:
            reasons.append(f"no kernel for {problem.dtype}")
        if self.layouts is not None and problem.layout not in self.layouts:
            reasons.append(f"no kernel for the {problem.layout} layout")
        return reasons or self.refuses(problem)


class Stage(NamedTuple):
    """A planned pass: what runs it, and how it shows in a recording."""

    run: Any
    call: Call
    instead: "Callable[[str], Stage] | None" = None  # given a reason, the next back end's, if the choice was automatic

    def perform(self, context: Context, *operands: Any) -> Any:
        """Run and record a pass that changes none of its operands, and so can start again on another back end."""
        try:
            result = self.run(*operands)
        except BuildError as error:
            if self.instead is None:
                raise
            return self.instead(error.reported()).perform(context, *operands)
        if context.recordings:
            context.note(self.call)
        return result


def _planned(kernel: Kernel, problem: Problem, reason: str) -> Stage:
    run, direction = kernel.build(problem), "forward" if kernel.stage == "forward" else "backward"
    return Stage(run, Call(kernel.op, direction, kernel.backend, getattr(run, "kernel", kernel.name), reason))


def _overlap(first: tuple[Any, ...] | None, second: tuple[Any, ...] | None) -> bool:
    return first is None or second is None or bool(set(first) & set(second))


class Registry:
    def __init__(self) -> None:
        self.kernels: list[Kernel] = []

    def register(self, new: Kernel) -> None:
        if new.backend not in BACKENDS:
            raise ValueError(f"{new.name}: unknown back end {new.backend!r}")
        for old in self.kernels:
            if old.build == new.build and old.backend != new.backend:
                raise ValueError(f"{new.name}: one function is registered as {old.backend} and as {new.backend}")
            same_pass = all(getattr(old, key) == getattr(new, key) for key in ("op", "stage", "backend", "priority"))
            if same_pass and _overlap(old.dtypes, new.dtypes) and _overlap(old.layouts, new.layouts):
                raise ValueError(f"{new.name}: {old.name} already serves {new.op} {new.stage} on {new.backend}")
        self.kernels.append(new)
        self.kernels.sort(key=lambda kernel: -kernel.priority)

    def _survey(
        self, op: str, stage: str, problem: Problem, requested_backend: str | None
    ) -> tuple[dict[str, Kernel], dict[str, list[str]]]:
        """By back end: its first willing kernel, and why it has none."""
        willing: dict[str, Kernel] = {}
        reasons = {backend: [f"no {op} {stage} kernel"] for backend in BACKENDS}
        for kernel in self.kernels:
            if (kernel.op, kernel.stage) == (op, stage) and kernel.backend not in willing and kernel.covers(problem):
                reasons[kernel.backend] = kernel.refusals(problem, requested=kernel.backend == requested_backend)
                if not reasons[kernel.backend]:
                    willing[kernel.backend] = kernel
        return willing, reasons

    def why_not_triton(self, op: str, stage: str, problem: Problem, requested_backend: str | None) -> str | None:
        """None if one of our kernels may serve. It does not ask if the vendor is faster, so sizes may be symbols."""
        willing, reasons = self._survey(op, stage, problem, requested_backend)
        if requested_backend != "triton" and requested_backend in willing:
            return ""
        return None if "triton" in willing else "; ".join(reasons["triton"])

    def choose(
        self, op: str, stage: str, problem: Problem, requested_backend: str | None, *, strict: bool
    ) -> tuple[Kernel, str]:
        """The kernel for a pass, and why earlier back ends were passed over.

        A requested back end that cannot serve raises if `strict`, and else leaves the choice to the rules.
        """
        willing, reasons = self._survey(op, stage, problem, requested_backend)
        if requested_backend in willing:
            return willing[requested_backend], ""
        if not willing or (requested_backend and strict):
            listed = "".join(f"\n  {name}: {'; '.join(found) or 'can serve it'}" for name, found in reasons.items())
            subject = f"the {requested_backend} back end cannot" if requested_backend else "no back end can"
            raise BackendError(f"{subject} run {op} {stage}:{listed}")
        if "triton" in willing and "vendor" in willing:
            reasons["triton"] = willing["triton"].yields(problem)
        chosen = next(backend for backend in BACKENDS if not reasons[backend])
        passed_over = [reason for backend in BACKENDS[: BACKENDS.index(chosen)] for reason in reasons[backend]]
        absent = f"no {op} {stage} kernel"
        return willing[chosen], "; ".join(dict.fromkeys(reason for reason in passed_over if reason != absent))

    def plan(self, op: str, stage: str, problem: Problem, requested_backend: str | None, *, strict: bool) -> Stage:
        """Choose a kernel and build it for the problem. Nothing is compiled or launched yet."""
        kernel, reason = self.choose(op, stage, problem, requested_backend, strict=strict)
        planned = _planned(kernel, problem, reason)
        if kernel.backend != "triton" or requested_backend == "triton":
            return planned
        return planned._replace(instead=partial(plans.cache.get, self._after_triton, op, stage, problem))

    def _after_triton(self, op: str, stage: str, problem: Problem, reason: str) -> Stage:
        willing = self._survey(op, stage, problem, None)[0]
        return _planned(willing.get("vendor") or willing["reference"], problem, reason)


registry = Registry()


def runs_kernels(device: torch.device) -> bool:
    """Whether this device and the backend in force both allow our Triton kernels."""
    backend = state.context.backend
    return backend in (None, "triton") and not triton_refusals(describe(device), requested=bool(backend))
