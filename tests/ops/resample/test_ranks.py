"""Upsampling and average pools in one and three dimensions, against stock."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume
from hypothesis import strategies as st

import convweld as cw
from convweld.graph.nodes import Add, Graph, Node
from convweld.graph.region import Region
from convweld.ops.resample.axes import LONGEST_SIDE
from convweld.ops.resample.problem import AdaptivePool, AveragePool, Resize
from tests.support.checks import assert_conforms, assert_repeats, backends
from tests.support.properties import for_each
from tests.support.regions import alone, both_ways, on_our_kernels
from tests.support.training import noise


def any_map(*shape, dtype=torch.float32):
    return (noise(shape, seed=1) * 1.7 + 0.6).to(dtype)


def assert_like_stock(primitive, settings, x, stock):
    """Stock runs in float32 and is rounded once, since the CPU lacks some of these in 16 bits."""
    found = on_our_kernels(primitive, settings, x, "upsample" if primitive == "interpolate" else "pool")
    rounded = [each.to(x.dtype) for each in both_ways(stock, x.float())]
    for sides in zip(found, rounded, both_ways(stock, x.double()), ("output", "gradient"), strict=True):
        assert_conforms(*sides)


def assert_resizes_like_stock(settings, x):
    mode, corners, size, factor, _ = settings
    assert_like_stock("interpolate", settings, x, lambda x: F.interpolate(x, size, factor, mode, corners or None))


@pytest.mark.parametrize(
    ("settings", "shape", "dtype"),
    [
        (Resize("nearest", factor=(2.0, 2.0, 2.0)), (2, 8, 3, 2, 3), torch.float16),
        (Resize("nearest-exact", size=(4, 2, 5)), (2, 3, 3, 4, 2), torch.float32),
        (Resize("trilinear", factor=(2.0, 2.0, 2.0)), (2, 8, 3, 2, 3), torch.bfloat16),
        (Resize("trilinear", True, factor=(2.0, 2.0, 2.0)), (2, 8, 3, 3, 3), torch.float32),
        (Resize("nearest", factor=(1.0, 2.0, 2.0)), (2, 8, 2, 2, 3), torch.float32),
        (Resize("trilinear", factor=(1.5, 0.7, 1.0)), (2, 20, 7, 3, 2), torch.float32),
        (Resize("trilinear", size=(7, 7, 7)), (1, 8, 1, 1, 2), torch.float32),  # backward takes a launch an axis
        (Resize("trilinear", True, size=(1, 3, 2)), (2, 8, 4, 2, 3), torch.float32),
        (Resize("nearest", factor=(3.0,)), (2, 8, 7), torch.bfloat16),
        (Resize("nearest-exact", size=(5,)), (2, 3, 13), torch.float32),
        (Resize("linear", factor=(2.5,)), (2, 5, 7), torch.float32),
        (Resize("linear", True, size=(20,)), (2, 8, 7), torch.float16),
    ],
)
def test_upsampling(settings, shape, dtype):
    assert_resizes_like_stock(settings, any_map(*shape, dtype=dtype))


@pytest.mark.parametrize(("corners", "depth", "factor"), [(False, 9, 1.25), (True, 6, 1.7)])
def test_a_cell_of_planes_reaches_all_that_it_needs(corners, depth, factor):
    settings = Resize("trilinear", corners, factor=(factor, 1.0, 1.0))
    assert_resizes_like_stock(settings, any_map(2, 8, depth, 1, 1))


def test_a_nan_stays_out_of_the_other_planes_of_its_cell():
    x = any_map(1, 8, 4, 1, 1)
    x[0, 0, 2] = float("nan")
    out = alone("interpolate", Resize("trilinear", factor=(2.0, 1.0, 1.0)))
    with cw.backend("triton"), cw.record() as calls:
        assert out(x).isnan().nonzero()[:, 2].tolist() == [3, 4, 5, 6]
    assert backends(calls, "upsample") == {"triton"}


def test_an_add_and_a_second_gradient_join_trilinear_upsampling():
    factor = (2.0, 1.0, 1.0)

    def stock(x):
        return F.interpolate(x, None, factor, "trilinear") + F.interpolate(x, None, factor, "nearest")

    for modes in ("trilinear", "nearest"), ("nearest", "trilinear"):
        nodes = [Node("interpolate", {"x": "x"}, mode, Resize(mode, factor=factor)) for mode in modes]
        region = Region(Graph((*nodes, Node("add", dict(zip("xz", modes, strict=True)), "y", Add()))))
        x = any_map(2, 8, 3, 1, 2)
        with cw.backend("triton"), cw.record() as calls:
            found = both_ways(lambda x, region=region: region([x], []), x)
        assert backends(calls, "upsample") == {"triton"}
        for sides in zip(found, both_ways(stock, x), both_ways(stock, x.double()), strict=True):
            assert_conforms(*sides)


@pytest.mark.parametrize("axes", [1, 3])
def test_any_average_pool(axes):
    """Unlike the others, stock's 3-D pool wants a window to fit the map before padding."""
    axis = st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(1, 3), st.integers(0, 1))

    def check(case):
        spare, size, stride, padding = zip(*case[0], strict=True)
        assume(max(size) > 1)
        padding = tuple(min(pad, taps // 2) for pad, taps in zip(padding, size, strict=True))
        settings = AveragePool(size, stride, padding, *case[1:])
        x = any_map(2, 8, *(taps + more for taps, more in zip(size, spare, strict=True)))
        assert_like_stock("avg_pool", settings, x, lambda x: getattr(F, f"avg_pool{axes}d")(x, *settings))

    for_each(st.tuples(st.tuples(*[axis] * axes), st.booleans(), st.booleans()), check, examples=4)


@pytest.mark.parametrize(
    ("sides", "size"), [((5, 2, 4), (3, None, 3)), ((9, 10, 7), (2, 1, 1)), ((11,), (4,)), ((3,), (7,))]
)
def test_adaptive_pools(sides, size):
    stock = getattr(F, f"adaptive_avg_pool{len(sides)}d")
    assert_like_stock("avg_pool", AdaptivePool(size), any_map(2, 8, *sides), lambda x: stock(x, size))


@pytest.mark.parametrize(
    ("primitive", "settings", "side", "stock"),
    [
        ("interpolate", Resize("linear", size=(9,)), LONGEST_SIDE + 1, lambda x: F.interpolate(x, 9, mode="linear")),
        ("avg_pool", AdaptivePool((2**15,)), 2**16, lambda x: F.adaptive_avg_pool1d(x, 2**15)),
    ],
)
def test_sides_too_long_for_32_bits_are_left_to_stock(primitive, settings, side, stock):
    x = any_map(1, 1, side)
    with cw.backend("triton"), cw.record() as calls:
        assert torch.equal(alone(primitive, settings)(x), stock(x))
    assert {call.backend for call in calls} == {"reference"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (Resize("trilinear", factor=(2.0, 2.0, 2.0)), (2, 32, 64, 64, 64)),
        (Resize("trilinear", True, factor=(2.0, 2.0, 2.0)), (2, 21, 33, 40, 47)),
        (Resize("nearest", factor=(2.0, 2.0, 2.0)), (2, 32, 64, 64, 64)),
        (Resize("linear", factor=(4.0,)), (4, 32, 480_000)),
    ],
)
def test_full_size_is_right_and_repeats(settings, shape):
    x = any_map(*shape, dtype=torch.bfloat16)
    assert_resizes_like_stock(settings, x)
    assert_repeats(lambda: both_ways(alone("interpolate", settings), x))


@pytest.mark.gpu
@pytest.mark.parametrize(("side", "out_side"), [(480_000, 1_323_000), (3_000_001, LONGEST_SIDE - 1)])
def test_a_long_side_takes_stocks_pixels_and_loses_no_gradient(side, out_side):
    x = torch.arange(side, device="cuda").float().view(1, 1, side)
    out, gradient = on_our_kernels("interpolate", Resize("nearest", size=(out_side,)), x, "upsample")
    assert torch.equal(out, F.interpolate(x, out_side))
    incoming = (noise(out.shape, seed=2) + 0.3).bfloat16().float()
    torch.testing.assert_close(gradient, torch.zeros_like(x).index_add_(2, out.flatten().long(), incoming))
