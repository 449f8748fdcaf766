"""The training step that `bench models` times, and the weights and batch that it starts from."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convweld.bench import objective, sides, zoo
from convweld.bench.zoo import Task

_PATTERNS = 4
_LEARNING_RATE = 1e-3
_FINE_TUNING_RATE = 1e-6  # with no norm to catch it, a higher one lets a random network diverge
_NEVER = 1e-9


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    size: int
    dtype: str
    mode: str = "training"  # or "frozen", with the norms fixed; or "inference"
    compiled: bool = False  # our side is fused and then compiled

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.batch, 3, self.size, self.size)


class Outcome(NamedTuple):
    """What one step computed, on the CPU."""

    loss: Tensor
    outputs: Tensor
    gradients: dict[str, Tensor]
    statistics: dict[str, Tensor]


def initial_model(name: str, batch: int | None = None) -> nn.Module:
    model = steadied(zoo.create(name))
    # A norm over two values is nearly a step function of their difference, unless its eps is large.
    for norm in _norms(model) if batch in (1, 2) else ():
        norm.eps = 0.1
    return model


@torch.no_grad()
def calibrate(model: nn.Module, images: Tensor) -> None:
    """Give the norms these images' statistics, as a trained model's fit its data."""
    place = next(model.parameters()).device
    torch.optim.swa_utils.update_bn([images], model.to(images.device))
    model.to(place)


def steadied(model: nn.Module) -> nn.Module:
    """The model, with values changed so that two right implementations agree. Its operators stay the same."""
    _calm(model)
    # Each side draws its own random numbers. At this rate the masks are still made and applied, but drop nothing.
    for module in model.modules():
        is_dropout = any(word in type(module).__name__ for word in ("Dropout", "StochasticDepth"))
        for rate in ("p",) if is_dropout else ("drop_prob", "drop_rate"):
            if getattr(module, rate, 0):
                setattr(module, rate, _NEVER)
    return model


@torch.no_grad()
def _calm(model: nn.Module) -> None:
    """With the usual initial weights, a deep network amplifies rounding until its 16-bit gradients are mostly noise.

    A positive shift in each norm keeps most units away from their activation's bend, and a small last norm in each
    block damps the residual branches.
    """
    stacks = [module for module in model.modules() if isinstance(module, nn.Sequential)]
    last = {found[-1] for stack in stacks for block in stack if len(found := _norms(block)) > 1}
    for norm in _norms(model):
        scale = 0.2 if norm in last else 1.0
        norm.weight.uniform_(0.4 * scale, 0.6 * scale)
        norm.bias.uniform_(0.75 * scale, 1.25 * scale)
        if norm.running_var is not None:
            norm.running_var.zero_()  # or the initial 1 would drown an error in the first update


def _norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    return [found for found in module.modules() if isinstance(found, nn.BatchNorm2d) and found.affine]


def random_batch(case: Case, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Channels-last noise over one of a few coarse patterns. A label names the pattern, and for a segmenter its
    quarter too. A detector gets no labels.

    On noise alone every image pools to the same features, and the true gradients are smaller than their rounding.
    """
    generator = torch.Generator(device).manual_seed(0)
    labels = torch.arange(case.batch, device=device) % _PATTERNS
    patterns = torch.randn(_PATTERNS, 3, 2, 2, generator=generator, device=device)
    images = torch.randn(case.shape, generator=generator, device=device)
    images += F.interpolate(patterns, size=case.shape[2:])[labels]
    task = zoo.task_of(case.model)
    if task is Task.segmentation:
        quarters = torch.arange(4.0 * _PATTERNS, device=device).view(_PATTERNS, 1, 2, 2)
        labels = F.interpolate(quarters, size=case.shape[2:])[labels, 0].long()
    return images.contiguous(memory_format=torch.channels_last), None if task is Task.detection else labels


class Step:
    """Forward under autocast, the loss, backward and fused SGD with momentum, on one side's copy of a model."""

    def __init__(
        self,
        side: str,
        model: nn.Module,
        batch: tuple[Tensor, Tensor | None],
        dtype: torch.dtype,
        mode: str = "training",
        compiled: bool = False,
    ) -> None:
        self.images, self.labels = batch
        self.dtype = dtype
        # torch 2.11 leaves autocast's dtype out of its disk cache's key, and would run bfloat16 code for float16.
        torch.compiler.config.cache_key_tag = str(dtype)
        self.model, self._forward = sides.prepare(side, model, self.images.device, compiled)
        self.model.train(mode != "inference")
        for norm in _norms(self.model) if mode == "frozen" else ():
            norm.eval().requires_grad_(False)
        if dtype is torch.float64:
            self.model.double()
            self.images = self.images.double()
        # float16 gradients underflow unless the loss is scaled. A fixed scale never skips a step.
        self._scale = 256.0 if dtype is torch.float16 else 1.0
        rate = _FINE_TUNING_RATE if mode == "frozen" else _LEARNING_RATE
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=rate / self._scale, momentum=0.9, fused=True)

    def __call__(self) -> None:
        if trains := self.model.training:
            self._optimizer.zero_grad()
        with sides.autocast(self.images.device, self.dtype), torch.set_grad_enabled(trains):
            outputs = objective.predictions(self._forward(self.images))
            loss = objective.loss(outputs, self.labels)
        if trains:
            (loss if self._scale == 1 else loss * self._scale).backward()
            self._optimizer.step()
        self._loss, self._outputs = loss.detach(), [output.detach() for output in outputs]

    def outcome(self) -> Outcome:
        """The last step's results."""
        parameters, buffers = self.model.named_parameters(), self.model.named_buffers()
        return Outcome(
            self._loss.to("cpu", copy=True),
            torch.cat([output.flatten(1) for output in self._outputs], 1).cpu(),
            {name: found.grad.cpu() / self._scale for name, found in parameters if found.grad is not None},
            {name: found.to("cpu", copy=True) for name, found in buffers if ".running_" in f".{name}"},
        )

    def is_finite(self) -> bool:
        tensors = [self._loss, *self.model.parameters(), *self.model.buffers()]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
