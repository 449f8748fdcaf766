"""The report of what `fuse` did with a model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from convweld.fusion.classes import CHANNELS_LAST, is_fused
from convweld.fusion.kinds import has_own_kernel, is_norm, kind_of
from convweld.fusion.program import programs_of, usual_signature
from convweld.fusion.scope import scope
from convweld.fusion.sites import Site
from convweld.nn._layers import has_global_hooks, is_watched
from convweld.runtime.context import Call, record


@dataclass(frozen=True, repr=False)
class Report:
    """Print it. `norms` counts the model's 2-D batch norms, and `fused_norms` those in a fused chain."""

    norms: int
    fused_norms: int
    _text: str

    def __repr__(self) -> str:
        return self._text


@dataclass
class _Entry:
    modules: tuple[nn.Module, ...]
    site: Site | None
    calls: list[Call] = field(default_factory=list)


class Observer:
    """Collects what a fused model does, by running it or by reading its programs."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, ...], _Entry] = {}
        self.reasons: dict[nn.Module, str] = {}
        self.copies: list[str] = []

    def add(self, modules: tuple[nn.Module, ...], site: Site | None = None) -> _Entry:
        return self.entries.setdefault(tuple(map(id, modules)), _Entry(modules, site))

    @contextlib.contextmanager
    def running(self, modules: tuple[nn.Module, ...], site: Site | None = None) -> Iterator[None]:
        with record() as self.add(modules, site).calls:
            yield

    def untraced(self, module: nn.Module, reason: str) -> None:
        self.reasons[module] = reason

    def copied(self, tensor: Tensor, why: str) -> None:
        self.copies.append(f"{tuple(tensor.shape)} {why}")

    def read(self, module: nn.Module) -> None:
        called = list(module.children())
        if is_fused(module):
            channels_last = getattr(module, CHANNELS_LAST)
            program, live = programs_of(module).find(module, usual_signature(module), channels_last)
            for site in program.sites:
                self.add(site.modules(live), site)
            for slot in program.leaves:
                self.add((live[slot],))
            if program.run is None:
                self.untraced(module, program.reason)
            else:
                called = [live[slot] for slot in program.replayed]
        for child in called:
            self.read(child)

    def run(self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """One step that leaves buffers, gradients and random numbers as they were."""
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
        scope.observer = self
        try:
            with torch.random.fork_rng(gpus):
                outputs = tree_leaves(model(*inputs, **keywords))
                losses = [out.sum() for out in outputs if isinstance(out, Tensor) and out.requires_grad]
                weights = [weight for weight in model.parameters() if weight.requires_grad]
                if losses and weights:
                    torch.autograd.grad(losses, weights, allow_unused=True)
        finally:
            scope.observer = None
            for buffer, before in buffers:
                buffer.data.copy_(before)


def _formula(site: Site) -> str:
    pattern, steps, gated = site.pattern, [], site.gates
    for index, act in enumerate(pattern.acts):
        steps += ["conv" * (site.layers[index][0] is not None), "norm", act.name, "squeeze-excite" * (index in gated)]
    steps += ["max-pool" if pattern.pool else "", "drop-path" if site.drop_path is not None else ""]
    steps += ["add conv-norm shortcut" if pattern.shortcut else "add" if site.adds else "", pattern.after.name]
    return ", ".join(step for step in steps if step not in ("", "none"))


def _kernels(calls: list[Call]) -> list[str]:
    lines = []
    for direction in ("forward", "backward"):
        used = dict.fromkeys(f"{call.kernel} ({call.backend})" for call in calls if call.direction == direction)
        lines += [f"    {direction}: {', '.join(used)}"] if used else []
    reasons = dict.fromkeys(call.reason for call in calls if call.reason)
    return lines + [f"    not on triton: {reason}" for reason in reasons]


def _why_stock(module: nn.Module, name: str, model: nn.Module, observer: Observer) -> str:
    if has_global_hooks():
        return "a hook is registered for all modules"
    if is_watched(module):
        return "it has a hook, or a forward of its own"
    if kind_of(module) is None:
        return f"{type(module).__name__} is not a class that convweld knows"
    while name:
        name = name.rpartition(".")[0]
        if (parent := model.get_submodule(name)) in observer.reasons:
            return f"the forward of {name or 'the model'} {observer.reasons[parent]}"
    return "no fused forward calls it"


def describe(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
    observer = Observer()
    if inputs or keywords:
        observer.run(model, inputs, keywords)
    else:
        observer.read(model)
    names = {module: name for name, module in model.named_modules()}
    fused = {module for entry in observer.entries.values() for module in entry.modules}
    norms = list(filter(is_norm, names))
    fused_norms = len(fused.intersection(norms))

    def label(module: nn.Module) -> str:
        return names.get(module) or type(module).__name__

    sections: dict[str, list[str]] = {"Fused": []}
    for entry in observer.entries.values():
        formula = _formula(entry.site) if entry.site else type(entry.modules[0]).__name__
        sections["Fused"] += [f"{' '.join(map(label, entry.modules))}: {formula}", *_kernels(entry.calls)]
    sections["Left to stock PyTorch"] = [
        f"{label(module)}: {_why_stock(module, name, model, observer)}"
        for module, name in names.items()
        if module not in fused
        and (is_norm(module) or has_own_kernel(module) or (is_watched(module) and kind_of(module)))
    ]
    sections["Forwards that run as written, their children fused one by one"] = [
        f"{label(module)}: its forward {reason}" for module, reason in observer.reasons.items()
    ]
    sections["Copies back to the old layout"] = observer.copies
    lines = [f"{type(model).__name__}: {fused_norms} of {len(norms)} batch norms fused"]
    for title, body in sections.items():
        lines += ["", title, *(f"  {line}" for line in body)] if body else []
    if not (inputs or keywords):
        lines += ["", "Pass example inputs to see each stage's kernel and each copy between layouts."]
    return Report(len(norms), fused_norms, "\n".join(lines))
