"""Group, instance and layer norm: the inputs that batch norm's tests hold."""

import copy
import math

import pytest
import torch
from torch import nn
from torchvision.models.convnext import LayerNorm2d

import convweld as cw
from tests.ops.norm.test_any_data import Data, data
from tests.support.checks import DEVICE, FLOATS, assert_conforms, assert_repeats, backends, errors, ran
from tests.support.properties import for_each
from tests.support.training import assert_step_conforms, feature_map, noise, randomized, repeatable_step

HALF = torch.bfloat16
NORMS = {
    "group": lambda channels: nn.GroupNorm(max(channels // 4, 1), channels),
    "instance": lambda channels: nn.InstanceNorm2d(channels, affine=True),
    "layer": LayerNorm2d,
}


def op_of(kind):
    return "layer_norm" if kind == "layer" else "group_norm"


def build(kind, channels, *after):
    """A convolution that nothing calls gives the model an entry."""
    model = nn.Sequential(NORMS[kind](channels), *after)
    return model if kind != "layer" else _WithEntry(model)


class _WithEntry(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.unused = layers, nn.Conv2d(1, 1, 1).requires_grad_(False)

    def forward(self, x):
        return self.layers(x)


@pytest.fixture(params=NORMS)
def run(request):
    """On one set of values that share a mean, beside a sample that must not leak into it."""
    kind = request.param

    def run(values, gradient=None, gamma=1.0, dtype=torch.float32):
        count = len(values)
        shape = {"group": (2, 2, count // 2, 1), "instance": (2, 1, count, 1), "layer": (2, count, 1, 1)}[kind]
        model = build(kind, shape[1]).to(DEVICE, dtype)
        weight = next(model.parameters())
        nn.init.constant_(weight, gamma)
        x, upstream = (torch.tensor([[5.0, -2.0] * (count // 2), each]) for each in (values, gradient or [0] * count))
        upstream[0] = 0
        x = x.to(DEVICE, dtype).view(shape).requires_grad_()
        with cw.backend("triton"), cw.record() as calls:
            out = cw.fuse(model)(x)
            out.backward(upstream.to(out).view(shape))
        assert backends(calls, op_of(kind), "forward") == backends(calls, op_of(kind), "backward") == {"triton"}
        assert out[0].isfinite().all() and not x.grad[0].any()
        return out[1].flatten().tolist(), x.grad[1].flatten().tolist(), weight.grad.sum().item()

    return run


def near(expected):
    return pytest.approx(expected, rel=2e-5, abs=1e-6, nan_ok=True)


def test_data_far_from_zero(run):
    assert run([9999, 10001, 9999, 10001])[0] == near([-1, 1, -1, 1])
    assert run([9999] * 700 + [10001] * 700)[0] == pytest.approx([-1] * 700 + [1] * 700, abs=1e-3)


def test_constant_values(run):
    out, dx, _ = run([7.3] * 6, [1] * 6)
    assert out == [0] * 6 and dx == pytest.approx([0] * 6, abs=1e-4)


def test_float16_whose_squares_overflow(run):
    assert run([-300, 300, -300, 300], dtype=torch.float16)[0] == [-1, 1, -1, 1]


@pytest.mark.parametrize("gamma", [-2, 0])
def test_a_negative_or_zero_gamma(run, gamma):
    out, _, at_weight = run([1, 1, 3, 3], [0, 0, 1, 0], gamma)
    assert out == near([-gamma, -gamma, gamma, gamma]) and at_weight == near(1)


def test_the_input_gradient(run):
    _, dx, at_weight = run([-3, -3, 3, 3], [1, 0, 0, 0])
    assert dx == near([1 / 6, -1 / 6, 0, 0]) and at_weight == near(-1)


def test_nan_stays_in_its_sample_and_an_infinite_gradient_reaches_the_weight(run):
    assert run([1, math.nan, 3, 4])[0] == near([math.nan] * 4)
    assert not math.isfinite(run([1, 3, 2, 5], [0, math.inf, 0, 0])[2])


def test_nan_stays_in_its_group():
    model, x = randomized(nn.Sequential(nn.GroupNorm(5, 15), nn.ReLU())), feature_map(2, 15, 3, 3)
    x[1, 4, 1, 1] = torch.nan
    with cw.backend("triton"):
        torch.testing.assert_close(cw.fuse(copy.deepcopy(model))(x), model(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [FLOATS[0], *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in FLOATS[1:])])
@pytest.mark.parametrize("kind", NORMS)
def test_any_offset_scale_outlier_and_constant_channel(kind, dtype):
    stock, compared = randomized(build(kind, 16)).to(dtype), set()
    fused, exact = cw.fuse(copy.deepcopy(stock)), copy.deepcopy(stock).double()

    def step(model, x, gradient):
        out = model(x := x.detach().requires_grad_())
        trained = [x, *(each for each in model.parameters() if each.requires_grad)]
        return out, *torch.autograd.grad(out, trained, gradient.to(out.dtype))

    def check(data):
        x = data.images((3, 16, 20, 20), dtype)
        gradient = ((exact(x.double()).detach() + noise(x.shape, seed=2)) * data.gradient).to(dtype)
        with cw.backend("triton"), cw.record() as calls:
            ours = step(fused, x, gradient)
        assert backends(calls, op_of(kind)) == {"triton"}
        sides = ours, step(stock, x, gradient), step(exact, x.double(), gradient)
        for name, found, usual, expected in zip(("out", "dx", "weight", "bias"), *sides, strict=True):
            if usual.isfinite().all() and expected.any() and max(errors(usual, expected)) < 0.3:
                assert_conforms(found, usual, expected, name, dtype)
                compared.add(name)

    check(Data(outlier=500.0, place="first pixel"))
    for_each(data, check, examples=12 if DEVICE == "cuda" else 2, share=1 / 15)
    assert len(compared) == 4


@pytest.mark.parametrize(
    ("groups", "shape"),
    [
        (3, (2, 30, 9, 7)),
        (1, (3, 33, 20, 19)),
        (75, (2, 300, 3, 2)),
        (2, (2, 6, 37)),
        (4, (1, 8, 3, 5, 4)),
        pytest.param(32, (2, 320, 33, 31), marks=pytest.mark.gpu),
        pytest.param(1, (2, 8192, 3, 3), marks=pytest.mark.gpu),
        pytest.param(2, (70001, 8, 2, 1), marks=pytest.mark.gpu),
    ],
)
def test_any_groups_on_awkward_shapes(groups, shape):
    model = randomized(nn.Sequential(nn.GroupNorm(groups, shape[1]), nn.SiLU()))
    assert backends(assert_step_conforms(model, feature_map(*shape)), "group_norm") == {"triton"}


@pytest.mark.parametrize("channels", [3, 96, 300, pytest.param(8192, marks=pytest.mark.gpu)])
def test_a_layer_norm_of_any_width(channels):
    calls = assert_step_conforms(randomized(build("layer", channels, nn.GELU())), feature_map(2, channels, 5, 3))
    assert backends(calls, "layer_norm") == {"triton"}


@pytest.mark.parametrize("kind", NORMS)
def test_a_strided_input(kind):
    x = noise((2, 9, 8, 11))[:, 1:, ::2, 1:-2].transpose(2, 3)
    assert backends(assert_step_conforms(randomized(build(kind, 8)), x), op_of(kind)) == {"triton"}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("affine", "tracks", "momentum"), [(False, False, 0.1), (True, True, 0.3), (False, True, None)]
)
def test_an_instance_norms_options(affine, tracks, momentum, training):
    norm = nn.InstanceNorm3d(8, affine=affine, track_running_stats=tracks, momentum=momentum)
    model = randomized(nn.Sequential(nn.Conv3d(8, 8, 1), norm, nn.LeakyReLU(inplace=True))).train(training)
    calls = assert_step_conforms(model, feature_map(3, 8, 3, 4, 5), pooled=["0.bias"])
    assert backends(calls, "group_norm") == {"triton"} and not backends(calls, "batch_norm")


@pytest.mark.parametrize(
    ("norm", "shape", "dtype"),
    [
        (nn.GroupNorm(2, 8), (2, 6, 3, 3), torch.float32),
        (nn.GroupNorm(4, 8, affine=False), (2, 6, 3, 3), torch.float32),
        (nn.GroupNorm(2, 8).double(), (2, 8, 3, 3), torch.float32),
        (nn.GroupNorm(8, 8), (1, 8, 1, 1), torch.float32),
        (nn.InstanceNorm2d(8), (2, 8, 1, 1), torch.float32),
        (nn.InstanceNorm2d(8, affine=True), (2, 6, 3, 3), torch.float32),
        (nn.InstanceNorm3d(8), (8, 3, 3), torch.float32),
        (nn.BatchNorm3d(8), (2, 8, 3, 3), torch.float32),
        (nn.BatchNorm1d(8), (1, 8, 1), torch.float32),
    ],
)
def test_what_stock_refuses_is_refused(norm, shape, dtype):
    stock, x = nn.Sequential(norm, nn.ReLU()).to(DEVICE), noise(shape).to(dtype)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        stock(x)
    with cw.backend("triton"), pytest.raises(expected.type):
        cw.fuse(copy.deepcopy(stock))(x)


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("group", (1, 128, 1024, 1024)),
        ("group", (16, 320, 64, 64)),
        ("instance", (8, 32, 512, 512)),
        ("layer", (256, 96, 56, 56)),
        ("layer", (256, 768, 7, 7)),
    ],
)
def test_full_size_and_the_same_bits_ten_times(kind, shape):
    model, x = randomized(build(kind, shape[1], nn.SiLU())), feature_map(*shape, dtype=HALF)
    assert backends(assert_step_conforms(model, x, autocast=HALF), op_of(kind)) == {"triton"}
    run = repeatable_step(model, [x], HALF)
    assert_repeats(lambda: list(run().values()), times=12)


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("kind", NORMS)
def test_more_than_two_billion_elements(kind):
    """Every image is the same, so the last one must come out as the first does, and as stock's one image does."""
    stock = randomized(build(kind, 64, nn.SiLU())).to(HALF)
    image, gradient = (feature_map(1, 64, 512, 512, dtype=HALF) for _ in range(2))

    def run(model, batch):
        x = image.expand(batch, -1, -1, -1).contiguous(memory_format=torch.channels_last).requires_grad_()
        out = model(x)
        dx, dw = torch.autograd.grad(out, (x, next(model.parameters())), gradient.expand_as(out))
        assert torch.equal(out[0], out[-1]) and torch.equal(dx[0], dx[-1])
        return out[-1].float(), dx[-1].float(), dw.float() / batch

    with cw.record() as calls:
        found = run(cw.fuse(copy.deepcopy(stock)), 129)
    assert backends(calls, op_of(kind)) == {"triton"}
    for large, small in zip(found, run(stock, 1), strict=True):
        assert (large - small).norm() < 1e-2 * small.norm()


@pytest.mark.parametrize(
    ("taps", "channels", "kernel", "shape"),
    [
        (1, 16, "pointwise_forward", (3, 23, 23)),
        (3, 16, "conv_forward", (3, 23, 23)),
        (3, 3, "conv_forward", (2, 23, 23)),
        pytest.param(1, 64, "pointwise_forward", (64, 57, 55), marks=pytest.mark.gpu),
        pytest.param(3, 64, "conv_forward", (64, 57, 55), marks=pytest.mark.gpu),
        pytest.param(7, 3, "conv_forward", (32, 111, 113), marks=pytest.mark.gpu),
    ],
)
def test_a_convolution_takes_each_samples_moments(monkeypatch, taps, channels, kernel, shape):
    monkeypatch.setattr("convweld.graph.tasks.moments._take", None)
    filters, (batch, *sides) = 64 if shape[0] > 3 else 16, shape
    model = randomized(nn.Sequential(nn.Conv2d(channels, filters, taps, padding=taps // 2), nn.GroupNorm(4, filters)))
    x = feature_map(batch, channels, *sides) * (1 + noise((batch, 1, 1, 1)).abs())
    assert ("triton", kernel) in ran(assert_step_conforms(model, x, autocast=HALF), "conv")
    if DEVICE == "cuda":
        run = repeatable_step(model, [x], HALF)
        with cw.backend("triton"):
            assert_repeats(lambda: list(run().values()))


@pytest.mark.parametrize(
    ("window", "shape"), [(nn.MaxPool2d(3, 2, 1), (3, 20, 9, 8)), (nn.MaxPool3d(2), (2, 8, 4, 6, 5))]
)
def test_a_max_pool_joins_the_norm(window, shape):
    model = randomized(nn.Sequential(nn.GroupNorm(2, shape[1]), nn.ReLU(), window))
    model[0].weight.data[::3] *= -1
    calls = assert_step_conforms(model, feature_map(*shape))
    assert [call.kernel for call in calls] == ["norm_pool", "norm_pool_input_gradient"]
