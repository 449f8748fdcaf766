"""Tuning the passes that a model runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from convweld.fusion.probe import run_step
from convweld.graph.prepared import Prepared
from convweld.ops.depthwise.passes import Passes
from convweld.runtime import plans, tuned, tuner


@dataclass(frozen=True, repr=False)
class Tuning:
    """Print it. `passes` counts the model's distinct tunable passes, and `tuned` those that had no stored plan."""

    passes: int
    tuned: int
    _text: str

    def __repr__(self) -> str:
        return self._text


def _trials(plan: Any) -> list[tuner.Trial]:
    """The modules that make trials import Triton, so they wait for a plan that runs on it."""
    if isinstance(plan, Prepared):
        from convweld.graph import tuning

        return tuning.trials(plan)
    if isinstance(plan, Passes) and plan.forward.call.backend == "triton":
        from convweld.ops.depthwise import tuning as depthwise_tuning

        stages = ("forward", "data_gradient", "weight_gradient") if torch.is_grad_enabled() else ("forward",)
        return depthwise_tuning.trials(plan.problem, stages)
    return []


def _is_tuned(trial: tuner.Trial) -> bool:
    return (stored := tuned.stored(trial.key)) is not None and stored.knows(trial.kernels)


def _tracked(trials: list[tuner.Trial], progress: bool) -> Iterable[tuner.Trial]:
    from rich.console import Console
    from rich.progress import track

    return track(trials, "Tuning", console=Console(stderr=True), disable=not progress)


def _search_all(trials: list[tuner.Trial], progress: bool) -> list[tuned.Entry]:
    from convweld.runtime import compiler

    for trial in trials:
        tuner.compile_ahead(trial)
    entries = []
    for trial in _tracked(trials, progress):
        compiler.wait_for_all()  # which would hold up the host while it is timed
        entries.append(tuner.search(trial))
        tuned.store(entries[-1])
    return entries


def tune_fused(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], progress: bool) -> Tuning:
    tuned.forget()
    plans.cache.clear()
    try:
        run_step(model, inputs, keywords)
        trials = {tuned.name(trial.key): trial for plan in plans.cache.plans() for trial in _trials(plan)}
        new = [trial for trial in trials.values() if not _is_tuned(trial)]
        entries = _search_all(new, progress) if new else []
    finally:
        plans.cache.clear()
    if not trials:
        return Tuning(0, 0, "Nothing to tune: no convolution of this model runs on convweld's kernels here.")
    text = f"Tuned {len(new)} of {len(trials)} passes; {len(trials) - len(new)} had a stored plan."
    if entries:
        before, after = (
            sum(times) for times in zip(*((e.untuned_microseconds, e.microseconds) for e in entries), strict=True)
        )
        text += f" One run of each takes {after / 1e3:.2f} ms in all, where it took {before / 1e3:.2f}."
    return Tuning(len(trials), len(new), text)
