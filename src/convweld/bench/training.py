"""A short training run. Every side starts from the same weights and sees the same batches."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convweld.bench import objective, sides, timing, zoo
from convweld.bench.datasets import Dataset

_PEAK_RATE = 1e-3
_RISING_SHARE = 0.25


class Run(NamedTuple):
    side: str
    seed: int


class Learned(NamedTuple):
    losses: list[float]  # one a step
    score: float  # on the held-out images, from 0 to 1


class Result(NamedTuple):
    losses: list[float]  # one a step
    accuracy: float  # on the held-out images; for a segmenter, the mean over classes of intersection over union
    images_per_second: float
    peak_bytes: int | None
    warm_up_seconds: float

    @property
    def last_loss(self) -> float:
        """The mean over the last tenth of the steps."""
        last = self.losses[-max(1, len(self.losses) // 10) :]
        return sum(last) / len(last)


class Batches:
    """The data and the order of its batches. It stays on the device if a quarter of the free memory holds it."""

    def __init__(
        self, data: Dataset, batch: int, steps: int, device: torch.device, seed: int = 0, size: int | None = None
    ) -> None:
        self.seed, self._size = seed, size
        self.device, self.held_out, self.batch = device, data.held_out, min(batch, data.training)
        fits = device.type != "cuda" or data.images.nbytes <= torch.cuda.mem_get_info(device)[0] // 4
        home = device if fits else torch.device("cpu")
        self._images, self._labels = data.images.contiguous().to(home), data.labels.to(home)
        generator = torch.Generator().manual_seed(seed)
        epochs = math.ceil(steps * self.batch / data.training)
        order = torch.cat([torch.randperm(data.training, generator=generator) for _ in range(epochs)])
        self.training = (order[: steps * self.batch].view(steps, self.batch) + data.held_out).to(home)
        # The last held-out batch wraps round, so that evaluation meets no new shape.
        padded = math.ceil(data.held_out / self.batch) * self.batch
        self.testing = (torch.arange(padded).view(-1, self.batch) % data.held_out).to(home)

    def load(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Channels-last images in [−1, 1], and their labels."""
        images = self._images.index_select(0, indices).to(self.device).float().mul_(2 / 255).sub_(1)
        images = images.permute(0, 3, 1, 2)
        if self._size is not None:
            images = F.interpolate(images, size=self._size, mode="bilinear")
        return images, self._labels.index_select(0, indices).to(self.device).long()


def initial_model(name: str, classes: int, seed: int = 0) -> nn.Module:
    model = zoo.create(name, classes, seed)
    for module in model.modules():
        # Some models average their statistics over more steps than a short run has, and would then evaluate at chance.
        if isinstance(module, nn.BatchNorm2d) and module.momentum is not None:
            module.momentum = max(module.momentum, 0.2)
    return model


def learning_rate(step: int, steps: int) -> float:
    """A linear rise, then half a cosine. The small last steps let the running statistics catch up with the weights."""
    rising = math.ceil(steps * _RISING_SHARE)
    if step < rising:
        return _PEAK_RATE * (step + 1) / rising
    return _PEAK_RATE * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def train(
    side: str, initial: nn.Module, batches: Batches, dtype: torch.dtype, progress: Callable[[str, int], None]
) -> Result:
    """`progress` is told what is going on, and how many steps are done."""
    memory, steps = sides.Memory(), len(batches.training)
    model, forward = sides.prepare(side, initial, batches.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    losses = []

    def step(index: int) -> Tensor:
        images, labels = batches.load(batches.training[index])
        optimizer.param_groups[0]["lr"] = learning_rate(index, steps)
        optimizer.zero_grad()
        with sides.autocast(batches.device, dtype):
            loss = objective.loss(objective.predictions(forward(images)), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def all_steps() -> None:
        for index in range(steps):
            losses.append(step(index))
            progress("training", index + 1)

    with sides.cudnn(benchmark=True):
        progress("warming up", 0)
        warm_up_seconds = timing.seconds(lambda: (step(0), step(0)))
        model.load_state_dict(initial.state_dict())
        optimizer.state.clear()
        torch.manual_seed(batches.seed)
        memory.reset_peak()
        speed = steps * batches.batch / timing.seconds(all_steps)
        peak = memory.peak()
        progress("testing", steps)
        model.eval()
        accuracy = _accuracy(forward, batches, dtype)
    progress("done", steps)
    return Result(torch.stack(losses).tolist(), accuracy, speed, peak, warm_up_seconds)


@torch.no_grad()
def _accuracy(forward: Callable[[Tensor], Tensor], batches: Batches, dtype: torch.dtype) -> float:
    with sides.autocast(batches.device, dtype):
        pairs = [
            (objective.predictions(forward(images))[0].argmax(1), labels)
            for images, labels in map(batches.load, batches.testing)
        ]
    guesses, labels = (torch.cat(each)[: batches.held_out] for each in zip(*pairs, strict=True))
    return float((guesses == labels).float().mean()) if labels.dim() == 1 else mean_iou(guesses, labels)


def mean_iou(guesses: Tensor, labels: Tensor) -> float:
    """Over the classes that either names."""
    classes = int(torch.maximum(guesses.max(), labels.max())) + 1
    both, guessed, true = (
        each.flatten().bincount(minlength=classes) for each in (labels[guesses == labels], guesses, labels)
    )
    return float((both / (guessed + true - both)).nanmean())
