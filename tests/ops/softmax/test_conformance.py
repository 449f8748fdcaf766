"""Values and gradients on every back end, and on every schedule of ours."""

import pytest
import torch

from tests.ops.softmax.helpers import BACKENDS, OPS, check, sample
from tests.support.checks import FLOATS

LONG = [(op, schedule) for op in OPS for schedule in ("streamed", "split", "staggered")][:-1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_every_back_end_and_dtype(op, dtype, backend):
    check(op, sample(5, 48, dtype=dtype), -1, backend=backend)


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "kernel"),
    [
        ((9, 197), -1, torch.bfloat16, "resident_rows"),
        ((1, 515), 1, torch.float16, "resident_rows"),
        ((4, 515), 1, torch.float32, "resident_rows"),
        ((70, 10), 1, torch.float16, "resident_rows"),
        ((2, 3, 4, 5), 1, torch.float32, "resident_columns"),
        ((2, 90, 2, 6), -3, torch.bfloat16, "resident_columns"),
    ],
)
@pytest.mark.parametrize("op", OPS)
def test_rows_held_on_chip(op, shape, dim, dtype, kernel):
    forward, backward = check(op, sample(*shape, dtype=dtype), dim)
    assert forward == kernel
    assert backward == (kernel.replace("resident", "mapped") if op == "logsumexp" else kernel)


@pytest.mark.parametrize(("op", "schedule"), LONG)
def test_long_odd_rows(op, schedule, force):
    force(schedule, rows=1)
    assert check(op, sample(2, 211, dtype=torch.float16), 1)[0] == f"{schedule}_rows"


@pytest.mark.parametrize(("op", "schedule"), [case for case in LONG if case[1] != "staggered"])
def test_long_columns(op, schedule, force):
    force(schedule, rows=8)
    assert check(op, sample(2, 150, 6), 1)[0] == f"{schedule}_columns"


def test_a_row_of_65537():
    assert check("softmax", sample(1, 65537, dtype=torch.bfloat16), -1) == ("split_rows", "split_rows")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), (torch.float64, torch.bfloat16)],
)
def test_dtype_casts_first(stored, dtype, backend):
    check("softmax", sample(3, 77, dtype=stored), -1, dtype, backend=backend)
    check("log_softmax", sample(3, 8, dtype=stored), -1, dtype, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dim", "keepdim"), [((0, 2), True), ([-1, 1], False), ((1, 2), False), ((0, 1, 2, 3), False), ((0, 2, 3), True)]
)
def test_logsumexp_over_several_axes_needs_no_copy(dim, keepdim, backend):
    assert "copy" not in "".join(check("logsumexp", sample(3, 5, 2, 8), dim, keepdim, backend=backend))


def test_logsumexp_over_alternating_axes():
    kernels = check("logsumexp", sample(2, 3, 2, 2, 3), (0, 2, 4))
    assert kernels == ("resident_rows_after_copy", "mapped_rows_after_copy")


@pytest.mark.parametrize("layouts", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_channels_last_needs_no_copy(op, layouts):
    x, grad = (
        tensor.contiguous(memory_format=torch.channels_last) if last else tensor
        for tensor, last in zip((sample(2, 5, 3, 4), torch.randn_like(sample(2, 5, 3, 4))), layouts, strict=True)
    )
    assert check(op, x, 1, grad=grad) == ("resident_columns", "resident_columns")


VIEWS = {
    "shifted tokens": lambda: sample(2, 4, 67)[:, :-1],
    "padded vocabulary": lambda: sample(3, 80)[:, :67],
    "every other": lambda: sample(3, 40)[:, ::2],
    "transposed": lambda: sample(40, 6).t(),
    "broadcast": lambda: sample(1, 24).expand(4, 24),
    "overlapping": lambda: sample(30).unfold(0, 12, 1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("op", ["softmax", "logsumexp"])
def test_views_need_no_copy(op, view):
    assert "copy" not in "".join(check(op, VIEWS[view](), -1))


@pytest.mark.parametrize("length", [32, 67])
@pytest.mark.parametrize("op", OPS)
def test_unaligned_storage_after_an_aligned_call(op, length):
    x, grad = sample(3 * length + 1), torch.randn_like(sample(3 * length + 1))
    for start in (0, 1):
        rows = x[start:][: 3 * length].view(3, length)
        slopes = grad[start:][:3] if op == "logsumexp" else grad[start:][: 3 * length].view(3, length)
        check(op, rows, -1, grad=slopes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient_of_a_sum(backend):
    one = torch.ones_like(sample(1))
    assert "copy" not in check("log_softmax", sample(3, 2, 67), -1, grad=one.expand(3, 2, 67), backend=backend)[1]
    check("logsumexp", sample(3, 2, 16), -1, grad=one.expand(3, 2), backend=backend)
