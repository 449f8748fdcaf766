"""Upsampling and average pools against stock."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume
from hypothesis import strategies as st

import convweld as cw
from convweld.ops.resample.problem import AdaptivePool, AveragePool, Resize
from tests.support.checks import DEVICE, FLOATS, assert_conforms, assert_repeats, backends
from tests.support.properties import for_each
from tests.support.regions import alone, both_ways, on_our_kernels
from tests.support.training import feature_map, noise

KINDS = [("nearest", None), ("nearest-exact", None), ("bilinear", False), ("bilinear", True)]


def assert_like_stock(primitive, settings, x, stock):
    found = on_our_kernels(primitive, settings, x, "upsample" if primitive == "interpolate" else "pool")
    for sides in zip(found, both_ways(stock, x), both_ways(stock, x.double()), ("output", "gradient"), strict=True):
        assert_conforms(*sides)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("mode", "corners"), KINDS)
def test_doubling(mode, corners, dtype):
    settings, x = Resize(mode, bool(corners), factor=(2.0, 2.0)), feature_map(2, 24, 5, 7, dtype=dtype)
    assert_like_stock("interpolate", settings, x, lambda x: F.interpolate(x, None, 2.0, mode, corners))


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("sides", "size"),
    [((3, 4), (24, 32)), ((1, 1), (9, 8)), ((5, 7), (11, 9)), ((13, 9), (4, 5)), ((6, 5), (1, 1)), ((4, 4), (4, 4))],
)
def test_bilinear_to_a_size(sides, size, corners):
    settings, x = Resize("bilinear", corners, size), feature_map(2, 5, *sides)
    assert_like_stock("interpolate", settings, x, lambda x: F.interpolate(x, size, None, "bilinear", corners))


@pytest.mark.parametrize("factor", [(1.5, 3.0), (0.5, 0.7)])
def test_a_fractional_factor_is_not_the_ratio_of_the_sides(factor):
    settings, x = Resize("bilinear", factor=factor), feature_map(2, 3, 7, 9)
    assert_like_stock("interpolate", settings, x, lambda x: F.interpolate(x, None, factor, "bilinear"))


def test_a_factor_that_stock_may_disregard_is_left_to_it():
    x = feature_map(1, 4, 5, 5)
    with cw.backend("triton"), cw.record() as calls:
        found = alone("interpolate", Resize("nearest", factor=(2.1, 2.1)))(x)
    assert torch.equal(found, F.interpolate(x, None, 2.1)) and backends(calls, "upsample") == {"reference"}


def test_any_sizes():
    """The nearest pixel is stock's own. Backward is held to the transpose of forward, which on a GPU stock's is not
    at every size."""

    def check(case):
        (mode, corners), side, out_side = case
        x = (
            torch.eye(side, device=noise((1,)).device)
            .view(1, side, 1, side)
            .contiguous(memory_format=torch.channels_last)
        )
        out, gradient = on_our_kernels("interpolate", Resize(mode, bool(corners), (1, out_side)), x, "upsample")
        expected = F.interpolate(x, (1, out_side), None, mode, corners)
        torch.testing.assert_close(out, expected, rtol=0, atol=2e-5 * (mode == "bilinear"))
        incoming = (noise(out.shape, seed=2) + 0.3).bfloat16().float()
        torch.testing.assert_close(gradient[0, :, 0], incoming[0, :, 0] @ out[0, :, 0].T, rtol=1e-4, atol=1e-4)

    for_each(st.tuples(st.sampled_from(KINDS), st.integers(1, 30), st.integers(1, 70)), check, examples=30)


@pytest.mark.parametrize("dtype", FLOATS)
def test_halving_by_averages(dtype):
    settings, x = AveragePool((2, 2), (2, 2), (0, 0)), feature_map(2, 40, 7, 6, dtype=dtype)
    assert_like_stock("avg_pool", settings, x, lambda x: F.avg_pool2d(x, 2))


def test_any_average_pool():
    axis = st.tuples(st.integers(1, 9), st.integers(1, 7), st.integers(1, 4), st.integers(0, 3))

    def check(case):
        sides, size, stride, padding = zip(*case[:2], strict=True)
        assume(all(2 * pad <= taps <= side + 2 * pad for side, taps, _, pad in case[:2]))
        settings = AveragePool(size, stride, padding, *case[2:])
        x = feature_map(2, 3, *sides, channels_last=False)
        assert_like_stock("avg_pool", settings, x, lambda x: F.avg_pool2d(x, *settings))

    for_each(st.tuples(axis, axis, st.booleans(), st.booleans()), check, examples=25 if DEVICE == "cuda" else 10)


@pytest.mark.parametrize(
    ("sides", "size"), [((14, 15), (2, 2)), ((7, 10), (3, 6)), ((2, 3), (7, 7)), ((5, 8), (None, 1))]
)
def test_adaptive_pools(sides, size):
    x = feature_map(2, 9, *sides)
    assert_like_stock("avg_pool", AdaptivePool(size), x, lambda x: F.adaptive_avg_pool2d(x, size))


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_value_stays_in_its_windows(bad):
    x = feature_map(1, 8, 6, 6)
    x[0, 3, 2, 3] = bad
    found = on_our_kernels("avg_pool", AveragePool((3, 3), (2, 2), (1, 1)), x, "pool")[0]
    torch.testing.assert_close(found, F.avg_pool2d(x, 3, 2, 1), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "mode", "factor"),
    [((32, 64, 128, 128), "nearest", 2.0), ((16, 21, 64, 64), "bilinear", 8.0), ((8, 256, 50, 67), "bilinear", 2.0)],
)
def test_full_size_is_right_and_repeats(shape, mode, factor):
    settings, x = Resize(mode, factor=(factor, factor)), feature_map(*shape, dtype=torch.bfloat16)
    found = on_our_kernels("interpolate", settings, x, "upsample")
    for ours, exact in zip(found, both_ways(lambda x: F.interpolate(x, None, factor, mode), x.float()), strict=True):
        torch.testing.assert_close(ours.float(), exact, rtol=2**-8, atol=1e-4)
    assert_repeats(lambda: both_ways(alone("interpolate", settings), x))
