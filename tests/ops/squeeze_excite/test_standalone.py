import pytest
import timm.layers
import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

import convweld as cw
from tests.support.checks import DEVICE, FLOATS, assert_repeats, ran
from tests.support.targets import assert_compiles
from tests.support.training import assert_step_conforms, feature_map, repeatable_step

BOTH_WAYS = {("triton", "excite_sums"), ("triton", "excite_scale")}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "gate", [lambda: SqueezeExcitation(40, 8, nn.SiLU), lambda: timm.layers.SEModule(40, act_layer=nn.SiLU)]
)
def test_gates(gate, dtype):
    calls = assert_step_conforms(gate().to(DEVICE, dtype), feature_map(3, 40, 9, 11, dtype=dtype))
    assert ran(calls, "squeeze_excite") == BOTH_WAYS


@pytest.mark.parametrize("differentiate", [True, False])
def test_a_mean_with_no_gate(differentiate):
    model = nn.Sequential(nn.Conv2d(3, 33, 1), nn.AdaptiveAvgPool2d(1)).to(DEVICE)
    calls = assert_step_conforms(model, feature_map(2, 3, 40, 30), differentiate=differentiate)
    assert len(ran(calls, "squeeze_excite") & BOTH_WAYS) == 1 + differentiate


class ChangesTheMapInBetween(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = self.conv(x)
        scale = x.mean((2, 3), keepdim=True).sigmoid()
        x.mul_(3)
        return x * scale


def test_a_map_changed_in_place_between_mean_and_product():
    assert_step_conforms(ChangesTheMapInBetween().to(DEVICE), feature_map(2, 8, 5, 5))


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize(("channels", "side"), [(32, 112), (144, 56), (672, 14)])
def test_full_size_is_right_and_repeats(channels, side):
    model, x = (
        SqueezeExcitation(channels, 8, nn.SiLU).cuda(),
        feature_map(256, channels, side, side, dtype=torch.bfloat16),
    )
    assert ran(assert_step_conforms(model, x, autocast=torch.bfloat16), "squeeze_excite") == BOTH_WAYS
    run = repeatable_step(model, [x], torch.bfloat16)
    assert_repeats(lambda: [run()[name] for name in ("output", "input 0")])


def workload():
    x = torch.empty(256, 144, 56, 56, device="meta").contiguous(memory_format=torch.channels_last)
    cw.fuse(SqueezeExcitation(144, 8).to("meta"))(x.requires_grad_()).sum().backward()


@pytest.mark.parametrize("arch", ["sm_90"])
@pytest.mark.slow
def test_kernels_compile_within_the_targets_limits(arch):
    assert assert_compiles(workload, arch) == {"excite_sums", "excite_scale"}
