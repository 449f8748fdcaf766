"""Layers whose 1×1 convolution is folded into the norm, at sizes far below those where it pays."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck

import convweld as cw
from convweld.runtime.precompile import planning_for
from tests.support.checks import assert_conforms, on_hopper, ran
from tests.support.targets import DEVICES
from tests.support.training import assert_step_conforms, feature_map, noise, randomized, step

HALVES = [torch.bfloat16, torch.float16]


def check(model, *inputs, **options):
    """Weights that 16 bits hold exactly: rounding them would flip activations by chance, here and in stock."""
    model = randomized(model).to(inputs[0].dtype).float()
    calls = assert_step_conforms(model, *inputs, autocast=inputs[0].dtype, **options)
    assert {("triton", "fold_weight_gradient"), ("triton", "fold_data_gradient")} <= ran(calls, "conv")
    return calls


@pytest.mark.parametrize("dtype", [HALVES[0], pytest.param(HALVES[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("variant", "act"), [("plain", "relu6"), ("add", "relu"), ("shortcut", "leaky_relu"), ("add", None)]
)
def test_units(always_gram, variant, act, training, dtype):
    unit = cw.nn.ResNetUnit(24, 72, 1, act=act, fuse_add=variant == "add", has_shortcut=variant == "shortcut")
    others = {"plain": [], "add": [72], "shortcut": [24]}[variant]
    calls = check(unit.train(training), *(feature_map(3, channels, 7, 9, dtype=dtype) for channels in [24, *others]))
    assert ("triton", "fold_moments" if training else "pointwise_normalized") in ran(calls, "batch_norm")


@on_hopper
@pytest.mark.parametrize("dtype", [HALVES[0], pytest.param(HALVES[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("act", "channels", "filters", "training"),
    [("silu", 40, 136, True), ("hardswish", 8, 24, True), ("gelu", 8, 24, False)],
)
def test_an_activation_whose_input_is_made_again(always_gram, act, channels, filters, training, dtype):
    unit = cw.nn.ResNetUnit(channels, filters, 1, act=act).train(training)
    calls = check(unit, feature_map(3, channels, 13, 11, dtype=dtype))
    assert ran(calls, "batch_norm") >= {("triton", "fold_weight_gradient")}


def test_a_smooth_activation_after_an_add_keeps_the_output(always_gram):
    unit = randomized(cw.nn.ResNetUnit(8, 24, 1, act="silu", fuse_add=True))
    maps = (feature_map(3, channels, 5, 5, dtype=HALVES[0]) for channels in (8, 24))
    assert ("triton", "norm_apply") in ran(assert_step_conforms(unit, *maps, autocast=HALVES[0]), "batch_norm")


@pytest.mark.parametrize(("channels", "filters", "side"), [(5, 19, 6), (16, 32, 30), (136, 160, 6)])
def test_sizes(always_gram, channels, filters, side):
    check(cw.nn.ResNetUnit(channels, filters, 1, act=None), feature_map(3, channels, side, side, dtype=torch.bfloat16))


@pytest.mark.parametrize("training", [True, False])
def test_a_convolutions_bias(always_gram, training):
    model = nn.Sequential(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32, affine=training)).train(training)
    check(model, feature_map(3, 8, 6, 6, dtype=torch.bfloat16), pooled=["0.bias"] * training)


@pytest.mark.parametrize("block", [lambda: Bottleneck(32, 8), lambda: InvertedResidual(8, 8, 1, 4)])
def test_blocks(always_gram, block):
    model = block()
    check(model, feature_map(4, next(model.parameters()).shape[1], 9, 9, dtype=torch.float16))


def test_rounding_does_not_add_up_in_the_layer_before(always_gram):
    """A gradient that follows the output is mostly projected away, and what rounding leaves of it sums over pixels."""
    model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 32, 1, bias=False), nn.BatchNorm2d(32))
    model, x = randomized(model), feature_map(8, 8, 32, 32, dtype=torch.bfloat16)

    def gamma_gradient(model, x, autocast):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            out = model(x)
        return torch.autograd.grad(out, model[0].weight, 4 * out.detach() + noise(out.shape, seed=3).to(out.dtype))[0]

    with cw.backend("triton"), cw.record() as calls:
        found = gamma_gradient(cw.fuse(copy.deepcopy(model)), x, True)
    assert ("triton", "fold_data_gradient") in ran(calls, "conv")
    assert_conforms(
        found, gamma_gradient(model, x, True), gamma_gradient(model.double(), x.double(), False), "γ", x.dtype
    )


def test_inputs_far_from_zero(always_gram):
    """Stock rounds the convolution's output to bfloat16 and loses most of it, so the bound here is one rounding."""
    unit = randomized(cw.nn.ResNetUnit(16, 32, 1, act=None))
    unit.conv.weight.data = unit.conv.weight.data.bfloat16().float()
    x = (feature_map(4, 16, 12, 12) * 4 + 1000).bfloat16()
    exact = step(copy.deepcopy(unit).double(), [x.double()])
    with cw.backend("triton"), cw.record() as calls:
        found = step(unit, [x], torch.bfloat16)
    assert ("triton", "fold_moments") in ran(calls, "batch_norm")
    for name in ("output", "input 0", "conv.weight", "bn.weight", "bn.running_var"):
        assert_conforms(found[name], exact[name].to(found[name].dtype), exact[name], name, torch.bfloat16)


@pytest.mark.parametrize(
    ("batch", "channels", "side", "folds"), [(256, 64, 56, True), (256, 512, 7, False), (2, 64, 56, False)]
)
def test_only_large_widening_layers_fold(batch, channels, side, folds):
    unit = cw.nn.ResNetUnit(channels, 4 * channels, 1).to("meta", torch.bfloat16)
    with planning_for(DEVICES["sm_90"]), cw.record() as calls:
        unit(torch.empty(batch, channels, side, side, device="meta", dtype=torch.bfloat16))
    assert (calls[1].kernel == "fold_moments") == folds
