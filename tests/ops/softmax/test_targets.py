"""What the rules choose on real devices, and that it compiles for them."""

import pytest
import torch

import convweld as cw
from convweld.ops.softmax import api
from convweld.runtime.precompile import planning_for
from tests.support.targets import DEVICES, assert_compiles


def call(op, shape, dim, dtype=torch.bfloat16, backward=False):
    x = torch.empty(shape, dtype=dtype, device="meta", requires_grad=backward)
    output = getattr(api, op)(x, dim)
    if backward:
        output.backward(torch.empty_like(output))


def workload():
    call("softmax", (1024, 197), 1)
    call("softmax", (65536, 50257), 1, backward=True)
    call("log_softmax", (512, 896, 48), 1, torch.float64)
    call("logsumexp", (64, 64, 4096), (0, 2), torch.float16, backward=True)


@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=pytest.mark.slow), "gfx942"])
def test_compiles(arch):
    assert assert_compiles(workload, arch) == {"softmax_rows", "softmax_matrix"}


@pytest.mark.parametrize(
    ("arch", "op", "shape", "dim", "kernel", "launches"),
    [
        ("sm_90", "softmax", (1048576, 32), 1, "resident_rows", 1),
        ("sm_90", "softmax", (8192, 8192), 1, "resident_rows", 1),
        ("sm_90", "softmax", (2048, 32768), 1, "streamed_rows", 1),
        ("sm_90", "softmax", (4096, 50257), 1, "staggered_rows", 1),
        ("gfx942", "softmax", (4096, 50257), 1, "streamed_rows", 1),
        ("sm_90", "softmax", (8, 4194304), 1, "split_rows", 2),
        ("sm_90", "softmax", (32, 21, 256, 256), 1, "resident_columns", 1),
        ("sm_90", "softmax", (8192, 8192), 0, "split_columns", 2),
        ("sm_90", "logsumexp", (64, 64), None, "resident_rows", 1),
        ("sm_90", "logsumexp", (4096, 50257), 1, "streamed_rows", 1),
        ("sm_90", "logsumexp", (4096, 50257), None, "split_rows", 2),
    ],
)
def test_rules(arch, op, shape, dim, kernel, launches):
    with planning_for(DEVICES[arch]) as listing, cw.record() as calls:
        call(op, shape, dim)
    assert [found.kernel for found in calls] == [kernel]
    assert len(listing.launches) == launches


def test_a_small_matrix_takes_the_launch_with_few_arguments():
    with planning_for(DEVICES["sm_90"]) as listing:
        for shape in ((2, 32, 64), (1, 1000), (32768, 1024)):
            call("softmax", shape, -1)
    assert [launch.kernel.__name__ for launch, _ in listing.launches] == [*["softmax_matrix"] * 2, "softmax_rows"]


@pytest.mark.parametrize("lengths", [range(100, 300), range(50000, 50200)])
def test_many_lengths_share_a_few_compilations(lengths):
    with planning_for(DEVICES["sm_90"]) as listing:
        for length in lengths:
            call("softmax", (1000 + length % 77, length), 1)
    assert len(listing.launches) == 200
    assert len({launch.arguments["F"] for launch, _ in listing.launches}) <= 10  # five buckets, peeled or not
