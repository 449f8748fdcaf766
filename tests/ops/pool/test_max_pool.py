"""A max-pool with no norm before it picks the elements that stock picks."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume
from hypothesis import strategies as st

from convweld.ops.pool.problem import MaxPool
from tests.support.checks import FLOATS, assert_repeats
from tests.support.properties import for_each
from tests.support.regions import alone, both_ways, on_our_kernels
from tests.support.training import feature_map, noise


def assert_picks_as_stock(pool, x):
    """The oracle is NCHW and float32: stock's other kernels round as they add."""
    out, gradient = on_our_kernels("max_pool", pool, x, "pool")
    stock = getattr(F, f"max_pool{x.dim() - 2}d")
    expected = both_ways(lambda x: stock(x, *pool[:3], 1, pool.ceil_mode), x.float().contiguous())
    torch.testing.assert_close(out.float(), expected[0], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(gradient.float(), expected[1], rtol=torch.finfo(x.dtype).eps, atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_five_by_five_at_stride_one_with_ties(dtype):
    assert_picks_as_stock(MaxPool((5, 5), (1, 1), (2, 2)), feature_map(2, 16, 6, 5).round().to(dtype))


def test_more_taps_than_a_byte_can_number():
    x = feature_map(1, 2, 17, 17)
    x[0, 0, 16, 15] = 100
    assert_picks_as_stock(MaxPool((17, 17), (17, 17), (0, 0)), x)


def test_nan_wins_and_a_window_of_negative_infinities_has_a_winner():
    x = feature_map(1, 3, 6, 6)
    x[0, 0, 2, 2:4], x[0, 1] = float("nan"), float("-inf")
    assert_picks_as_stock(MaxPool((3, 3), (2, 2), (1, 1)), x)


def test_any_window():
    axis = st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 4), st.integers(0, 2))

    def check(case):
        sides, *window = zip(*case[:2], strict=True)
        assume(all(2 * pad <= taps <= side + 2 * pad for side, taps, _, pad in case[:2]))
        assert_picks_as_stock(MaxPool(*window, case[2]), feature_map(2, 3, *sides).round())

    for_each(st.tuples(axis, axis, st.booleans()), check, examples=20)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (MaxPool((2, 2, 2), (2, 2, 2), (0, 0, 0)), (2, 8, 5, 4, 3)),
        (MaxPool((3, 2, 3), (2, 1, 3), (1, 0, 1), True), (2, 3, 4, 3, 5)),
        (MaxPool((5, 2, 1), (2, 1, 1), (2, 1, 0)), (2, 8, 4, 2, 2)),
        (MaxPool((1, 3, 3), (1, 2, 2), (0, 1, 1)), (2, 8, 2, 3, 4)),
        (MaxPool((1, 1, 2), (2, 1, 2), (0, 0, 0)), (2, 8, 4, 1, 4)),
        (MaxPool((4,), (4,), (0,), True), (2, 8, 13)),
        (MaxPool((3,), (1,), (1,)), (2, 5, 9)),
    ],
)
def test_one_and_three_dimensions_with_ties_nan_and_infinities(pool, shape):
    x = noise(shape, seed=1).round().bfloat16()
    x[0, 0, 2:4], x[:, 1] = float("nan"), float("-inf")
    assert_picks_as_stock(pool, x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "window"),
    [((2, 32, 128, 128, 128), (2, 2, 0)), ((4, 64, 15, 56, 57), (3, 2, 1)), ((8, 64, 480_000), (4, 4, 0))],
)
def test_full_size_in_one_and_three_dimensions(shape, window):
    pool, x = MaxPool(*((each,) * (len(shape) - 2) for each in window)), noise(shape, seed=1).bfloat16()
    assert_picks_as_stock(pool, x)
    assert_repeats(lambda: both_ways(alone("max_pool", pool), x))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "window"), [((16, 64, 256, 256), (3, 2, 1)), ((64, 256, 20, 20), (5, 1, 2))])
def test_full_size_is_right_and_repeats(shape, window):
    pool, x = MaxPool(*((each, each) for each in window)), feature_map(*shape, dtype=torch.bfloat16)
    assert_picks_as_stock(pool, x)
    assert_repeats(lambda: both_ways(alone("max_pool", pool), x))
