"""What an observer saw, in terms of the user's modules. Both forms of `explain`'s report are written from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from convweld.fusion.observer import Observer
from convweld.fusion.recognize import has_own_kernel, is_convolution, is_norm, kind_of
from convweld.fusion.transposed import runs_in_phases
from convweld.nn._layers import is_watched
from convweld.runtime.torch_compat import children, has_global_hooks

LEFT = "Left to stock PyTorch"
BREAKS = "Graph breaks, with fusion on both sides"
AS_WRITTEN = "Forwards that run as written, their children fused one by one"
NOT_REPLAYED = "Not replayed as a CUDA graph"
COPIES = "Copies back to the old layout"

GLOBAL_HOOK = "a hook is registered for all modules"
OWN_HOOK = "it has a hook, or a forward of its own"
UNKNOWN = "is not a class that convweld knows"
NOT_CALLED = "no fused forward calls it"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Case(NamedTuple):
    module: nn.Module
    reason: str
    source: str = ""


def _does_no_work(module: nn.Module) -> bool:
    is_dropout = type(module).__name__.startswith("Dropout") and hasattr(module, "p")
    return isinstance(module, nn.Identity | nn.Flatten) or (is_dropout and not (module.training and module.p))


def _why_stock(module: nn.Module, is_traced: bool) -> str:
    if has_global_hooks():
        return GLOBAL_HOOK
    if is_watched(module):
        return OWN_HOOK
    if has_own_kernel(module):
        return NOT_CALLED
    if is_norm(module):
        return f"{type(module).__name__} {UNKNOWN}"
    if not is_traced:
        return NOT_CALLED
    if is_convolution(module):
        is_vendors = module.transposed and not runs_in_phases(vars(module)["kernel_size"], vars(module))
        return "a transposed convolution stays with the vendor" if is_vendors else "no fused norm follows it"
    return "it joins no fused layer"


@dataclass
class Findings:
    model: nn.Module
    observer: Observer
    seen_as: dict[nn.Module, nn.Module]  # each module's twin, if those ran in their places
    inputs: list[Tensor] = field(default_factory=list)
    times: dict[nn.Module, float] = field(default_factory=dict)  # of stock forwards on a GPU, in milliseconds

    @cached_property
    def names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.model.named_modules()}

    @cached_property
    def modules(self) -> dict[int, nn.Module]:
        """By the id under which the observer knows each."""
        return {id(self.seen_as.get(module, module)): module for module in self.names}

    def label(self, module: Any) -> str:
        return self.names.get(module) or type(module).__name__

    def time_of(self, modules: Iterable[nn.Module]) -> str:
        times = [self.times[module] for module in modules if module in self.times]
        return f", {sum(times):.2f} ms" if times else ""

    @cached_property
    def layers(self) -> list[nn.Module]:
        """Convolutions, norms, and other modules that have no children."""
        parametrized = filter(parametrize.is_parametrized, self.names)
        helpers = {each for module in parametrized for each in module.get_submodule("parametrizations").modules()}

        def counts(module: nn.Module) -> bool:
            is_leaf = not isinstance(module, _CONTAINERS) and helpers.issuperset(children(module).values())
            return is_leaf or is_norm(module) or is_convolution(module) or kind_of(type(module)) is not None

        return [module for module in self.names if module not in helpers and counts(module)]

    @cached_property
    def fused(self) -> set[nn.Module]:
        identities = set(self.observer.alone)
        for ran in self.observer.ran:
            # A transposed convolution may give a region only its bias.
            values = [node.output for node in ran.graph.nodes if node.op != "shift"] if ran.graph else [""]
            identities.update(ran.modules[value] for value in values)
        return {self.modules[identity] for identity in identities if identity in self.modules}

    @cached_property
    def left(self) -> list[Case]:
        working = (module for module in self.layers if module not in self.fused and not _does_no_work(module))
        traced = {self.modules.get(identity) for identity in self.observer.traced}
        return [Case(module, _why_stock(module, module in traced)) for module in working]

    @cached_property
    def off_triton(self) -> list[Case]:
        """Fused layers of which a stage runs on another back end."""
        cases: dict[Case, None] = {}
        for ran in self.observer.ran:
            for call in (call for call in ran.calls if call.reason):
                module = self.modules.get(ran.modules.get(call.node if ran.graph else "", 0), self.model)
                cases[Case(module, call.reason)] = None
        return list(cases)

    def _own(self, module: nn.Module) -> nn.Module:
        return self.modules.get(id(module), module)

    @cached_property
    def breaks(self) -> list[Case]:
        return [
            Case(self._own(module), f"its forward {each.reason}", each.source)
            for module, breaks in self.observer.breaks.items()
            for each in dict.fromkeys(breaks)
        ]

    @cached_property
    def as_written(self) -> list[Case]:
        return [
            Case(self._own(module), f"its forward {reason}", self.observer.stopped_at.get(module, ""))
            for module, reason in self.observer.as_written.items()
        ]

    @cached_property
    def not_replayed(self) -> list[Case]:
        return [Case(self._own(module), reason) for module, reason in self.observer.not_replayed.items()]
