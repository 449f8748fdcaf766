"""A max-pool joins the norm before it in one and three dimensions too."""

import pytest
import torch.nn.functional as F

import convweld as cw
from convweld.graph.nodes import Graph, Node
from convweld.graph.region import Region
from convweld.ops.elementwise.activations import Activation
from convweld.ops.norm.problem import NormSettings
from convweld.ops.pool.problem import MaxPool
from tests.support.checks import assert_conforms, assert_repeats, ran
from tests.support.regions import both_ways
from tests.support.training import noise

VECTORS = ("running_mean", "running_var", "weight", "bias")


def assert_joins_and_is_right(pool, shape):
    """Returns a function that runs it again."""
    vectors = {role: noise(shape[1:2], seed) for seed, role in enumerate(VECTORS)}
    vectors["running_var"] = vectors["running_var"].abs() + 0.5
    roles = {role: role for role in ("x", *VECTORS, "momentum", "eps")}
    graph = Graph((
        Node("norm", roles, "normed", NormSettings(False)),
        Node("activation", {"x": "normed"}, "active", Activation("relu")),
        Node("max_pool", {"x": "active"}, "y", pool),
    ))  # fmt: skip
    region, scalars = Region(graph), [{"momentum": 0.0, "eps": 1e-5}[name] for name in graph.scalars]

    def ours(x):
        with cw.backend("triton"):
            return region([{"x": x, **vectors}[name] for name in graph.inputs], scalars)

    def stock(x):
        normed = F.batch_norm(x, *(vector.to(x.dtype) for vector in vectors.values()))
        return getattr(F, f"max_pool{x.dim() - 2}d")(normed.relu(), *pool[:3], 1, pool.ceil_mode)

    x = noise(shape, seed=5).bfloat16().float()  # coarse, so that rounding in the norm makes no new ties
    with cw.record() as calls:
        found = both_ways(ours, x)
    assert ran(calls, "batch_norm") == {("triton", "norm_pool"), ("triton", "norm_pool_input_gradient")}
    for sides in zip(found, both_ways(stock, x), both_ways(stock, x.double()), strict=True):
        assert_conforms(*sides)
    return lambda: both_ways(ours, x)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (MaxPool((2, 2, 2), (2, 2, 2), (0, 0, 0)), (2, 8, 5, 2, 3)),
        (MaxPool((3, 3, 3), (2, 2, 2), (1, 1, 1), True), (2, 5, 4, 3, 2)),
        (MaxPool((1, 3, 2), (1, 2, 3), (0, 1, 0)), (2, 8, 2, 3, 5)),
        (MaxPool((3,), (2,), (1,)), (2, 8, 9)),
    ],
)
def test_other_ranks(pool, shape):
    assert_joins_and_is_right(pool, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1)])
def test_full_size_is_right_and_repeats(window):
    assert_repeats(assert_joins_and_is_right(MaxPool(*((each,) * 3 for each in window)), (2, 32, 63, 64, 65)))
