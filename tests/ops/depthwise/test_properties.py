"""Random geometries against stock PyTorch. The examples are the same in every run."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ops.depthwise.support import LAYOUTS, compare, operands
from tests.support.checks import FLOATS


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def calls(draw, taps=(1, 4), strides=(1, 1, 2, 2, 3), multipliers=(1, 1, 1, 2), dtypes=FLOATS, axes=(1, 2, 2, 2)):
    """Tensors and a geometry whose output is not empty."""
    axes = range(draw(st.sampled_from(axes)))
    kernel = [draw(st.integers(*taps)) for _ in axes]
    stride = [draw(st.sampled_from(strides)) for _ in axes]
    dilation = [draw(st.sampled_from((1, 1, 1, 2, 3))) for _ in axes]
    spans = [(kernel[axis] - 1) * dilation[axis] + 1 for axis in axes]
    sides = [draw(st.integers(1, 6)) for _ in axes]
    padding = "same"
    if draw(st.integers(0, 3)):
        padding = [(draw(st.integers(0, span)), draw(st.integers(0, span))) for span in spans]
        sides = [sides[axis] + max(spans[axis] - sum(padding[axis]) - 1, 0) for axis in axes]
    shape = (draw(st.integers(1, 3)), draw(st.integers(1, 4)), *sides)
    dtype, layout, multiplier = (draw(st.sampled_from(list(options))) for options in (dtypes, LAYOUTS, multipliers))
    torch.manual_seed(0)
    tensors = operands(shape, kernel, dtype, layout, multiplier, bias=draw(st.booleans()))
    return tensors, {"stride": stride, "padding": padding, "dilation": dilation}


@seeded(8)
@given(calls())
def test_small_kernels(call):
    compare(call[0], "triton", **call[1])


@seeded(4)
@given(calls(taps=(8, 10), strides=(1, 1, 2), dtypes=(torch.float16, torch.bfloat16), axes=(2,)))
def test_large_kernels(call):
    compare(call[0], "triton", "banded", **call[1])


@pytest.mark.slow
@seeded(30)
@given(calls(taps=(1, 3), strides=(1, 1, 1, 2), multipliers=(1,), axes=(3,)))
def test_small_kernels_in_3d(call):
    compare(call[0], "triton", **call[1])


@seeded(25)
@given(calls(taps=(1, 9), dtypes=(torch.float32,)), st.sampled_from(["vendor", "reference"]))
def test_other_back_ends(call, backend):
    compare(call[0], backend, **call[1])
