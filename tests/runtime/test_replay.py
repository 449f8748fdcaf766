"""A replayed pass does what the planned one does, bit for bit."""

import copy
import ctypes

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck

import convweld as cw
from convweld.ops.conv import configs as conv_configs
from convweld.runtime import execute, plans
from convweld.runtime.launcher import Direct, Launch
from convweld.runtime.registry import Kernel
from tests.support.blocks import Split, UNet, dense
from tests.support.checks import DEVICE
from tests.support.training import feature_map, randomized, step


@pytest.fixture
def addresses_in_the_interpreter(monkeypatch):
    """The compiled launcher takes addresses. The interpreter wants tensors, so they become tensors again."""

    def first_call(launch, *leading):
        leaves, structure = tree_flatten(leading)
        spans = [
            (value.dtype, value.untyped_storage().nbytes() - value.storage_offset() * value.itemsize)
            if isinstance(value, torch.Tensor) else None
            for value in leaves
        ]  # fmt: skip

        def function(x, y, z, stream, values):
            launch._dispatch(tree_unflatten([
                torch.frombuffer((ctypes.c_char * span[1]).from_address(value), dtype=span[0]) if span else value
                for value, span in zip(structure.flatten_up_to(values), spans, strict=True)
            ], structure))  # fmt: skip

        launch._dispatch(leading)
        launch.direct = Direct(function, (), (), packed=True)

    if DEVICE == "cpu":
        monkeypatch.setattr(Launch, "__call__", first_call)
        # Those tensors keep the first call's sizes, though layers that share a launch may pass it larger ones.
        monkeypatch.setattr("tests.support.interpreter.spans", lambda arguments: [(0, 2**64)])


@pytest.fixture
def planned_runs(monkeypatch, addresses_in_the_interpreter):
    """Write each program out after its first run. Returns the list of the programs that ran without a replay."""
    monkeypatch.setattr(execute, "RUNS_BEFORE_REPLAY", 1)
    runs, interpret = [], execute.Program.interpret

    def counted(program, *arguments):
        runs.append(program)
        return interpret(program, *arguments)

    monkeypatch.setattr(execute.Program, "interpret", counted)
    plans.cache.clear()
    yield runs
    plans.cache.clear()


@pytest.fixture
def mixed_back_ends(monkeypatch, always_gram):
    """Gram layers where possible, and leave windowed convolutions to the vendor, as at full size."""
    refusals = Kernel.refusals

    def refuse_windows(kernel, problem, *, requested):
        if kernel.op == "conv" and kernel.backend == "vendor":
            return []
        if kernel.op == "conv" and problem.weight[2] == 3 and not conv_configs.is_stem(problem):
            return ["a window"]
        return refusals(kernel, problem, requested=requested)

    monkeypatch.setattr(Kernel, "refusals", refuse_windows)


def stem():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8, momentum=None), nn.ReLU(), nn.MaxPool2d(3, 2, 1))


BLOCKS = {
    "stem": stem,
    "identity": lambda: Bottleneck(32, 8),
    "shortcut": lambda: Bottleneck(16, 8, 2, nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))),
    "inverted": lambda: InvertedResidual(8, 8, 1, 2),
    "gated": lambda: MBConv(MBConvConfig(2, 3, 1, 8, 8, 1), 0.0, nn.BatchNorm2d),
    "two blocks": lambda: nn.Sequential(Bottleneck(32, 8), Bottleneck(32, 8)),
    "slices": lambda: nn.Sequential(Split(), UNet(), dense(), nn.Conv2d(32, 5, 1)),
}


def run(model, x, **options):
    with cw.backend("triton"):
        return step(cw.fuse(copy.deepcopy(model)), [x], torch.bfloat16, **options)


@pytest.mark.parametrize("training", [True, pytest.param(False, marks=pytest.mark.slow)])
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


def test_a_replay_serves_calls_unlike_the_first(planned_runs):
    unit, x = randomized(cw.nn.ResNetUnit(8, 8, 1, fuse_add=True)), feature_map(2, 8, 4, 4)
    misaligned = torch.empty(x.numel() + 1, device=DEVICE)[1:].as_strided(x.shape, x.stride()).copy_(x)
    with cw.backend("triton"), torch.no_grad():
        expected = unit(x, x.detach())  # two tensors at one address
        assert torch.equal(unit(x, x.detach()), expected) and len(planned_runs) == 1
        assert torch.equal(unit(misaligned, misaligned.detach()), expected) and len(planned_runs) == 1
        assert not torch.equal(unit(x, -x), expected) and len(planned_runs) == 1
        unit.bn.eps = 10.0
        assert not torch.equal(unit(x, x.detach()), expected)


def test_a_replay_takes_saved_tensors_that_come_back_in_another_layout(planned_runs):
    model, x = randomized(BLOCKS["inverted"]()), feature_map(2, 8, 6, 6, dtype=torch.bfloat16)
    expected = run(model, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
        planned_runs.clear()
        found = run(model, x)
    assert not planned_runs
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
