"""Inputs with known answers, on the norm alone and with its statistics in a convolution's epilogue."""

import copy
import math
import re

import pytest
import torch
from torch import nn

import convweld as cw
from tests.support.checks import DEVICE, backends
from tests.support.training import assert_step_conforms, col, feature_map, randomized


@pytest.fixture(params=["alone", "after a convolution"])
def run(request):
    def run(x, gradient=None, gamma=1.0, act=None, variance=None):
        model = nn.Sequential(nn.BatchNorm2d(1), act or nn.Identity())
        norm = model[0]
        nn.init.constant_(norm.weight, gamma)
        if variance is not None:
            norm.eval().running_var.fill_(variance)
        if request.param != "alone":
            model.insert(0, nn.Conv2d(1, 1, 1, bias=False, dtype=x.dtype))
            nn.init.ones_(model[0].weight)
        with cw.backend("triton"), cw.record() as calls:
            out = cw.fuse(model.to(DEVICE))(x.requires_grad_())
            out.backward(torch.ones_like(out) if gradient is None else gradient)
        assert backends(calls, "batch_norm", "forward") == backends(calls, "batch_norm", "backward") == {"triton"}
        return out.flatten().tolist(), x.grad.flatten().tolist(), norm

    return run


def near(expected):
    return pytest.approx(expected, rel=2e-5, abs=1e-6, nan_ok=True)


def test_data_far_from_zero(run):
    out, _, norm = run(col(9999, 10001, 9999, 10001))
    assert out == near([-1, 1, -1, 1])
    assert (norm.running_mean.item(), norm.running_var.item()) == near((1000, 1.033333))
    assert norm.num_batches_tracked == 1


def test_data_far_from_zero_over_many_programs(run):
    assert run(col(*[9999] * 700, *[10001] * 700))[0] == pytest.approx([-1] * 700 + [1] * 700, abs=1e-3)


def test_a_constant_channel(run):
    out, dx, _ = run(col(*[7.5] * 5))
    assert out == [0] * 5 and dx == near([0] * 5)


def test_float16_whose_squares_overflow(run):
    out, _, norm = run(col(-300, 300, -300, 300, dtype=torch.float16))
    assert out == [-1, 1, -1, 1] and norm.running_var.item() == near(12000.9)


@pytest.mark.parametrize(("gamma", "expected"), [(-2, [2, -2]), (0, [0, 0])])
def test_a_negative_or_zero_gamma(run, gamma, expected):
    out, _, norm = run(col(1, 3), col(0, 1), gamma)
    assert out == near(expected) and norm.weight.grad.item() == near(1)


def test_the_input_gradient(run):
    _, dx, norm = run(col(-3, -3, 3, 3), col(1, 0, 0, 0))
    assert dx == near([1 / 6, -1 / 6, 0, 0]) and norm.weight.grad.item() == near(-1)


def test_the_counters_version_moves(run):
    fresh = nn.BatchNorm2d(1).to(DEVICE)
    assert run(col(1, 3))[2].num_batches_tracked._version == fresh.num_batches_tracked._version + 1


def test_a_momentum_of_one_replaces_statistics_that_were_not_finite():
    model = cw.fuse(nn.Sequential(nn.BatchNorm2d(1, momentum=1.0), nn.ReLU()).to(DEVICE))
    with cw.backend("triton"):
        model(col(1, torch.inf))
        assert not model[0].running_var.isfinite()
        model(col(1, 3))
    assert (model[0].running_mean.item(), model[0].running_var.item()) == (2, 2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("eps", [0.0, -1e-5])
def test_an_eps_that_stock_refuses(eps, training):
    stock, x = nn.Sequential(nn.BatchNorm2d(1, eps), nn.ReLU()).to(DEVICE).train(training), col(1, 3)
    fused = cw.fuse(copy.deepcopy(stock))
    with cw.backend("triton"):
        try:
            expected = stock(x)
        except ValueError as error:
            with pytest.raises(ValueError, match=re.escape(str(error))):
                fused(x)
            assert fused[0].num_batches_tracked == 0
        else:  # some releases take an eps of zero in evaluation
            torch.testing.assert_close(fused(x), expected)


def test_relu_keeps_nan(run):
    assert run(col(math.nan, -1, 2), act=nn.ReLU(), variance=1)[0] == near([math.nan, 0, 2])


def test_an_infinite_gradient_reaches_the_parameters(run):
    norm = run(col(1, 3, 2), col(0, math.inf, 0), act=nn.ReLU())[2]
    assert not norm.weight.grad.isfinite() and not norm.bias.grad.isfinite()


def test_frozen_statistics(run):
    _, dx, norm = run(col(1, 3), gamma=3, variance=4)
    assert [*dx, norm.weight.grad.item(), norm.bias.grad.item()] == near([1.5, 1.5, 2, 2])
    assert [buffer.item() for buffer in norm.buffers()] == [0, 4, 0]


@pytest.mark.parametrize(
    "shape",
    [
        (2, 33, 20, 19),
        (3, 300, 3, 2),
        pytest.param((2, 33, 96, 96), marks=pytest.mark.gpu),
        pytest.param((4, 65536, 2, 1), marks=pytest.mark.gpu),
        pytest.param((70001, 3, 1, 1), marks=pytest.mark.gpu),
    ],
)
def test_awkward_shapes(shape):
    model = randomized(nn.Sequential(nn.BatchNorm2d(shape[1]), nn.SiLU()))
    assert backends(assert_step_conforms(model, feature_map(*shape)), "batch_norm") == {"triton"}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 2, 0), ((3, 2), (3, 2), (1, 0))])
@pytest.mark.parametrize("act", [nn.ReLU, nn.SiLU])
def test_max_pool(window, training, act):
    model = randomized(nn.Sequential(nn.BatchNorm2d(20), act(), nn.MaxPool2d(*window))).train(training)
    model[0].weight.data[::3] *= -1
    model[0].weight.data[1] = 0  # every tap ties, and the first wins
    calls = assert_step_conforms(model, feature_map(3, 20, 9, 8))
    assert [call.kernel for call in calls] == ["norm_pool", "norm_pool_input_gradient"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_max_pool_passes_on_what_is_not_finite(value):
    model, x = randomized(nn.Sequential(nn.BatchNorm2d(2), nn.MaxPool2d(3, 2, 1))).eval(), feature_map(1, 2, 8, 8)
    model[0].weight.data[1] *= -1
    x[:, :, :2, :2] = x[:, :, 5, 4] = value
    with torch.no_grad(), cw.backend("triton"):
        expected = model(x)
        torch.testing.assert_close(cw.fuse(model)(x), expected, equal_nan=True)
