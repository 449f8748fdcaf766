"""A trace knows the strides that stock gives, also for maps that are in several layouts at once, or in none."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import convweld as cw
from convweld.graph.strides import strides_in
from tests.support.checks import DEVICE
from tests.support.training import feature_map, randomized

NCHW, NHWC, NCWH, NWHC = (0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (0, 3, 2, 1)
CALLS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "add": lambda x: x + x,
    "gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "max-pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average": lambda x: F.adaptive_avg_pool2d(x, 1),
    "concatenate": lambda x: torch.cat([x, x], 1),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, (x.shape[2] + 2, 6), mode="bilinear"),
    "dropout": lambda x: F.dropout(x, 0.25),
    "dropout2d": lambda x: F.dropout2d(x, 0.25),
}


class Reporting(nn.Module):
    """While it is traced, `stride()` answers from the fake tensors."""

    def __init__(self, channels, trains):
        super().__init__()
        self.layers = nn.ModuleDict(
            {
                "norm": nn.BatchNorm2d(channels).train(trains),
                "frozen norm": FrozenBatchNorm2d(channels),
                "1×1": nn.Conv2d(channels, 3, 1),
                "one filter": nn.Conv2d(channels, 1, 3, padding=1),
                "depthwise": nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            }
        )

    def forward(self, x):
        results = {name: call(x) for name, call in (*CALLS.items(), *self.layers.items())}
        first = 1 if len(x) == 1 else 0  # a lone sample's stride says nothing of the layout
        strides = {name: result.stride()[first:] for name, result in results.items()}
        return strides | {"traced": torch.compiler.is_dynamo_compiling()}


def assert_traces_stocks_strides(shape, order, sliced):
    whole = (shape[0], shape[1] + 2 * sliced, *shape[2:])
    for dtype in [torch.float32] + [torch.bfloat16] * (DEVICE == "cuda"):
        x = torch.empty_strided(whole, strides_in(order, whole), dtype=dtype, device=DEVICE).normal_()[:, : shape[1]]
        stock = Reporting(shape[1], trains=x[:, 0].numel() > 1).to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
            assert cw.fuse(copy.deepcopy(stock))(x) == stock(x) | {"traced": True}, (shape, order, sliced, dtype)


@pytest.mark.parametrize(
    "shape, order, sliced",
    [
        ((2, 1, 4, 5), NHWC, False),
        ((2, 3, 1, 1), NHWC, False),
        ((2, 3, 1, 5), NHWC, True),
        ((2, 3, 4, 5), NHWC, False),
        ((2, 3, 4, 5), NCWH, False),
    ],
    ids=["one channel", "one pixel", "one row of a slice", "few channels", "transposed"],
)
def test_strides_in_a_trace(shape, order, sliced):
    assert_traces_stocks_strides(shape, order, sliced)


@pytest.mark.slow
@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("order", [NCHW, NHWC, NCWH, NWHC, (1, 0, 2, 3)], ids=str)
def test_strides_in_a_trace_with_any_axes_of_one(order, sliced):
    for shape in itertools.product((1, 2), (1, 3), (1, 4), (1, 5)):
        assert_traces_stocks_strides(shape, order, sliced)


@pytest.mark.parametrize("filters, size", [(1, 3), (8, 6)], ids=["one channel", "one pixel"])
def test_asking_a_kernel_changes_no_statistics_and_no_random_numbers(filters, size):
    layers = nn.Conv2d(8, filters, size), nn.BatchNorm2d(filters), nn.Dropout(0.5), nn.Conv2d(filters, 8, 1)
    stock, x, found = randomized(nn.Sequential(*layers)), feature_map(4, 8, 6, 6), []
    for model in cw.fuse(copy.deepcopy(stock)), stock:
        torch.manual_seed(0)
        found.append((model(x), list(model.buffers()), torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_sizes_that_vary():
    layers = nn.Conv2d(8, 1, 3), nn.BatchNorm2d(1), nn.ReLU(), nn.Upsample(scale_factor=2), nn.Conv2d(1, 8, 3)
    stock = randomized(nn.Sequential(*layers, nn.BatchNorm2d(8)))
    fused = cw.fuse(copy.deepcopy(stock))
    for shape in (2, 8, 6, 6), (3, 8, 7, 5), (4, 8, 5, 9):
        x = feature_map(*shape)
        assert fused(x).stride() == stock(x).stride()


def test_running_out_of_memory_in_a_trace_does_not_end_fusion(monkeypatch):
    def no_memory(fake):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    layers = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8)
    model, x = cw.fuse(nn.Sequential(*layers).to(DEVICE)), feature_map(2, 8, 3, 3)

    def fuses_the_convolution():
        with cw.record() as calls:
            model(x)
        return any(call.op == "conv" for call in calls)

    with monkeypatch.context() as patch:
        patch.setattr("convweld.fusion.true_strides._real", no_memory)
        assert not fuses_the_convolution()
    assert fuses_the_convolution()
