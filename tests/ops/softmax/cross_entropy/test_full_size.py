"""What only a GPU can show: races, 64-bit offsets, and waiting."""

import pytest
import torch
import torch.nn.functional as F

import convweld as cw
from convweld.bench.cross_entropy import LARGE, OTHERS
from tests.ops.softmax.cross_entropy.helpers import both_ways, labels_for, sample, weights_for
from tests.support.checks import assert_conforms, assert_repeats, backends

pytestmark = pytest.mark.gpu


@pytest.mark.full_size
@pytest.mark.parametrize("case", [*LARGE, *OTHERS], ids=lambda case: case.name)
def test_right_and_the_same_bits_ten_times(case):
    logits, labels = case.sample()

    def run(function, logits):
        with torch.autocast("cuda", torch.bfloat16):
            return both_ways(function, logits, labels, label_smoothing=case.smoothing)

    with cw.record() as calls:
        assert_repeats(lambda: run(cw.cross_entropy, logits))
    assert backends(calls, "cross_entropy") == {"triton"}
    sides = run(cw.cross_entropy, logits), run(F.cross_entropy, logits), run(F.cross_entropy, logits.double())
    for found in zip(*sides, strict=True):
        assert_conforms(*found)


@pytest.mark.full_size
@pytest.mark.parametrize("classes", [21, 50257])
def test_more_than_two_billion_elements(classes):
    """The logits are a block repeated, so the last rows must equal the first, bit for bit."""
    block = sample(8, classes, dtype=torch.bfloat16)
    labels, repeats = labels_for(block), 2**31 // block.numel() + 2
    logits = block.repeat(repeats, 1).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        loss = cw.cross_entropy(logits, labels.repeat(repeats))
    (gradient,) = torch.autograd.grad(loss * repeats, logits)
    expected = F.cross_entropy(wide := block.float().requires_grad_(), labels)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient[:8], torch.autograd.grad(expected, wide)[0].bfloat16())
    assert torch.equal(gradient[-8:], gradient[:8])


def test_runs_in_a_cuda_graph_and_so_never_waits_for_the_host():
    logits = sample(64, 21, 8, 8)
    labels, weight = labels_for(logits), weights_for(logits)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_ways(cw.cross_entropy, logits, labels, weight)
    with torch.cuda.graph(graph, stream=stream):
        replayed = both_ways(cw.cross_entropy, logits, labels, weight)
    labels.copy_(labels_for(logits, -100))
    graph.replay()
    torch.testing.assert_close(replayed, both_ways(F.cross_entropy, logits, labels, weight))
