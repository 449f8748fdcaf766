"""Every kernel, forward and backward, at shapes that fill no tile. Run as a module, it does that on the GPU.

With `--overrun` it makes one launch that reads past its input instead, to show that a checker sees such a thing.
"""

import itertools
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import LayerNorm2d
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck
from torchvision.ops import SqueezeExcitation

import convweld as cw
from convweld.ops.conv.dilated import configs as dilated
from convweld.ops.conv.narrow import configs as narrow
from convweld.ops.gram import configs as gram_configs
from convweld.ops.layout.api import conform, with_strides
from convweld.ops.norm import launch as norm_launch
from convweld.ops.norm.problem import NormProblem, NormSettings
from convweld.ops.prologue import configs as prologue_configs
from convweld.runtime.device import describe
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form

HALF, FLOAT = torch.bfloat16, torch.float32


def bottleneck(channels, width, stride=1):
    shortcut = nn.Sequential(nn.Conv2d(channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width))
    return Bottleneck(channels, width, stride, shortcut if channels != 4 * width else None)


class Joined(nn.Sequential):
    """Slices, pools and upsampling, and convolutions with no norm."""

    def forward(self, x):
        kept, passed = self[0](x).chunk(2, 1)
        low = F.avg_pool2d(F.max_pool2d(passed, 5, 2, 2, ceil_mode=True), 3, 2, 1, ceil_mode=True)
        joined = torch.cat([kept, F.interpolate(low, (13, 11), mode="bilinear"), kept], 1)
        return F.interpolate(F.adaptive_avg_pool2d(self[2](self[1](joined).relu()), (2, 3)), (17, 29))


def models():
    """Each with its input's channels and its dtype."""
    stem = nn.Conv2d(3, 9, 7, 2, 3), nn.BatchNorm2d(9), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    yield nn.Sequential(*stem), 3, HALF
    yield nn.Sequential(bottleneck(24, 24), bottleneck(96, 24), bottleneck(96, 9, 2), bottleneck(36, 9)), 24, HALF
    yield nn.Sequential(InvertedResidual(8, 8, 1, 5), InvertedResidual(8, 7, 2, 9)), 8, HALF
    yield cw.nn.ResNetUnit(9, 37, 1, act=None), 9, torch.float16
    grouped = [nn.Conv2d(120, 120, 3, stride, 1, groups=groups) for stride, groups in ((1, 5), (2, 3), (1, 30))]
    yield nn.Sequential(*(layer for conv in grouped for layer in (conv, nn.BatchNorm2d(120)))), 120, HALF
    yield cw.nn.ResNetUnit(136, 72, 1, act="silu"), 136, HALF
    yield MBConv(MBConvConfig(3, 5, 1, 8, 8, 1), 0.5, nn.BatchNorm2d), 8, HALF
    yield nn.Sequential(nn.BatchNorm2d(33), nn.GELU(), SqueezeExcitation(33, 3), SqueezeExcitation(33, 5)), 33, FLOAT
    yield cw.nn.ResNetUnit(33, 7, 3, 2), 33, FLOAT
    yield nn.Sequential(nn.BatchNorm2d(33), nn.PReLU(33), nn.Dropout2d(), nn.PReLU()), 33, HALF
    yield Joined(nn.BatchNorm2d(26), nn.Conv2d(39, 7, 1), nn.Conv2d(7, 5, 1)), 26, HALF


# Input, filters, taps, stride, padding, dilation and dtype.
DEPTHWISE = [
    ((3, 5, 13, 11), 5, (3, 2), 2, 1, 1, FLOAT),
    ((3, 6, 13, 11), 6, (3, 3), 1, 4, 4, HALF),
    ((3, 5, 17, 19), 5, (9, 11), 1, "same", 1, HALF),
    ((2, 3, 9, 7), 9, (3, 3), 3, 2, 1, HALF),
]
# The same, in 3-D.
DEPTHWISE_3D = [
    ((3, 6, 5, 13, 11), 6, (3, 3, 3), 1, 1, 1, HALF),
    ((3, 6, 5, 7, 12), 6, (2, 3, 5), 2, "same", 1, HALF),
    ((2, 3, 4, 9, 7), 9, (3, 2, 3), 3, 2, 1, FLOAT),
]
# With their axis: a small matrix, then rows that are resident, streamed, staggered and split, then columns.
SOFTMAX = [
    ((7, 197), 1), ((3, 5, 7), 1), ((40001, 197), 1), ((531, 20011), 1), ((531, 50257), 1), ((3, 1000003), 1),
    ((4099, 37), 0),
]  # fmt: skip

# Short rows end to end, rows with edges, long rows, and columns.
CROSS_ENTROPY = [(1001, 21), (333, 197), (7, 20011), (3, 5, 37), (2, 3001, 5)]


def other_norms():
    yield nn.Sequential(
        nn.Conv2d(30, 40, 3), nn.GroupNorm(4, 40), nn.Conv2d(40, 24, 1), nn.GroupNorm(1, 24), nn.MaxPool2d(2)
    )
    yield nn.Sequential(nn.GroupNorm(2, 30), nn.ConvTranspose2d(30, 7, (2, 3), (2, 3)), nn.ReLU())
    yield nn.Sequential(nn.InstanceNorm2d(30, affine=True, track_running_stats=True), LayerNorm2d(30), nn.GELU())


def with_prologues():
    yield InvertedResidual(24, 40, 1, 7)
    yield MBConv(MBConvConfig(3, 3, 1, 24, 8, 1), 0.0, nn.BatchNorm2d)
    yield nn.Sequential(nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 8, 1), nn.BatchNorm2d(8))


def windows():
    """For the narrow and the dilated kernels, each with its input's shape."""
    yield nn.Conv2d(24, 24, 3, padding=1), (3, 24, 13, 11)
    yield nn.Conv3d(8, 8, 3, padding=1), (2, 8, 5, 13, 11)
    yield nn.Conv2d(64, 64, 3, padding=(4, 7), dilation=(4, 7)), (3, 64, 13, 11)


def workload(device):
    def made(shape, dtype):
        return torch.randn(shape, device=device, dtype=dtype).requires_grad_()

    def both_ways(out):
        out.backward(torch.randn_like(out))

    folding = mock.patch.object(gram_configs, "pays", lambda problem: problem.filters > problem.channels)
    with cw.backend("triton"), folding:
        for model in with_prologues():
            with mock.patch.object(prologue_configs, "pays", lambda problem: True):
                both_ways(cw.fuse(model.to(device, HALF))(made((3, 24, 13, 11), HALF)))
        for model, channels, dtype in models():
            # Far from zero, a Gram layer takes its moments a second time.
            both_ways(cw.fuse(model.to(device, dtype))(made((3, channels, 13, 11), dtype) + 100))
        for (shape, filters, taps, *geometry, dtype), last in itertools.product(DEPTHWISE, (False, True)):
            x = made(shape, dtype).contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
            both_ways(cw.depthwise_conv2d(x, made((filters, 1, *taps), dtype), made(filters, dtype), *geometry))
        for (shape, filters, taps, *geometry, dtype), last in itertools.product(DEPTHWISE_3D, (False, True)):
            x = made(shape, dtype).to(memory_format=torch.channels_last_3d if last else torch.contiguous_format)
            both_ways(cw.depthwise_conv3d(x, made((filters, 1, *taps), dtype), made(filters, dtype), *geometry))
        for conv, shape in windows():
            with mock.patch.object(narrow, "pays", lambda *_: True), mock.patch.object(dilated, "pays", lambda _: True):
                model = nn.Sequential(
                    conv, nn.GroupNorm(1, conv.out_channels) if len(shape) > 4 else nn.BatchNorm2d(conv.out_channels)
                )
                both_ways(cw.fuse(model.to(device, HALF))(made(shape, HALF)))
        frozen = nn.Sequential(nn.BatchNorm2d(33), nn.Conv2d(33, 131, 1, bias=False), nn.BatchNorm2d(131)).eval()
        both_ways(cw.fuse(frozen.to(device))(made((3, 33, 13, 11), FLOAT)))
        for model in other_norms():
            both_ways(cw.fuse(model.to(device, HALF))(made((3, 30, 25, 23), HALF)))
        # Large enough for the norm's passes to read and write the default layout themselves.
        both_ways(cw.fuse(nn.Sequential(nn.GroupNorm(2, 38)).to(device, HALF))(made((3, 38, 139, 136), HALF)))
        for shape in (3, 37, 139, 141), (2, 3, 601, 599):
            x = made(shape, HALF)
            both_ways(with_strides(conform(x, map_form(shape, FLOAT)), x.stride()))
        for (shape, axis), op in itertools.product(SOFTMAX, (cw.softmax, cw.logsumexp)):
            both_ways(op(made(shape, HALF), axis))
        for shape in CROSS_ENTROPY:
            logits, weight = made(shape, HALF), made(shape[1], HALF).detach()
            labels = torch.full(shape[:1] + shape[2:], shape[1] - 1, device=device)
            both_ways(cw.cross_entropy(logits, labels, weight))
            both_ways(cw.cross_entropy(logits, made(shape, HALF).detach(), weight, reduction="none"))
    # What SyncBatchNorm's ranks exchange.
    shared = NormProblem(
        describe(device), FLOAT, (3, 33, 13, 11), FLOAT, settings=NormSettings(True, group=""), ranks=2
    )
    with mock.patch("convweld.ops.norm.ranks.gather_moments", lambda group, own: own.repeat(2, 1, 1)):
        norm_launch.statistics(shared)(torch.ones(7, 3, 33, device=device), *[None] * 6, 0.1, 1e-5)


def overrun(device):
    norm_launch.moments(NormProblem(describe(device), FLOAT, (1, 32, 1, 9), FLOAT))(torch.ones(8, 32, device=device))


if __name__ == "__main__":
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launches:
        (overrun if "--overrun" in sys.argv else workload)(torch.device("cuda", 0))
    torch.cuda.synchronize()
    print("launched:", *{call.args[0].kernel.__name__ for call in launches.call_args_list})
