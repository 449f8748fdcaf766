import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import LayerNorm2d
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

import convweld as cw
from tests.support.targets import assert_compiles

HALF = torch.bfloat16


def layer(channels, filters, kernel=1, stride=1, norm=nn.BatchNorm2d):
    return nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False), norm(filters)


class Residual(nn.Sequential):
    def forward(self, x, z=None):
        out, (*layers, act) = x, self
        for each in layers:
            out = each(out)
        return act(out + (x if z is None else z))


def blank(*shape, dtype=HALF):
    return torch.empty(shape, device="meta", dtype=dtype, memory_format=torch.channels_last)


def run(model, *inputs):
    """Convolutions have the first input's dtype, and norms keep float32."""
    for module in model.to("meta").modules():
        if isinstance(module, nn.Conv2d):
            module.to(inputs[0].dtype)
    with cw.backend("triton"):
        out = cw.fuse(model)(*(given.requires_grad_(given.shape[1] > 3) for given in inputs))
    if out.requires_grad:
        out.sum().backward()


def workload():
    """A stem, both kinds of block, the widest Gram layer, a paired one, odd channels in float32, and inference."""
    run(nn.Sequential(*layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)), blank(256, 3, 224, 224))
    run(Bottleneck(256, 128, 2, nn.Sequential(*layer(256, 512, 1, 2))), blank(256, 256, 56, 56))
    run(Residual(*layer(512, 128), nn.ReLU(), *layer(128, 512), nn.ReLU()), blank(256, 512, 28, 28))
    run(nn.Sequential(*layer(256, 1024), nn.ReLU6()), blank(256, 256, 14, 14, dtype=torch.float16))
    run(cw.nn.ResNetUnit(64, 256, 1, has_shortcut=True), *[blank(256, 64, 56, 56)] * 2)
    run(cw.nn.ResNetUnit(256, 64, 1), blank(256, 256, 56, 56))
    run(cw.nn.ResNetUnit(33, 20, 3, act="gelu"), blank(256, 33, 28, 28, dtype=torch.float32))
    with torch.no_grad():
        run(Residual(*layer(64, 64), nn.SiLU()).eval(), blank(256, 64, 28, 28))


class Joined(nn.Sequential):
    """Slices, pools and upsampling between layers, and a head with no norm."""

    def forward(self, x):
        kept, passed = self[1](self[0](x)).chunk(2, 1)
        pooled = F.max_pool2d(F.max_pool2d(passed, 5, 1, 2), 3, 2, 1)
        joined = torch.cat([kept, F.interpolate(pooled, scale_factor=2.0), F.avg_pool2d(kept, 3, 1, 1)], 1)
        head = self[5](F.silu(self[4](F.relu(self[3](F.adaptive_avg_pool2d(self[2](joined), 7))))))
        return F.interpolate(head, (64, 64), mode="bilinear")


def between_layers():
    convolutions = (nn.Conv2d(channels, filters, 1) for channels, filters in ((192, 64), (64, 64), (64, 21)))
    run(Joined(*layer(128, 128), nn.BatchNorm2d(192), *convolutions), blank(32, 128, 56, 56))


@pytest.mark.parametrize("arch", ["gfx90a", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_compiles_what_runs_between_layers(arch):
    expected = {"slice_move", "resample", "max_pool", "max_pool_input_gradient", "bias_apply", "bias_gradient"}
    assert assert_compiles(between_layers, arch) >= expected


def other_norms():
    """An instance norm with running statistics, ten channels a group, and layer norms."""
    norms = nn.InstanceNorm2d(320, affine=True, track_running_stats=True), nn.GroupNorm(32, 320)
    run(nn.Sequential(*norms, nn.SiLU()).to(HALF), blank(8, 320, 64, 64))
    for channels in 96, 8192:
        layers = nn.Conv2d(8, channels, 1), LayerNorm2d(channels), nn.GELU()
        run(nn.Sequential(*layers).to(HALF), blank(256, 8, 14, 14))


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_compiles_the_other_norms(arch):
    by_sample = {"norm_sample_finalize", "norm_sample_gradient_finalize", "norm_parameter_gradients"}
    assert assert_compiles(other_norms, arch) >= by_sample | {"layer_norm_apply", "layer_norm_gradient"}


def norm_in_the_default_layout():
    for dtype in HALF, torch.float32:
        run(
            nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU()).to(dtype), blank(8, 128, 256, 256, dtype=dtype).contiguous()
        )


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_compiles_a_norm_in_the_default_layout(arch):
    assert assert_compiles(norm_in_the_default_layout, arch) >= {"norm_moments", "norm_apply", "norm_input_gradient"}


def narrow_and_dilated():
    """The tiles that take the most shared memory."""
    for channels, filters in (128, 32), (64, 32), (32, 64), (128, 8):
        run(nn.Sequential(*layer(channels, filters, 3)), blank(32, channels, 128, 128))
    volume = torch.empty(2, 32, 64, 64, 64, device="meta", dtype=HALF, memory_format=torch.channels_last_3d)
    run(nn.Sequential(nn.Conv3d(32, 32, 3, padding=1, dtype=HALF), nn.BatchNorm3d(32)), volume)
    for batch in 4, 16:
        run(nn.Sequential(nn.Conv2d(256, 256, 3, 1, 24, 24), nn.BatchNorm2d(256)), blank(batch, 256, 64, 64))


@pytest.mark.slow
def test_compiles_the_narrow_and_dilated_kernels():
    expected = {"narrow_sliding", "narrow_weight_gradient", "dilated_product", "dilated_weight_gradient"}
    assert assert_compiles(narrow_and_dilated, "sm_90") >= expected


def deepest_streamed():
    """A frozen norm that gives float32, with a residual in it too, takes the most shared memory."""
    for depth, filters in (256, 128), (256, 64), (192, 128), (64, 128):
        model = Residual(*layer(depth, filters, norm=FrozenBatchNorm2d), nn.ReLU())
        with torch.no_grad():
            run(model, blank(8, depth, 28, 28), blank(8, filters, 28, 28, dtype=torch.float32))


def test_the_deepest_streamed_tiles_fit():
    assert "pointwise_normalized" in assert_compiles(deepest_streamed, "sm_90")


@pytest.mark.parametrize("arch", ["sm_86", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_kernels_compile_within_the_targets_limits(arch):
    streamed = {"pointwise_forward", "pointwise_normalized", "pointwise_data_gradient"} if arch == "sm_90" else set()
    assert assert_compiles(workload, arch) == streamed | {
        "conv_pack_stem", "conv_forward", "conv_data_gradient", "conv_weight_gradient", "conv_weight_gradient_sum",
        "conv_weight_gradient_sum_turned",
        "transpose", "norm_finalize", "norm_apply", "norm_pool", "norm_gradient_sums", "norm_gradient_finalize",
        "norm_input_gradient", "norm_pool_input_gradient", "norm_mask_gradient",
        "fold_gram", "fold_moments", "fold_direct_products", "fold_direct_moments", "fold_weight_gradient",
        "fold_direct_gradient", "fold_matrix_in_units", "fold_correction", "fold_data_gradient",
    }  # fmt: skip
