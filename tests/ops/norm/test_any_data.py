"""Every kernel that takes a norm's statistics holds the error bound on any data that stock handles.

`make fuzz` draws new data for an hour.
"""

import copy
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import convweld as cw
from tests.support.checks import DEVICE, FLOATS, assert_conforms, errors, ran
from tests.support.properties import for_each
from tests.support.training import noise, randomized

CHANNELS = 16
PLACES = {
    "first pixel": (0, slice(None), 0, 0),
    "corners": (..., 0, 0),
    "top edge": (..., 0, slice(None)),
    "left edge": (..., 0),
    "one channel's corners": (slice(None), 2, 0, 0),
}


class Data(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0  # in deviations, as is the outlier
    outlier: float = 0.0
    place: str = "corners"
    constant: bool = False  # every fourth channel is
    gradient: float = 1.0

    def images(self, shape, dtype):
        x = noise(shape, seed=1) + self.offset
        if self.outlier:
            x[PLACES[self.place]] = self.outlier
        if self.constant:
            x[:, ::4] = self.offset + 0.7
        return (x * self.scale).to(dtype, memory_format=torch.channels_last)


powers_of_ten = st.sampled_from([1.0, 1e-3, 1e-2, 0.1, 10.0, 100.0, 1e3])
data = st.builds(
    Data,
    powers_of_ten,
    st.sampled_from([0.0, 3.0, -10.0, 30.0, 300.0]),
    st.sampled_from([0.0, 20.0, 500.0, -500.0]),
    st.sampled_from(sorted(PLACES)),
    st.booleans(),
    powers_of_ten,
)


def conv(filters, taps, groups=1, channels=CHANNELS):
    return nn.Conv2d(channels, filters, taps, padding=taps // 2, groups=groups, bias=False)


# By the kernel that takes the statistics: the layer before the norm, and that kernel's dtypes.
PATHS = {
    "norm_apply": (nn.Identity, FLOATS),
    "conv_forward": (lambda: conv(16, 3), FLOATS),
    "pointwise_forward": (lambda: conv(16, 1), FLOATS[1:]),
    "grouped_sliding": (lambda: conv(16, 3, groups=2), FLOATS[1:]),
    "sliding": (lambda: conv(16, 3, groups=16), FLOATS),
    "fold_moments": (lambda: conv(96, 1), FLOATS[1:]),
}


# These take the interpreter longest, and each kernel has another dtype besides.
SLOW = {
    ("sliding", torch.float16),
    ("sliding", torch.bfloat16),
    ("norm_apply", torch.bfloat16),
    ("fold_moments", torch.bfloat16),
}


def layers(kernel, dtype):
    """Weights that the dtype holds exactly, so that only the arithmetic is judged."""
    layer = PATHS[kernel][0]().to(dtype).float()
    return randomized(nn.Sequential(layer, nn.BatchNorm2d(getattr(layer, "out_channels", CHANNELS), momentum=1.0)))


def step(model, x, gradient=None):
    model.zero_grad()
    if model[1].training:  # on a CPU, stock keeps an earlier example's infinity even at a momentum of 1
        model[1].reset_running_stats()
    x = x.detach().requires_grad_()
    with torch.autocast(DEVICE, x.dtype, enabled=x.dtype.itemsize == 2):
        out = model(x)
    if gradient is None:
        return out.detach()
    out.backward(gradient.to(out.dtype))
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    return found | {"out": out, "dx": x.grad, "mean": model[1].running_mean, "variance": model[1].running_var}


def assert_holds_the_bound(fused, stock, kernel, dtype, data, shape):
    """The gradient is the output plus noise, since a real loss's gradient follows the output. Returns the names of
    the results that stock gets right, which are those compared."""
    x, exact = data.images(shape, dtype), copy.deepcopy(stock).double()
    out = step(exact, x.double())
    gradient = ((out + noise(out.shape, seed=2)) * data.gradient).to(dtype, memory_format=torch.channels_last)
    with cw.backend("triton"), cw.record() as calls:
        found = step(fused, x, gradient)
    assert ("triton", kernel) in {(call.backend, call.kernel) for call in calls}
    usual, expected = step(stock, x, gradient), step(exact, x.double(), gradient)
    handled = [name for name in expected if usual[name].isfinite().all() and expected[name].any()]
    handled = [name for name in handled if max(errors(usual[name], expected[name])) < 0.3]
    for name in handled:
        assert_conforms(found[name], usual[name], expected[name], name, dtype)
    return handled


@pytest.mark.usefixtures("always_gram")
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        pytest.param(kernel, dtype, marks=[pytest.mark.slow] * ((kernel, dtype) in SLOW))
        for kernel in PATHS
        for dtype in PATHS[kernel][1]
    ],
)
def test_any_offset_scale_outlier_and_constant_channel(kernel, dtype):
    stock, compared = layers(kernel, dtype), set()
    fused = cw.fuse(copy.deepcopy(stock))
    # The interpreter is quick on the norm alone. On a few hundred pixels that misses the bound: see docs/kernels.md.
    shape = (8, CHANNELS, 24, 24) if kernel == "norm_apply" else (2, CHANNELS, 12, 12)

    def check(data):
        compared.update(assert_holds_the_bound(fused, stock, kernel, dtype, data, shape))

    check(Data(outlier=500.0, place="first pixel"))
    for_each(data, check, examples=12 if DEVICE == "cuda" else 3, share=1 / 15)
    assert compared >= {"out", "dx", "mean", "variance", "1.weight"}


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        (torch.bfloat16, Data(outlier=500.0)),
        (torch.float16, Data(outlier=500.0, place="top edge")),
        pytest.param(torch.float16, Data(outlier=500.0, place="left edge"), marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, Data(outlier=100.0, place="top edge"), marks=pytest.mark.gpu),
        pytest.param(torch.float16, Data(offset=10.0), marks=pytest.mark.gpu),
        pytest.param(torch.float16, Data(offset=300.0), marks=pytest.mark.gpu),
        (torch.float16, Data(scale=0.01, gradient=10.0)),
        (torch.float16, Data(scale=100.0, gradient=0.01)),
    ],
)
def test_a_gram_layer_at_a_size_where_it_pays(dtype, data):
    stock, shape = layers("fold_moments", dtype), (64, 16, 128, 128) if DEVICE == "cuda" else (16, 16, 16, 16)
    fused = cw.fuse(copy.deepcopy(stock))
    assert "dx" in assert_holds_the_bound(fused, stock, "fold_data_gradient", dtype, data, shape)


@pytest.mark.usefixtures("always_gram")
def test_a_frozen_gram_layer_whose_matrix_is_too_small_for_float16():
    stock, data, shape = layers("fold_moments", torch.float16), Data(scale=1e3, gradient=1e3), (2, 16, 8, 8)
    step(stock, data.images(shape, torch.float32))
    stock[1].eval().weight.data *= 1e-3
    fused = cw.fuse(copy.deepcopy(stock))
    assert "dx" in assert_holds_the_bound(fused, stock, "fold_data_gradient", torch.float16, data, shape)


@pytest.mark.usefixtures("always_gram")
@pytest.mark.parametrize(("channels", "filters"), [(40, 72), (136, 160)])
def test_only_some_of_a_gram_layers_filters_lose_their_variance(channels, filters):
    """The last few filters read only channels that lie far from zero."""
    stock = randomized(nn.Sequential(conv(filters, 1, channels=channels).half().float(), nn.BatchNorm2d(filters)))
    stock[0].weight.data[:-4, -4:] = stock[0].weight.data[-4:, :-4] = 0
    stock[0].weight.data[-1, -4:, 0, 0] = torch.tensor([1.0, -1.0, 0.5, -0.5])
    x = Data().images((3, channels, 7, 7), torch.float16)
    x[:, -4:] += 1000
    with cw.backend("triton"), cw.record() as calls:
        found = step(cw.fuse(copy.deepcopy(stock)), x)
    assert ("triton", "fold_moments") in ran(calls, "batch_norm")
    assert max(errors(found, step(stock.double(), x.double()))) < torch.finfo(torch.float16).eps
