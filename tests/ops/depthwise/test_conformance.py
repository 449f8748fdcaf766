"""Every back end and every family of kernels, against stock PyTorch in float64."""

import pytest
import torch

from tests.ops.depthwise.support import LAYOUTS, compare, operands
from tests.support.checks import FLOATS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

# name: family, input, taps, dtype, multiplier, geometry
CASES = {
    "3x3": ("sliding", (2, 4, 6, 13), (3, 3), BF16, 1, {"padding": 1}),
    "3x3 stride 2": ("sliding", (2, 2, 8, 9), (3, 3), F16, 1, {"stride": 2, "padding": 1}),
    "5x5": ("sliding", (1, 2, 5, 19), (5, 5), F16, 1, {"padding": 2}),
    "5x5 stride 2, same": ("sliding", (1, 2, 6, 10), (5, 5), BF16, 1, {"stride": 2, "padding": "same"}),
    "7x7 on one strip": ("sliding", (2, 2, 3, 4), (7, 7), BF16, 1, {"padding": 3}),
    "several blocks of channels": ("sliding", (3, 70, 2, 3), (2, 2), BF16, 1, {"padding": (0, 1)}),
    "even, odd channels": ("sliding", (2, 3, 5, 6), (2, 4), F16, 1, {"padding": "same"}),
    "dilated": ("sliding", (1, 2, 7, 11), (3, 2), F32, 1, {"padding": (2, 1), "dilation": (2, 3)}),
    "padding past the taps": ("sliding", (1, 2, 3, 3), (2, 3), F32, 1, {"stride": (2, 1), "padding": ((4, 3), (0, 5))}),
    "1x1 stride 2": ("sliding", (2, 2, 4, 6), (1, 1), F32, 1, {"stride": 2}),
    "tall, in segments": ("sliding", (1, 1, 13, 2), (3, 1), F32, 1, {"padding": (1, 0)}),
    "13x13": ("banded", (2, 2, 8, 12), (13, 13), BF16, 1, {"padding": 6}),
    "9x9 odd width, multiplier": ("banded", (2, 1, 5, 7), (9, 9), F16, 2, {"padding": 4}),
    "wide": ("banded", (1, 2, 3, 70), (3, 17), F16, 1, {"padding": ((1, 1), (11, 5))}),
    "wide, sparse": ("banded", (1, 2, 5, 140), (4, 13), BF16, 1, {"stride": 2, "padding": "same", "dilation": 2}),
    "multiplier": ("general", (2, 3, 5, 6), (3, 3), BF16, 2, {"padding": 1}),
    "stride 3, dilated": ("general", (2, 5, 9, 8), (3, 2), F16, 1, {"stride": 3, "padding": 2, "dilation": 2}),
    "9x9 float32": ("general", (2, 1, 6, 5), (9, 9), F32, 1, {"padding": 4}),
}  # fmt: skip
SIGNALS = {
    "causal": ("sliding", (3, 4, 21), (4,), BF16, 1, {"padding": ((3, 0),)}),
    "stride 2": ("sliding", (2, 3, 20), (5,), F32, 1, {"stride": 2, "padding": "same"}),
    "dilated, unbatched": ("sliding", (3, 17), (3,), F16, 1, {"dilation": 4, "padding": "valid"}),
    "long taps": ("banded", (2, 2, 75), (51,), F16, 1, {"padding": "same"}),
    "multiplier": ("general", (2, 2, 9), (3,), F32, 3, {"padding": 1}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_triton_2d(name, layout):
    family, shape, taps, dtype, multiplier, geometry = CASES[name]
    if layout == "nchw":  # a program a channel, which is slow to interpret
        shape = (shape[0], min(shape[1], 2), *shape[2:])
    compare(operands(shape, taps, dtype, layout, multiplier), "triton", family, **geometry)


@pytest.mark.parametrize("name", SIGNALS)
def test_triton_1d(name):
    family, shape, taps, dtype, multiplier, geometry = SIGNALS[name]
    compare(operands(shape, taps, dtype, multiplier=multiplier), "triton", family, **geometry)


@pytest.mark.parametrize("backend", ["vendor", "reference"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_other_back_ends(backend, layout, dtype):
    for name in ("3x3", "5x5 stride 2, same", "padding past the taps", "multiplier", "stride 3, dilated"):
        _, shape, taps, _, multiplier, geometry = CASES[name]
        compare(operands(shape, taps, dtype, layout, multiplier), backend, **geometry)
    _, shape, taps, _, _, geometry = SIGNALS["causal"]
    compare(operands(shape, taps, dtype), backend, **geometry)
