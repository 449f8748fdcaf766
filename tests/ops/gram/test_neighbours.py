"""Work that a Gram layer leaves to its neighbours."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck

import convweld as cw
from tests.support.checks import assert_conforms, ran
from tests.support.training import assert_step_conforms, feature_map, randomized, step

pytestmark = pytest.mark.usefixtures("always_gram")
HALF = torch.float16
MASK_PASS = ("triton", "norm_mask_gradient")


def bottleneck(channels, width, stride=1):
    shortcut = nn.Sequential(nn.Conv2d(channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width))
    return Bottleneck(channels, width, stride, shortcut if channels != 4 * width else None)


def decided(model):
    """Every third channel far below its ReLU's bend and the rest far above, so that no rounding flips a unit."""
    for name, norm in randomized(model).named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data *= 0.5
            norm.bias.data.fill_(8)[::3] = -8 if "bn3" not in name else -24
    return model


def small_vectors(model):
    """The inner norms' parameters, and every shift. With no unit near its bend, the next norm cancels most shifts."""
    return [name for name, _ in model.named_parameters() if "bn1" in name or "bn2" in name or name.endswith("bias")]


def two_blocks():
    return decided(nn.Sequential(bottleneck(32, 8), bottleneck(32, 8))), feature_map(3, 32, 6, 6, dtype=HALF)


def four_blocks():
    model = nn.Sequential(bottleneck(8, 8), bottleneck(32, 8), bottleneck(32, 16, 2), bottleneck(64, 16))
    return model, feature_map(3, 8, 7, 7, dtype=HALF)


def mask_passes(calls):
    return sum((call.backend, call.kernel) == MASK_PASS for call in calls)


def test_each_block_masks_the_gradient_for_the_one_before():
    model, x = four_blocks()
    calls = assert_step_conforms(decided(model), x, autocast=HALF, pooled=small_vectors(model))
    assert mask_passes(calls) == 1  # for the last block, whose output is the user's
    assert sum(call.kernel == "fold_data_gradient" for call in calls) == 5  # the first block's shortcut folds too


def test_a_hook_on_a_block_sees_the_true_gradient():
    model, x = two_blocks()

    def between(model, x, autocast):
        seen = []
        model[0].register_forward_hook(lambda module, inputs, out: seen.append(out))
        with torch.autocast(x.device.type, HALF, enabled=autocast):
            return torch.autograd.grad(model(x).square().sum(), seen)[0]

    with cw.backend("triton"), cw.record() as calls:
        found = between(cw.fuse(copy.deepcopy(model)), x, True)
    assert ("triton", "fold_data_gradient") in ran(calls, "conv")
    assert_conforms(found, between(copy.deepcopy(model), x, True), between(model.double(), x.double(), False))


class TwoReaders(nn.Sequential):
    def forward(self, x):
        between = self[0](x)
        return self[1](between) * between.cos()


def test_a_map_with_a_second_reader_is_masked_by_its_own_layer():
    model, x = two_blocks()
    assert mask_passes(assert_step_conforms(TwoReaders(*model), x, autocast=HALF, pooled=small_vectors(model))) == 2


def test_handing_over_the_mask_changes_no_bit():
    """Called one by one, each block masks its own gradient. A second backward through a retained graph is the same."""
    model, x = four_blocks()[0][1:], feature_map(2, 32, 5, 5, dtype=HALF)
    weights = list(cw.fuse(randomized(model)).parameters())
    with cw.backend("triton"), torch.autocast(x.device.type, HALF), cw.record() as calls:
        apart = model[2](model[1](model[0](x))).float().square().sum()
        plain = model(x).float().square().sum()
    expected = torch.autograd.grad(apart, weights)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(plain, weights, retain_graph=True), expected, rtol=0, atol=0)
    assert mask_passes(calls) == 3 + 1 + 1


def test_a_second_derivative_reaches_the_earlier_block_unmasked():
    model, x = two_blocks()

    def penalty_gradient(model, x, autocast):
        with torch.autocast(x.device.type, HALF, enabled=autocast):
            loss = model(x).float().square().mean()
        (slope,) = torch.autograd.grad(loss, model[1].conv1.weight, create_graph=True)
        return torch.autograd.grad(loss + 100 * slope.square().sum(), model[0].bn3.weight)[0]

    with cw.backend("triton"), cw.record() as calls:
        found = penalty_gradient(cw.fuse(copy.deepcopy(model)), x, True)
    assert mask_passes(calls) == 1  # the second backward's; the first runs on the reference
    exact = penalty_gradient(copy.deepcopy(model).double(), x.double(), False)
    assert_conforms(found, penalty_gradient(model, x, True), exact, dtype=HALF)


@pytest.mark.parametrize(("stride", "side"), [(1, 9), (2, 9)])
def test_depthwise_reads_the_mask_off_its_input(stride, side):
    model = randomized(InvertedResidual(8, 8, stride, 5))
    model.conv[0][1].weight.data *= 4  # so that ReLU6 is flat at both ends
    calls = assert_step_conforms(model, feature_map(2, 8, side, side, dtype=HALF), autocast=HALF)
    assert ran(calls, "depthwise", "backward") == {("triton", "sliding_gradients")} and not mask_passes(calls)


@pytest.mark.parametrize("frozen", ["", "conv1 bn1", "conv2"])
def test_a_bottlenecks_first_activation_is_made_again(frozen, unbundled):
    model, x = randomized(bottleneck(32, 8)), feature_map(3, 32, 6, 6, dtype=HALF)
    for name in frozen.split():
        model.get_submodule(name).requires_grad_(False)

    def gradients(model, x, autocast):
        with torch.autocast(x.device.type, HALF, enabled=autocast):
            out = model(x)
        narrow = [
            kept
            for kept in getattr(out.grad_fn, "saved_tensors", ())
            if kept is not None and kept.shape == (3, 8, 6, 6)
        ]
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return len(narrow), torch.autograd.grad(out.float().square().mean(), trained)

    with cw.backend("triton"):
        kept, found = gradients(cw.fuse(copy.deepcopy(model)), x, True)
    assert kept == 3  # both convolutions' outputs, and the folded layer's input
    stock, exact = gradients(model, x, True)[1], gradients(model.double(), x.double(), False)[1]
    for results in zip(found, stock, exact, strict=True):
        assert_conforms(*results, dtype=HALF)


@pytest.mark.parametrize("block", [lambda: bottleneck(8, 8), lambda: InvertedResidual(8, 8, 1, 4)])
def test_compiled(block):
    model, x = randomized(block()).to(HALF), feature_map(2, 8, 5, 5, dtype=HALF)
    fused = cw.fuse(copy.deepcopy(model))
    with cw.backend("triton"):
        found = step(fused, [x], forward=torch.compile(fused, fullgraph=True, backend="aot_eager"))
        expected = step(cw.fuse(model), [x])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
