"""Whole blocks at the sizes that ResNet-50 has at batch 256. Races show only here."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

import convweld as cw
from convweld.bench import check
from convweld.bench.step import Case, Step, initial_model, random_batch
from tests.support.checks import assert_conforms, assert_repeats, backends, errors
from tests.support.training import feature_map, randomized, repeatable_step, step

pytestmark = [pytest.mark.gpu, pytest.mark.full_size]


def stem():
    layers = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*layers), (3, 224, 224)


def block(channels, width, side, stride=1):
    shortcut = None
    if channels != 4 * width:
        shortcut = nn.Sequential(nn.Conv2d(channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width))
    return lambda: (Bottleneck(channels, width, stride, shortcut), (channels, side, side))


BLOCKS = {
    "stem": stem,
    "layer1.0": block(64, 64, 56),
    "layer1.1": block(256, 64, 56),
    "layer2.0": block(256, 128, 56, 2),
    "layer2.1": block(512, 128, 28),
    "layer3.0": block(512, 256, 28, 2),
    "layer3.1": block(1024, 256, 14),
    "layer4.0": block(1024, 512, 14, 2),
    "layer4.1": block(2048, 512, 7),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_right_and_the_same_bits_ten_times(name):
    model, shape = BLOCKS[name]()
    model, x = randomized(model), feature_map(256, *shape, dtype=torch.bfloat16).relu()
    for backend, differentiate in (None, True), ("triton", True), ("triton", False):
        run = repeatable_step(model.train(differentiate), [x], torch.bfloat16, differentiate=differentiate)
        with cw.backend(backend), cw.record() as calls:
            found = run()
        with cw.backend(backend):  # later runs are replayed
            assert_repeats(lambda run=run: list(run().values()), times=12)
        assert backends(calls, "batch_norm") == {"triton"}
        # Against bfloat16's errors, float32 is as good an oracle as float64, in half the memory.
        expected = step(copy.deepcopy(model), [x], torch.bfloat16, differentiate=differentiate)
        exact = step(copy.deepcopy(model), [x.float()], differentiate=differentiate)
        failures = []
        for part, value in found.items():
            # Where a ReLU flips, stock too is off by half the largest value, so only the RMS tells.
            if part == "input 0":
                assert errors(value, exact[part])[1] <= 2 * errors(expected[part], exact[part])[1] < 0.5
            elif value.is_floating_point():
                try:
                    assert_conforms(value, expected[part], exact[part], part, torch.bfloat16)
                except AssertionError as failure:
                    failures.append(str(failure))
        assert not failures, (backend, failures)


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2", "efficientnet_b0"])
def test_whole_models_are_right_and_give_the_same_bits_ten_times(name):
    """With the tiles that ship, and the masks that blocks hand to each other."""
    model, batch = initial_model(name), random_batch(Case(name, 256, 224, "bfloat16"), torch.device("cuda"))

    def first(taken):
        taken.model.load_state_dict(model.state_dict())
        taken()
        return taken.outcome()

    exact, stock = (first(Step("eager", model, batch, dtype)) for dtype in (torch.float32, torch.bfloat16))
    ours = Step("convweld", model, batch, torch.bfloat16)
    assert not check.compare(first(ours), stock, exact, torch.bfloat16)["failed"]
    assert_repeats(lambda: list(first(ours).gradients.values()))


def test_more_than_two_billion_elements():
    """Every image is the same, so the last one must come out as the first does, and as one image alone does."""
    unit = randomized(cw.nn.ResNetUnit(64, 64, 1, fuse_add=True)).bfloat16()
    image, gradient = (feature_map(1, 64, 512, 512, dtype=torch.bfloat16) for _ in range(2))

    def run(batch):
        x = image.expand(batch, -1, -1, -1).contiguous(memory_format=torch.channels_last).requires_grad_()
        with cw.backend("triton"):
            out = unit(x, x)
        dx, dw = torch.autograd.grad(out, (x, unit.conv.weight), gradient.expand_as(out))
        assert torch.equal(out[0], out[-1]) and torch.equal(dx[0], dx[-1])
        return out[-1].float(), dx[-1].float(), dw.float() / batch

    for large, small in zip(run(129), run(1), strict=True):
        assert (large - small).norm() < 1e-2 * small.norm()
