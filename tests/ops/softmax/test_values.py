"""Infinities, NaN, extremes and tensors with nothing in them."""

import math

import pytest
import torch

import convweld as cw
from convweld.ops.softmax import api
from tests.ops.softmax.helpers import BACKENDS, OPS, both_ways, sample
from tests.support.checks import DEVICE, backends, errors, ran

INF, NAN = math.inf, math.nan


def run(op, backend, x, *arguments):
    with cw.backend(backend), cw.record() as calls:
        result = getattr(api, op)(torch.as_tensor(x, device=DEVICE), *arguments)
    assert backends(calls, op) == {backend}
    return result


def assert_equal(found, expected, **tolerances):
    expected = torch.as_tensor(expected, dtype=found.dtype, device=DEVICE)
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_infinities_and_nan(dtype, backend):
    rows = torch.tensor([[-INF, -INF], [-INF, 0], [0, INF], [0, NAN], [INF, NAN]], dtype=dtype)
    void = [NAN, NAN]
    assert_equal(run("logsumexp", backend, rows, 1), [-INF, 0, INF, NAN, NAN])
    assert_equal(run("softmax", backend, rows, 1), [void, [0, 1], void, void, void])
    assert_equal(run("log_softmax", backend, rows, 1), [void, [-INF, 0], void, void, void])


@pytest.mark.parametrize("op", OPS)
def test_gradients_at_infinities_and_nan(op):
    x = torch.tensor([[-INF, -INF], [-INF, 0], [0, INF], [0, NAN], [1, 2]], device=DEVICE)
    grad = torch.randn_like(getattr(torch, op)(x, 1))
    with cw.backend("triton"):
        found = both_ways(getattr(api, op), x, grad, 1)[1]
    assert_equal(found, both_ways(getattr(torch, op), x, grad, 1)[1])


@pytest.mark.parametrize(
    ("op", "schedule"), [("logsumexp", "split"), ("softmax", "staggered"), ("log_softmax", "streamed")]
)
def test_long_rows_with_infinities_and_nan(op, schedule, force):
    force(schedule, rows=1)
    x = sample(4, 211)
    x[:, :150] = -INF
    x[1], x[2, 0], x[3, 5] = -INF, INF, NAN
    with cw.backend("triton"), cw.record() as calls:
        found = getattr(api, op)(x, 1)
    assert ran(calls, op) == {("triton", f"{schedule}_rows")}
    assert not found[0].isnan().any()
    assert_equal(found, getattr(torch, op)(x, 1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_extremes(backend):
    lowest, highest = torch.finfo().min, torch.finfo().max
    assert_equal(run("log_softmax", backend, [0.0, -100.0]), [0, -100])
    assert_equal(run("log_softmax", backend, [1e6] * 3), [-1.098612] * 3)
    assert_equal(run("softmax", backend, [[lowest, lowest], [lowest, highest]]), [[0.5, 0.5], [0, 1]])
    assert_equal(run("softmax", backend, [0.0, -90.0]), [1, math.exp(-90)], rtol=1e-4, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("shape", "dim"), [((0, 5), 1), ((0, 5), 0), ((3, 0), 1), ((), 0), ((), -1), ((1, 1), 0)])
@pytest.mark.parametrize("op", OPS)
def test_empty_and_single(op, shape, dim, backend):
    x = sample(*shape)
    grad = torch.randn_like(getattr(torch, op)(x, dim))
    with cw.backend(backend), cw.record() as calls:
        found = both_ways(getattr(api, op), x, grad, dim)
    assert backends(calls, op) == {backend}
    torch.testing.assert_close(found, both_ways(getattr(torch, op), x, grad, dim))


@pytest.mark.parametrize("backend", BACKENDS)
def test_logsumexp_over_everything(backend):
    x = sample(2, 3, 4)
    exact = x.flatten().logsumexp(0)
    assert_equal(run("logsumexp", backend, x), exact)
    assert_equal(run("logsumexp", backend, x, None, True), exact.view(1, 1, 1))
    assert_equal(run("logsumexp", backend, x[0, 0, 0]), x[0, 0, 0])
    assert_equal(run("logsumexp", backend, x[:0]), -INF)


def test_integers():
    counts = torch.tensor([[1, 5, 2]], device=DEVICE)
    assert_equal(run("logsumexp", "triton", counts, 1), torch.logsumexp(counts, 1))
    assert run("logsumexp", "triton", counts > 1, 1).dtype == torch.float32
    assert_equal(run("softmax", "triton", counts, 1, torch.float32), torch.softmax(counts, 1, torch.float32))


def test_logsumexp_gradient_does_not_inherit_the_rounding_of_the_result():
    x = sample(8, 64, dtype=torch.bfloat16)
    grad = torch.randn_like(x[:, 0])
    with cw.backend("triton"):
        ours = both_ways(api.logsumexp, x, grad, 1)[1]
    stock, exact = (both_ways(torch.logsumexp, given, grad, 1)[1] for given in (x, x.double()))
    assert errors(ours, exact)[1] < 2**-8 < errors(stock, exact)[1]
