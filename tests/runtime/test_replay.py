"""A replayed pass does what the planned one does, bit for bit."""

import copy
import ctypes

import pytest
import torch
from torch import nn
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck

import convweld as cw
from convweld.ops.conv import configs as conv_configs
from convweld.ops.fold import configs as fold_configs
from convweld.ops.unit import autograd
from convweld.runtime import plans, replay
from convweld.runtime.registry import Kernel
from tests.support.checks import DEVICE
from tests.support.training import feature_map, randomized, step


def interpreted_by_address(bound, leading):
    """What the compiled launcher does on a GPU: the interpreter wants tensors, so addresses become tensors again."""
    spans = [
        (value.dtype, value.untyped_storage().nbytes() - value.storage_offset() * value.itemsize)
        if isinstance(value, torch.Tensor) else None
        for value in leading
    ]  # fmt: skip

    def function(x, y, z, stream, *values):
        bound(*(
            torch.frombuffer((ctypes.c_char * span[1]).from_address(value), dtype=span[0]) if span else value
            for value, span in zip(values, spans, strict=True)
        ))  # fmt: skip

    return function, (), ()


@pytest.fixture
def planned_runs(monkeypatch):
    """Watch each pass at its first run. Returns the list of the passes that then ran without a replay."""
    from convweld.runtime.launcher import Launch

    if DEVICE == "cpu":
        monkeypatch.setattr(Launch, "by_address", interpreted_by_address)
    monkeypatch.setattr(replay, "RUNS_BEFORE_WATCHING", 1)
    runs = []
    for name in ("forward", "backward"):
        original = getattr(autograd, name)

        def counted(plan, layers, *rest, name=name, original=original):
            if not layers[0].norm.running_mean.is_meta:
                runs.append(name)
            return original(plan, layers, *rest)

        monkeypatch.setattr(autograd, name, counted)
    plans.cache.clear()
    yield runs
    plans.cache.clear()


@pytest.fixture
def mixed_back_ends(monkeypatch):
    """Fold where possible, and leave windowed convolutions to the vendor, as at full size."""
    refusals = Kernel.refusals

    def refuse_windows(kernel, problem, *, named):
        if kernel.op == "conv" and kernel.backend == "vendor":
            return []
        if kernel.op == "conv" and problem.weight[2] == 3 and not conv_configs.is_stem(problem):
            return ["a window"]
        return refusals(kernel, problem, named=named)

    monkeypatch.setattr(Kernel, "refusals", refuse_windows)
    monkeypatch.setattr(fold_configs, "pays", lambda problem: problem.filters > problem.channels)


def stem():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8, momentum=None), nn.ReLU(), nn.MaxPool2d(3, 2, 1))


BLOCKS = {
    "stem": stem,
    "identity": lambda: Bottleneck(32, 8),
    "shortcut": lambda: Bottleneck(16, 8, 2, nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))),
    "inverted": lambda: InvertedResidual(8, 8, 1, 2),
    "gated": lambda: MBConv(MBConvConfig(2, 3, 1, 8, 8, 1), 0.0, nn.BatchNorm2d),
    "two blocks": lambda: nn.Sequential(Bottleneck(32, 8), Bottleneck(32, 8)),
}


def run(model, x, **options):
    with cw.backend("triton"):
        return step(cw.fuse(copy.deepcopy(model)), [x], torch.bfloat16, **options)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_other_weights_and_inputs_give_the_planned_bits(planned_runs, mixed_back_ends, name, training):
    first, second = (randomized(BLOCKS[name]()).train(training) for _ in range(2))
    x, other = (feature_map(2, next(first.parameters()).shape[1], 6, 6, dtype=torch.bfloat16) for _ in range(2))
    run(first, other, differentiate=training)
    planned_runs.clear()
    replayed = run(second, x, differentiate=training)
    assert not planned_runs
    plans.cache.clear()
    torch.testing.assert_close(replayed, run(second, x, differentiate=training), rtol=0, atol=0)
    assert planned_runs


def test_a_call_unlike_the_watched_one_is_not_replayed(planned_runs):
    unit, x = randomized(cw.nn.ResNetUnit(8, 8, 1, fuse_add=True)), feature_map(2, 8, 4, 4)
    misaligned = torch.empty(x.numel() + 1, device=DEVICE)[1:].as_strided(x.shape, x.stride()).copy_(x)
    with cw.backend("triton"), torch.no_grad():
        expected = unit(x, x.detach())  # two tensors at one address
        assert torch.equal(unit(x, x.detach()), expected) and len(planned_runs) == 1
        assert torch.equal(unit(misaligned, misaligned.detach()), expected) and len(planned_runs) == 2
        assert not torch.equal(unit(x, -x), expected) and len(planned_runs) == 3
        unit.bn.eps = 10.0
        assert not torch.equal(unit(x, x.detach()), expected)


def test_saved_tensors_may_come_back_in_another_layout():
    model, x = randomized(BLOCKS["inverted"]()), feature_map(2, 8, 6, 6, dtype=torch.bfloat16)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
        found = run(model, x)
    torch.testing.assert_close(found, run(model, x), rtol=0, atol=0)
