"""What fuses around group, instance and layer norms, and in one and three dimensions."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.models.resnet import Bottleneck
from torchvision.models.video.resnet import BasicBlock, Conv3DSimple

import convweld as cw
from convweld.graph.region import Region
from tests.support.checks import DEVICE, backends
from tests.support.training import assert_step_conforms, feature_map, noise, randomized, step

HALF = torch.bfloat16
CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
SIDES = {1: (23,), 2: (6, 5), 3: (3, 4, 5)}


@pytest.fixture
def regions(monkeypatch):
    """The primitives of each region that runs."""
    seen, call = [], Region.__call__
    monkeypatch.setattr(
        Region, "__call__", lambda self, *a: seen.append([n.op for n in self.graph.nodes]) or call(self, *a)
    )
    return seen


def assert_ours(calls, *ops):
    for op in ops:
        assert backends(calls, op, "forward") == backends(calls, op, "backward") == {"triton"}, op


class Diffusion(nn.Module):
    """Norm, activation and convolution twice, with a time step's embedding between."""

    def __init__(self, axes=2, modulates=False, divisor=1.0):
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(2, 8), nn.GroupNorm(2, 8)
        self.conv1, self.conv2 = CONVS[axes](8, 8, 3, padding=1), CONVS[axes](8, 8, 1)
        self.project, self.modulates, self.divisor = nn.Linear(4, 16 if modulates else 8), modulates, divisor

    def forward(self, x, time):
        h = self.conv1(F.silu(self.norm1(x)))
        embedding = self.project(time)[(..., *[None] * (x.dim() - 2))]
        if self.modulates:
            scale, shift = embedding.chunk(2, 1)
            h = self.norm2(h) * (1 + scale) + shift
        else:
            h = self.norm2(h + embedding)
        return (x + self.conv2(F.silu(h))) / self.divisor


@pytest.mark.parametrize(
    ("axes", "modulates", "divisor", "autocast"),
    [(2, False, 1.0, None), (2, True, 2**0.5, None), (1, True, 1.0, HALF), (3, False, 2.0, HALF)],
)
def test_a_diffusion_block_is_one_region(regions, axes, modulates, divisor, autocast):
    model, x = randomized(Diffusion(axes, modulates, divisor)), feature_map(3, 8, *SIDES[axes], channels_last=False)
    calls = assert_step_conforms(model, x, noise((3, 4)), autocast=autocast, pooled=["conv1.bias", "conv2.bias"])
    assert_ours(calls, "group_norm", "bias")
    (region,) = regions
    assert (region.count("add"), region.count("multiply")) == (2, modulates)
    assert region.count("activation") == 2 + (divisor != 1)


class InFloat32(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


def test_casts_around_a_group_norm_join_it(regions):
    model = randomized(
        nn.Sequential(nn.Conv2d(8, 8, 1).to(HALF), InFloat32(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1).to(HALF))
    )
    x = feature_map(2, 8, 5, 5, dtype=HALF)
    with cw.backend("triton"), cw.record() as calls:
        ours = step(cw.fuse(copy.deepcopy(model)), [x])
    torch.testing.assert_close(ours, step(model, [x]), rtol=0.05, atol=0.1)
    assert_ours(calls, "group_norm")
    assert regions == [["conv", "norm", "activation", "conv"]]


def test_a_residual_block_with_group_norms_takes_its_shortcut_along(regions):
    def norm(channels):
        return nn.GroupNorm(4, channels)

    model = randomized(
        Bottleneck(16, 8, 2, nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), norm(32)), norm_layer=norm)
    )
    assert_ours(assert_step_conforms(model, feature_map(3, 16, 6, 7)), "group_norm", "conv")
    assert len(regions) == 1


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.weight = nn.Conv2d(8, 8, 1, bias=False), nn.Parameter(torch.rand(8) + 0.5)
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        x = F.batch_norm(self.conv(x), self.mean, self.variance, self.weight, training=True).tanh()
        return F.instance_norm(F.group_norm(x, 2, weight=self.weight).tanh(), eps=1e-3)


def test_norms_called_as_functions(regions):
    assert_ours(assert_step_conforms(Functional().to(DEVICE), feature_map(3, 8, 5, 4)), "batch_norm", "group_norm")
    assert len(regions) == 1


class UNet(nn.Module):
    def __init__(self, axes, norm, transposed):
        super().__init__()

        def layer(channels, taps):
            dropout = getattr(nn, f"Dropout{axes}d")(1e-9)
            return nn.Sequential(
                CONVS[axes](channels, 8, taps, padding=taps // 2, bias=False), norm(8), nn.SiLU(), dropout
            )

        self.top, self.bottom, self.last, self.head = layer(1, 3), layer(8, 3), layer(16, 3), CONVS[axes](8, 3, 1)
        self.pool = getattr(nn, f"MaxPool{axes}d")(2)
        self.up = nn.Upsample(scale_factor=2, mode="linear" if axes == 1 else "trilinear")
        if transposed:
            self.up = getattr(nn, f"ConvTranspose{axes}d")(8, 8, 2, 2)

    def forward(self, x):
        skip = self.top(x)
        return self.head(self.last(torch.cat([self.up(self.bottom(self.pool(skip))), skip], 1)))


@pytest.mark.parametrize(
    ("axes", "norm", "transposed"),
    [
        (1, nn.BatchNorm1d, False),
        (1, nn.InstanceNorm1d, True),
        (3, nn.BatchNorm3d, True),
        (3, nn.InstanceNorm3d, False),
    ],
)
def test_a_unet_in_one_and_three_dimensions(regions, axes, norm, transposed):
    model, shape = randomized(UNet(axes, norm, transposed)), (2, 1, *{1: (24,), 3: (4, 6, 4)}[axes])
    calls = assert_step_conforms(model, feature_map(*shape, channels_last=False))
    assert_ours(calls, "batch_norm" if "Batch" in norm.__name__ else "group_norm", "pool", "bias")
    assert len(regions) == 1 and backends(calls, "upsample") == (set() if transposed else {"triton"})
    assert "triton" in backends(calls, "conv", "forward") & backends(calls, "conv", "backward")


@pytest.mark.parametrize("training", [True, False])
def test_a_video_block(regions, training):
    shortcut = nn.Sequential(nn.Conv3d(8, 16, 1, 2, bias=False), nn.BatchNorm3d(16))
    pools = (
        nn.Conv3d(16, 8, (1, 2, 2), padding="same"),
        nn.BatchNorm3d(8),
        nn.MaxPool3d((1, 2, 2)),
        nn.AdaptiveAvgPool3d(1),
    )
    model = randomized(nn.Sequential(BasicBlock(8, 16, Conv3DSimple, 2, shortcut), *pools)).train(training)
    calls = assert_step_conforms(
        model, feature_map(3, 8, 4, 8, 8), differentiate=training, pooled=["1.bias"] * training
    )
    assert backends(calls, "batch_norm") == backends(calls, "pool") == {"triton"} and len(regions) == 1
    assert cw.explain(model, feature_map(3, 8, 4, 8, 8)).norms == 0


def test_a_batch_norm_of_vectors():
    model = randomized(nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()))
    assert_ours(assert_step_conforms(model, noise((16, 4))), "batch_norm")


def from_transformers():
    models = pytest.importorskip("transformers.models.convnext.modeling_convnext")
    return models.ConvNextLayer(models.ConvNextConfig(layer_scale_init_value=0.5), 8, drop_path=0.3)


@pytest.mark.parametrize(
    ("build", "autocast"),
    [
        (lambda: CNBlock(8, 0.5, 0.3), None),
        (lambda: timm.models.convnext.ConvNeXtBlock(8, ls_init_value=0.5), HALF),
        (lambda: timm.models.convnext.ConvNeXtBlock(8, ls_init_value=0.5, conv_mlp=True), None),
        (from_transformers, None),
    ],
    ids=["torchvision", "timm", "timm with convolutions", "transformers"],
)
def test_a_convnext_block_is_one_region(regions, build, autocast):
    model, x = randomized(build()), feature_map(4, 8, 5, 6)
    exact = copy.deepcopy(model).eval()  # float64 would draw other paths to drop
    calls = assert_step_conforms(exact, x, autocast=autocast)
    assert_ours(calls, "layer_norm", "layer_scale", "depthwise", "bias")
    if not autocast:
        with cw.backend("triton"):
            torch.testing.assert_close(step(cw.fuse(copy.deepcopy(model)), [x]), step(model, [x]), rtol=1e-4, atol=1e-4)
    assert [region.count("conv") for region in regions] == [3] * (1 if autocast else 2)
    assert all(region[-1] == "add" for region in regions)


def test_layers_after_one_that_does_not_turn_see_the_permuted_map(regions):
    model = randomized(timm.models.convnext.ConvNeXtBlock(8, use_grn=True))
    nn.init.normal_(model.mlp.grn.weight)
    assert_ours(assert_step_conforms(model, feature_map(2, 8, 5, 6)), "layer_norm")
    assert regions[0] == ["conv", "layer_norm", "conv", "activation"]


@pytest.mark.parametrize("build", [lambda: Diffusion(3, modulates=True), lambda: CNBlock(8, 0.5, 0.0)])
def test_a_second_derivative_and_the_users_own_compiler(build):
    model = randomized(build())
    inputs = (feature_map(2, 8, 3, 4, 5), noise((2, 4))) if isinstance(model, Diffusion) else (feature_map(2, 8, 4, 5),)

    def penalty_gradients(model):
        x = inputs[0].detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x, *inputs[1:]).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    with cw.backend("triton"):
        fused = cw.fuse(copy.deepcopy(model))
        torch.testing.assert_close(penalty_gradients(fused), penalty_gradients(model), rtol=1e-3, atol=1e-2)
        with cw.record() as calls:
            found = step(fused, inputs, forward=torch.compile(fused, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(found, step(model, inputs), rtol=1e-4, atol=1e-4)
    assert backends(calls, "group_norm") | backends(calls, "layer_norm") == {"triton"}


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_depthwise_volume_between_fused_layers(channels_last):
    layers = nn.Conv3d(8, 8, 1), nn.Conv3d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8), nn.Conv3d(8, 8, 1)
    calls = assert_step_conforms(
        randomized(nn.Sequential(*layers)), feature_map(2, 8, 3, 4, 5, channels_last=channels_last)
    )
    assert_ours(calls, "depthwise", "group_norm")


def test_explain_names_each_norm_and_counts_only_batch_norms_in_two_dimensions():
    model = nn.Sequential(nn.Conv3d(1, 8, 3), nn.InstanceNorm3d(8), nn.ReLU(), nn.Conv3d(8, 8, 3), nn.BatchNorm3d(8))
    report = cw.explain(model)
    assert (report.norms, report.fused_norms) == (0, 0)
    assert "0 1 3 4: conv, instance norm, relu, conv, norm" in report.details()
    assert "block.0 block.2: conv, layer norm" in cw.explain(CNBlock(8, 0.5, 0.0)).details()
    assert "Left to stock" not in cw.explain(nn.GroupNorm(2, 8), feature_map(2, 8, 3, 3).cpu()).details()


def test_diffusers_blocks_are_one_graph_with_no_copy_for_their_shortcut():
    blocks = pytest.importorskip("diffusers.models.unets.unet_2d_blocks")
    options = {"resnet_groups": 4, "add_downsample": False, "attention_head_dim": 16}
    model = nn.Sequential(nn.Conv2d(3, 8, 1), blocks.AttnDownEncoderBlock2D(8, 16, **options))
    # Softmax cancels the keys' bias. Its gradient is rounding in stock's attention, and varies threefold by chance.
    model[1].attentions[0].to_k.bias = None
    x = feature_map(2, 3, 4, 4, channels_last=False)
    calls = assert_step_conforms(randomized(model), x, pooled=[n for n, _ in model.named_parameters() if "bias" in n])
    assert_ours(calls, "group_norm")
    report = cw.explain(model, x).details()
    assert "1 graph." in report and ".contiguous" not in report


def test_backward_makes_the_first_activation_and_an_upsampled_map_again(unbundled):
    layers = (
        nn.Conv3d(1, 8, 3, padding=1, bias=False),
        nn.InstanceNorm3d(8, affine=True),
        nn.SiLU(),
        nn.Conv3d(8, 8, 3, padding=1, bias=False),
        nn.InstanceNorm3d(8),
    )
    model = randomized(nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.Conv3d(8, 8, 1)))
    fused, x, saved = cw.fuse(copy.deepcopy(model)), feature_map(2, 1, 2, 3, 4), []
    with (
        cw.backend("triton"),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t),
    ):
        out = fused(x)
    assert [shape for shape in saved if shape[:2] == (2, 8)] == [(2, 8, 2, 3, 4)] * 3  # two ys and the source
    found, expected = (
        torch.autograd.grad(y.square().sum(), [*m.parameters()]) for y, m in ((out, fused), (model(x), model))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Stopped(nn.Module):
    """One step that lowering would remove runs under `no_grad`, and so stops the gradient."""

    def __init__(self, place):
        super().__init__()
        self.first, self.norm, self.last, self.place = nn.Conv2d(8, 8, 1), nn.LayerNorm(8), nn.Conv2d(8, 8, 1), place

    def at(self, place, function, value):
        if place != self.place:
            return function(value)
        with torch.no_grad():
            return function(value)

    def forward(self, x):
        y = self.at("permute", lambda y: y.permute(0, 2, 3, 1), self.at("divide", lambda y: y / 1.0, self.first(x)))
        y = self.at("back", lambda y: y.permute(0, 3, 1, 2), self.norm(y))
        return self.last(self.at("contiguous", lambda y: y.contiguous(), y)) + x


@pytest.mark.parametrize("place", ["divide", "permute", "back", "contiguous"])
def test_a_step_under_no_grad_still_stops_the_gradient(place):
    model, x = Stopped(place).to(DEVICE), feature_map(2, 8, 3, 3)
    torch.testing.assert_close(step(cw.fuse(copy.deepcopy(model)), [x]), step(model, [x]))
    assert "1 graph." in cw.explain(model, x).details()
