"""Any shape, axes, strides and dtype."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import convweld as cw
from convweld.ops.softmax import api
from convweld.ops.softmax.problem import DTYPES
from tests.ops.softmax.helpers import OPS, both_ways, sample
from tests.support.checks import backends

SEEDED = settings(
    max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def views(draw, shape, dtype):
    """A tensor whose dimensions are permuted, padded and stepped over, at any offset into its storage."""
    strides, size = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = size
        size *= shape[dim] + draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    return sample(size + offset, dtype=dtype).as_strided(shape, strides, offset)


@SEEDED
@given(st.data())
def test_any_call_is_within_a_few_roundings_of_float64(data):
    op, dtype = data.draw(st.sampled_from(OPS)), data.draw(st.sampled_from(DTYPES))
    sizes = [data.draw(st.sampled_from([7, 16, 33, 67, 104])), *data.draw(st.lists(st.integers(1, 4), max_size=3))]
    shape = data.draw(st.permutations(sizes))
    axis = st.integers(-len(shape), len(shape) - 1)
    if op == "logsumexp":
        arguments = (
            data.draw(st.lists(axis, min_size=1, unique_by=lambda dim: dim % len(shape))),
            data.draw(st.booleans()),
        )
    else:
        arguments = (data.draw(axis),)
    x = data.draw(views(shape, dtype))
    grad = data.draw(views(getattr(torch, op)(x, *arguments).shape, dtype)).normal_()
    with cw.backend("triton"), cw.record() as calls:
        ours = both_ways(getattr(api, op), x, grad, *arguments)
    assert backends(calls, op) == {"triton"}
    # Backward starts from a rounded value: a log-probability of about −8, or logsumexp's own, of about 100.
    roundings = (2, 100 if op == "logsumexp" and dtype.itemsize > 2 else 8)
    exact = both_ways(getattr(torch, op), x.double(), grad, *arguments)
    for found, wanted, count, floor in zip(ours, exact, roundings, (1e-3, grad.abs().max() / 8), strict=True):
        assert (found.dtype, found.shape) == (dtype, wanted.shape)
        assert (found - wanted).abs().max() <= count * torch.finfo(dtype).eps * max(wanted.abs().max(), floor)
