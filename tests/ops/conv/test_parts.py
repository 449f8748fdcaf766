"""The sum of a weight gradient's parts, into each layout that a weight can have."""

import pytest
import torch

from convweld.ops.conv.parts import sum_of_parts
from convweld.runtime.device import describe
from convweld.runtime.memory import form_of
from tests.support.checks import DEVICE

PLAIN, TURNED = "conv_weight_gradient_sum", "conv_weight_gradient_sum_turned"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("parts", "shape", "order", "kernel", "same_order"),
    [
        (5, (3, 136, 3, 3), (0, 1, 2, 3), TURNED, None),
        (1, (2, 33, 3, 3, 3), (0, 1, 2, 3, 4), TURNED, None),
        (8, (3, 7, 1, 2), (0, 1, 2, 3), TURNED, None),
        (5, (2, 8, 7, 7), (0, 1, 2, 3), PLAIN, False),
        (70, (2, 8, 3, 3), (0, 1, 2, 3), PLAIN, False),
        (5, (3, 8, 3, 3), (1, 0, 3, 2), PLAIN, False),
        (5, (3, 8, 1, 1), (1, 0, 2, 3), PLAIN, False),
        (5, (3, 33, 3, 3), (0, 2, 3, 1), PLAIN, True),
        (70, (5, 24, 1, 1), (0, 1, 2, 3), PLAIN, True),
    ],
)
def test_it_is_exact_on_whole_numbers(parts, shape, order, kernel, same_order, dtype):
    given = torch.randint(-3, 4, (parts, shape[0], *shape[2:], shape[1]), device=DEVICE).float()
    total = torch.empty_permuted(shape, order, dtype=dtype, device=DEVICE)
    launch = sum_of_parts(describe(total.device), parts, form_of(total))
    launch(given, total)
    assert (launch.kernel.__name__, launch.arguments.get("SAME_ORDER")) == (kernel, same_order)
    assert torch.equal(total, given.sum(0).movedim(-1, 1).to(dtype))
