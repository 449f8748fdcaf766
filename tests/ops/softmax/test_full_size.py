"""What only a GPU can show: races, 64-bit offsets, streams and graphs."""

import pytest
import torch

import convweld as cw
from convweld.bench.softmax import LARGE, Case
from convweld.ops.softmax import api
from tests.ops.softmax.helpers import OPS, both_ways, check, sample
from tests.support.checks import assert_repeats, ran

pytestmark = pytest.mark.gpu

AWKWARD = [
    Case((70001, 21), 1, "float16"),
    Case((700, 30001), 1, "bfloat16"),
    Case((33, 1000003), 1, "float32"),
    Case((600, 9001), 1, "float64"),
    Case((300001, 3), 0, "float32"),
    Case((600, 1500, 49), 1, "float16"),
    Case((4, 150, 65, 65), 1, "bfloat16", channels_last=True),
]


@pytest.mark.parametrize("case", [*LARGE, *AWKWARD], ids=lambda case: case.name)
def test_right_and_the_same_bits_ten_times(case):
    rows = min(case.shape[0], 1024) if case.shape[-1] > 50000 and len(case.shape) == 2 else case.shape[0]
    x = case.sample()
    for op in OPS:
        check(op, x[:rows], case.dim)  # float64 copies of the largest would crowd out other workers
        grad = torch.randn_like(getattr(torch, op)(x, case.dim))
        assert_repeats(lambda: both_ways(getattr(api, op), x, grad, case.dim))  # noqa: B023
        torch.cuda.empty_cache()


@pytest.mark.parametrize("channels", [65, 150, 256])
def test_logsumexp_streams_a_large_maps_channels(channels):
    x = Case((16, channels, 136, 136), 1, "bfloat16").sample()
    assert check("logsumexp", x, 1)[0] == "streamed_columns"


@pytest.mark.full_size
def test_more_than_four_billion_elements():
    """The tensor is a block repeated, so the last rows must equal the first, bit for bit."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    for length, kernel in ((197, "resident_rows"), (50257, "staggered_rows")):
        block = sample(8, length, dtype=torch.bfloat16)
        x = block.repeat(2**32 // block.numel() + 2, 1)
        with cw.record() as calls:
            output, slope = both_ways(api.softmax, x, x, 1)
        assert ran(calls, "softmax") == {("triton", kernel)}
        torch.testing.assert_close(output[:8], block.softmax(1))
        assert torch.equal(output[-8:], output[:8]) and torch.equal(slope[-8:], slope[:8]) and slope[-8:].any()
        del output, slope
    x[-1, -1] = 40
    exact = (block.double().exp().sum() * (len(x) // 8) + x[-1, -1].double().exp()).log()
    assert abs(api.logsumexp(x) - exact) < 0.2
    assert api.softmax(x.view(-1))[-1] > 0.9
    assert api.softmax(x, 0)[-1, -1] > 0.9
    del x
    torch.cuda.empty_cache()


def test_staggered_rows_in_a_graph_and_on_two_streams():
    x = sample(512, 50257, dtype=torch.bfloat16)
    with cw.record() as calls:
        expected = api.softmax(x)
    assert ran(calls, "softmax") == {("triton", "staggered_rows")}
    graph, given = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        replayed = api.softmax(given)
    graph.replay()
    given.copy_(x)
    graph.replay()
    torch.cuda.synchronize()
    outputs = [replayed]
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        with torch.cuda.stream(stream):
            outputs.append(api.softmax(x))
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs)
