"""1×1 layers that apply the norm before them, mostly at sizes far below those where it pays."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.ops import SqueezeExcitation

import convweld as cw
from convweld.ops.prologue import configs
from convweld.ops.prologue.passes import OP
from convweld.runtime.precompile import planning_for
from tests.support import blocks
from tests.support.checks import DEVICE, assert_repeats, on_hopper, ran
from tests.support.regions import cached_schedules
from tests.support.targets import DEVICES, assert_compiles
from tests.support.training import assert_step_conforms, feature_map, noise, randomized, repeatable_step, step

HALF = torch.bfloat16
KERNELS = {("triton", f"prologue_{stage}") for stage in ("forward", "weight_gradient", "data_gradient")}
LAST = {("triton", "prologue_data_gradient")}

pytestmark = on_hopper


def layer(channels=24, filters=8, act=nn.SiLU, gated=False, after=nn.BatchNorm2d):
    gate = [SqueezeExcitation(channels, 6, nn.SiLU)] * gated
    conv = nn.Conv2d(channels, filters, 1, bias=after is nn.Identity)
    return nn.Sequential(nn.BatchNorm2d(channels), act(), *gate, conv, after(filters))


def check(model, x, expected=KERNELS, **options):
    """Weights that 16 bits hold exactly: rounding them would flip activations by chance, here and in stock."""
    calls = assert_step_conforms(randomized(model).to(x.dtype).float(), x, autocast=x.dtype, **options)
    assert ran(calls, "conv") & KERNELS == expected
    return calls


@pytest.mark.parametrize("dtype", [HALF, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("act", "gated"), [(nn.ReLU6, False), (nn.Identity, False), (nn.SiLU, True)])
def test_activations_and_gates(always_prologue, act, gated, dtype):
    model, x = layer(act=act, gated=gated), feature_map(3, 24, 9, 11, dtype=dtype)
    calls = check(model, x, pooled=["0.bias"] * (act is nn.Identity))
    assert ran(calls, "batch_norm") >= {("triton", "prologue_forward"), *LAST}
    assert ran(calls, "squeeze_excite") == (KERNELS - LAST if gated else set())


@pytest.mark.parametrize(
    ("channels", "filters", "gated"), [(136, 40, False), (72, 128, False), (72, 104, True), (72, 24, True)]
)
def test_several_tiles_and_chunks(always_prologue, channels, filters, gated):
    check(layer(channels, filters, gated=gated), feature_map(2, channels, 13, 11, dtype=HALF))


@pytest.mark.parametrize("samples", [1, 7])
def test_a_gates_samples_are_cut_or_shared_out(always_prologue, monkeypatch, samples):
    few = lambda problem: configs.Tile(16, 32, 64, 2, 1)  # noqa: E731
    for stage in "forward", "weight_gradient", "data_gradient":
        monkeypatch.setattr(configs, f"{stage}_tile", few)
    check(layer(gated=True, after=nn.Identity), feature_map(samples, 24, 9, 11, dtype=HALF))


def test_a_head_whose_filters_are_padded(always_prologue):
    check(layer(filters=21, after=nn.Identity), feature_map(3, 24, 9, 11, dtype=HALF))


def test_a_volume(always_prologue):
    model = nn.Sequential(nn.BatchNorm3d(16), nn.SiLU(), nn.Conv3d(16, 8, 1, bias=False), nn.BatchNorm3d(8))
    check(model, feature_map(2, 16, 3, 5, 7, dtype=HALF))


def test_slices_of_a_concatenation_and_gradients_that_add_up(always_prologue):
    model = blocks.dense()
    for block in model[0].values():
        block.relu1, block.relu2 = nn.SiLU(), nn.SiLU()
    check(model, feature_map(3, 8, 7, 9, dtype=HALF))


class Bypassed(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return x + self[1](x)


def test_a_map_that_is_also_added_to_the_output(always_prologue):
    check(Bypassed(nn.BatchNorm2d(16), layer(16, 16, after=nn.Identity)), feature_map(3, 16, 7, 9, dtype=HALF))


def test_moments_by_sample_stay_with_the_usual_forward(always_prologue):
    model, x = layer(after=lambda filters: nn.GroupNorm(2, filters)), feature_map(2, 24, 23, 23, dtype=HALF)
    check(model, x, KERNELS - {("triton", "prologue_forward")})


def test_a_frozen_layer_keeps_its_usual_backward(always_prologue):
    model = layer()
    model[2].requires_grad_(False)
    check(model, feature_map(3, 24, 9, 11, dtype=HALF), {("triton", "prologue_forward")})


class Shared(nn.Sequential):
    def forward(self, x):
        activated = self[1](self[0](x))
        return self[3](self[2](activated)) + activated


@pytest.mark.parametrize(
    "model",
    [
        Shared(*layer(24, 24)),
        layer(act=lambda: nn.PReLU(24)),  # on a lone slope's gradient, stock can be nearly exact by chance
        nn.Sequential(nn.GroupNorm(2, 24), *layer()[1:]),
        layer().eval(),
    ],
    ids=["a second reader", "PReLU", "group norm", "frozen statistics"],
)
def test_what_it_leaves_alone(always_prologue, model):
    check(model, feature_map(3, 24, 9, 11, dtype=HALF), set())


def test_rows_past_the_end_do_not_overflow_float16(always_prologue):
    """Their y reads as zero, which lies 600,000 deviations above this constant map."""
    model, x = layer(16, act=nn.ReLU, after=nn.Identity).to(DEVICE), feature_map(4, 16, 2, 2) * 0 - 2048
    model[0].bias.data.fill_(1.0)
    with cw.backend("triton"), cw.record() as calls:
        found = step(cw.fuse(copy.deepcopy(model)), [x.half()], torch.float16)
    assert ran(calls, "conv") >= KERNELS
    torch.testing.assert_close(
        found["2.weight"], step(model.double(), [x.double()])["2.weight"].float(), rtol=1e-2, atol=1e-2
    )


def test_sizes_that_vary_under_torch_compile(always_prologue):
    """What is kept must not depend on whether sizes are symbols."""
    model = randomized(layer(after=lambda filters: nn.GroupNorm(2, filters)))
    fused = cw.fuse(copy.deepcopy(model))
    compiled, x = torch.compile(fused, backend="aot_eager", dynamic=True), feature_map(2, 24, 23, 25, dtype=HALF)
    with cw.backend("triton"):
        found = step(fused, [x], HALF, forward=compiled)
        schedules = cached_schedules()
        expected = step(cw.fuse(model), [x], HALF)
    assert any(task.op == OP for schedule in schedules for task in schedule.backward)
    torch.testing.assert_close(found["2.weight"], expected["2.weight"], rtol=2e-2, atol=2e-2)


def run_blank(model, *shape):
    x = torch.empty(shape, device="meta", dtype=HALF, memory_format=torch.channels_last, requires_grad=True)
    cw.fuse(model.to("meta", HALF))(x).sum().backward()


@pytest.mark.parametrize(
    ("arch", "channels", "filters", "side", "takes"),
    [
        ("sm_90", 144, 24, 56, True),
        ("sm_90", 144, 24, 7, False),
        ("sm_90", 64, 128, 56, False),
        ("sm_80", 144, 24, 56, False),
    ],
)
def test_only_large_layers_that_do_not_widen_take_it(arch, channels, filters, side, takes):
    with planning_for(DEVICES[arch]), cw.record() as calls:
        run_blank(layer(channels, filters), 256, channels, side, side)
    assert (ran(calls, "conv") >= KERNELS) == takes


def workload():
    """The thinnest tiles and the widest."""
    run_blank(layer(32, 16, nn.ReLU6), 256, 32, 112, 112)
    run_blank(layer(672, 128, gated=True), 256, 672, 14, 14)


@pytest.mark.slow
def test_compiles():
    assert assert_compiles(workload, "sm_90") >= {name for _, name in KERNELS}


def mobile(channels, filters, expansion):
    block = InvertedResidual(channels, filters, 1, expansion)
    for unit in block.conv[:-2]:
        unit[2] = nn.Hardswish()  # where ReLU6 flips, stock too is far off
    return block


def efficient(channels, filters, expansion):
    return MBConv(MBConvConfig(expansion, 3, 1, channels, filters, 1), 0.0, nn.BatchNorm2d)


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("block", [mobile, efficient])
@pytest.mark.parametrize(
    ("channels", "filters", "expansion", "side"),
    [(32, 16, 1, 112), (24, 24, 6, 56), (40, 40, 6, 28), (112, 112, 6, 14)],
)
def test_full_size_and_the_same_bits_ten_times(block, channels, filters, expansion, side):
    model, x = block(channels, filters, expansion), feature_map(128, channels, side, side, dtype=HALF)
    if expansion == 1:  # a last norm would all but cancel a bias's gradient, and stock's error be most of the rest
        last = [name for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)][-1]
        model.set_submodule(last, nn.Identity())
    calls = check(model, x, backend=None)
    assert (("triton", "fold_moments") in ran(calls, "batch_norm")) == (expansion > 1)
    run = repeatable_step(model, [x], HALF)
    assert_repeats(lambda: list(run().values()))


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("gated", [False, True])
def test_more_than_two_billion_elements(gated):
    """A Gram layer and a prologue. Every image is the same, so the last must come out as it does in a small batch."""
    wide = nn.Sequential(
        nn.Conv2d(8, 64, 1, bias=False), nn.BatchNorm2d(64), nn.SiLU(), nn.Conv2d(64, 64, 1, groups=64)
    )
    model = cw.fuse(randomized(nn.Sequential(*wide, *layer(64, 8, gated=gated))).bfloat16())
    image, gradient = (noise((1, 8, 512, 512), seed=seed).bfloat16() for seed in (1, 2))

    def run(batch):
        x = image.expand(batch, -1, -1, -1).contiguous(memory_format=torch.channels_last).requires_grad_()
        with cw.record() as calls:
            out = model(x)
        dx, dw = torch.autograd.grad(out, (x, model[-2].weight), gradient.expand_as(out))
        assert ran(calls, "conv") >= KERNELS | {("triton", "fold_data_gradient")}
        return out[-1].float(), dx[-1].float(), dw.float() / batch

    for large, small in zip(run(129), run(2), strict=True):
        assert (large - small).norm() < 2e-2 * small.norm()
