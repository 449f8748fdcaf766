"""Layers that enlarge their map run on the small one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convweld as cw
from convweld.graph.rewrites import phases
from tests.support.checks import DEVICE, assert_repeats, backends, ran
from tests.support.regions import cached_schedules
from tests.support.training import assert_step_conforms, feature_map, randomized, repeatable_step, step

HALF = torch.bfloat16
pytestmark = pytest.mark.usefixtures("no_cached_plans")


def layers_in_phases():
    return sum(task.op == "phases" for schedule in cached_schedules() for task in schedule.forward)


class Decoder(nn.Module):
    """`enlarge` lies between two layers. `tail` gets its output, and a map of that size with the same channels."""

    def __init__(self, enlarge, tail=lambda self, y, z: y, axes=2, filters=8):
        super().__init__()
        conv, norm = getattr(nn, f"Conv{axes}d"), getattr(nn, f"BatchNorm{axes}d")
        self.first, self.enlarge, self.tail = nn.Sequential(conv(8, 8, 1, bias=False), norm(8)), enlarge, tail
        self.norm, self.last, self.joined = norm(filters), conv(filters, 8, 1), conv(2 * filters, filters, 1)

    def forward(self, x, z):
        return self.last(self.tail(self, self.enlarge(self.first(x).tanh()), z))


TAILS = {
    "nothing": lambda self, y, z: y,
    "relu": lambda self, y, z: F.relu(y),
    "silu": lambda self, y, z: F.silu(y),
    "add": lambda self, y, z: y + z,
    "add and relu": lambda self, y, z: F.relu(y + z),
    "frozen norm": lambda self, y, z: F.silu(self.norm(y)),
    "concatenation": lambda self, y, z: self.joined(torch.cat([z, y], 1)),
    "two readers": lambda self, y, z: F.relu(y) + y,
}


def decoder(*arguments, **options):
    model = randomized(Decoder(*arguments, **options))
    model.norm.eval()
    return model


def inputs_for(model, *sides, batch=2):
    x = feature_map(batch, 8, *sides)
    return x, feature_map(*model.enlarge(x).shape)


def assert_in_phases(model, *sides, **options):
    calls = assert_step_conforms(model, *inputs_for(model, *sides), **options)
    assert layers_in_phases() == 1 and ran(calls, "bias", "forward") == {("triton", "bias_apply")}
    assert not backends(calls, "upsample")


def upsampling(filters=8, **options):
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, filters, 3, **{"padding": 1} | options))


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(
    "enlarge", [lambda: nn.ConvTranspose2d(8, 8, 2, 2), upsampling], ids=["transposed", "upsampled"]
)
def test_each_kind_of_tail(always_in_phases, enlarge, tail):
    assert_in_phases(decoder(enlarge(), TAILS[tail]), 3, 4)


@pytest.mark.parametrize("differentiate", [True, False])
@pytest.mark.parametrize(("factors", "filters"), [((4,), 8), ((3, 1), 5), ((1, 2, 2), 8), ((2, 2, 3), 3), ((2, 1), 1)])
def test_a_transposed_convolution_of_any_rank(factors, filters, differentiate):
    layer = getattr(nn, f"ConvTranspose{len(factors)}d")(8, filters, factors, factors, bias=filters != 8)
    model = decoder(layer, TAILS["silu"], len(factors), filters)
    assert_in_phases(model, *(2, 3, 5)[-len(factors) :], differentiate=differentiate)


@pytest.mark.parametrize(
    "options", [{"kernel_size": 3}, {"padding": 1}, {"output_padding": 1}, {"dilation": 2}, {"groups": 2}], ids=str
)
def test_other_transposed_convolutions_stay_with_the_vendor(options):
    model = decoder(nn.ConvTranspose2d(8, 8, **{"kernel_size": 2, "stride": 2} | options))
    assert_step_conforms(model, *inputs_for(model, 3, 4))
    assert layers_in_phases() == 0
    assert "a transposed convolution stays with the vendor" in str(cw.explain(model, *inputs_for(model, 3, 4)))


class ToSize(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.interpolate(x, [2 * side for side in x.shape[2:]], mode="nearest-exact"))


def test_upsampling_to_a_size_that_varies(always_in_phases):
    stock = decoder(ToSize(8, 8, 3, padding="same"))
    fused = cw.fuse(copy.deepcopy(stock))
    for sides in (1, 1), (3, 2), (5, 4):
        inputs = inputs_for(stock, *sides)
        with cw.backend("triton"), cw.record() as calls:
            found = step(fused, inputs)
        torch.testing.assert_close(found, step(stock, inputs), rtol=1e-3, atol=1e-3)
        assert not backends(calls, "upsample")
    assert layers_in_phases() >= 3  # a GPU also plans for sizes that may come


@pytest.mark.parametrize(
    "enlarge",
    [
        lambda: upsampling(padding=0),
        lambda: upsampling(padding=2, dilation=2),
        lambda: upsampling(stride=2),
        lambda: nn.Sequential(nn.Upsample(scale_factor=2.2), nn.Conv2d(8, 8, 3, padding=1)),  # 3 becomes 6, unevenly
        lambda: nn.Sequential(nn.Upsample(size=(6, 9)), nn.Conv2d(8, 8, 3, padding=1)),
        lambda: nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(8, 8, 3, padding=1)),
    ],
)
def test_other_upsampled_maps_are_stored(always_in_phases, enlarge):
    model = decoder(enlarge())
    calls = assert_step_conforms(model, *inputs_for(model, 3, 4))
    assert layers_in_phases() == 0 and backends(calls, "upsample")


@pytest.mark.parametrize("trained", ["enlarge.1.weight", "enlarge.1.bias", "first.0.weight"])
def test_a_norm_that_trains_and_layers_that_do_not(always_in_phases, trained):
    model = randomized(Decoder(upsampling(bias="bias" in trained), TAILS["frozen norm"])).requires_grad_(False)
    model.get_parameter(trained).requires_grad_()
    model.norm.train("bias" not in trained)
    assert_in_phases(model, 3, 4, autocast=HALF, pooled=[trained] * ("bias" in trained))


@pytest.mark.parametrize(
    "enlarge", [lambda: nn.ConvTranspose2d(8, 8, 2, 2), upsampling], ids=["transposed", "upsampled"]
)
def test_under_torch_compile_and_for_a_second_derivative(always_in_phases, enlarge):
    stock = decoder(enlarge(), TAILS["frozen norm"])
    inputs, fused, found = inputs_for(stock, 3, 4), cw.fuse(copy.deepcopy(stock)), []
    with cw.backend("triton"):
        compiled = step(fused, inputs, forward=torch.compile(fused, backend="aot_eager", dynamic=True))
    torch.testing.assert_close(compiled, step(stock, inputs), rtol=1e-3, atol=1e-3)
    assert layers_in_phases() == 1
    for model in fused, stock:
        with cw.backend("triton"):
            (slope,) = torch.autograd.grad(model(*inputs).square().sum(), model.first[0].weight, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [*model.enlarge.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("shape", "filters", "dtype", "pays"),
    [
        ((8, 512, 32, 32), 512, HALF, True),
        ((8, 512, 32, 32), 512, torch.float32, False),
        ((1, 256, 32, 32), 256, HALF, False),
        ((4096, 512, 4, 4), 512, HALF, False),
    ],
)
def test_only_large_layers_read_through_upsampling(shape, filters, dtype, pays):
    assert phases.pays(shape, filters, dtype) == pays


def test_explain_counts_a_transposed_convolution_as_fused():
    model = decoder(nn.ConvTranspose2d(8, 8, 2, 2))
    report = cw.explain(model, *inputs_for(model, 3, 4))
    assert report.fused_layers["ConvTranspose2d"] == 1 and "enlarge: transposed conv" in report.details()


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [2, 3])
def test_full_size_is_right_and_repeats(axes):
    up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(256, 128, 3, padding=1))
    conv, enlarge = (nn.Conv2d, up) if axes == 2 else (nn.Conv3d, nn.ConvTranspose3d(256, 128, 2, 2))
    model = nn.Sequential(conv(16, 256, 1), nn.Tanh(), enlarge, nn.SiLU(), conv(128, 16, 1), conv(16, 16, 1))
    x = feature_map(8, 16, *((64, 64) if axes == 2 else (8, 24, 20)))
    assert_step_conforms(model.to(DEVICE), x, backend=None, autocast=HALF, pooled=("4.bias", "5.bias"))
    assert layers_in_phases() == 1
    run = repeatable_step(model, [x], HALF)
    with cw.backend("triton"):
        assert_repeats(lambda: run().values())
