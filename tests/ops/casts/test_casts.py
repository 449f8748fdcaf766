"""Many weights in one launch get the bits that PyTorch's copies give."""

import pytest
import torch

from convweld.ops.casts.passes import OP
from convweld.ops.casts.problem import CastsProblem, walk
from convweld.ops.common.slots import SLOTS
from convweld.runtime.device import describe
from convweld.runtime.memory import Form, allocate, form_of, map_form, table_form
from convweld.runtime.precompile import planning_for
from convweld.runtime.registry import registry
from tests.support.checks import DEVICE, assert_repeats
from tests.support.targets import DEVICES, assert_compiles

SHAPES = [(5, 7, 1, 1), (9, 130, 3, 3), (1, 3, 2, 5), (1025, 1, 1, 1), (4, 6, 3, 3, 3), (33, 1, 3, 3), (3, 5, 4)]


def planned(weights, targets, backend="triton"):
    problem = CastsProblem(describe(weights[0].device), tuple(map(form_of, weights)), tuple(targets))
    return registry.plan(OP, "copies", problem, backend, strict=True).run


def assert_copies(weights, targets, backend="triton"):
    plan = planned(weights, targets, backend)
    assert plan.kernel == ("cast_weights" if backend == "triton" else "copies")
    for weight, form, found in zip(weights, targets, plan(*weights), strict=True):
        assert form_of(found) == form and torch.equal(found, allocate(form, weight.device).copy_(weight))


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.float16, torch.float16)])
@pytest.mark.parametrize("count", [2, SLOTS])
def test_any_number_of_weights_in_either_layout(count, dtypes, backend):
    shapes = (SHAPES * SLOTS)[:count]
    forms = [
        (map_form(shape, dtypes[0]) if index >= 9 else table_form(*shape, dtype=dtypes[0]))
        for index, shape in enumerate(shapes)
    ]
    weights = [allocate(form, torch.device(DEVICE)).normal_() for form in forms]
    assert_copies(weights, [map_form(shape, dtypes[1]) for shape in shapes], backend)


def test_depthwise_filters_go_innermost_from_any_address():
    weights = [torch.randn(24 * 25 + start, device=DEVICE)[start:].view(24, 1, 5, 5) for start in (0, 1, 3)]
    assert_copies(weights, [Form((24, 1, 5, 5), (1, 24, 120, 24), torch.bfloat16)] * 3)


@pytest.mark.parametrize(
    "weight",
    [
        torch.empty(8, 12, 3, 3)[:, :6],
        torch.empty(16, 6, 3, 3)[::2],
        torch.empty(8, 6, 3, 3).transpose(2, 3),
        torch.empty(1, 6, 3, 3).expand(8, -1, -1, -1),
        torch.empty(2**14, 2**13, 1, 1, device="meta"),
    ],
)
def test_other_weights_are_left_out(weight):
    assert walk(form_of(weight), map_form(weight.shape, torch.bfloat16)) is None


def two_groups():
    for shapes in SHAPES[:3], SHAPES[2:]:
        weights = [torch.empty(shape, device="meta") for shape in shapes]
        planned(weights, [map_form(shape, torch.bfloat16) for shape in shapes])(*weights)


def test_compiles_once_for_all_sizes():
    with planning_for(DEVICES["sm_90"]) as listing:
        two_groups()
    sizes = (each for launch, _ in listing.launches for each in launch.arguments.values() if isinstance(each, tuple))
    assert {(len(each), size % 16) for each in sizes for size in each} == {(SLOTS, 0)}
    assert assert_compiles(two_groups, "sm_90") == {"cast_weights"}


@pytest.mark.gpu
def test_full_size_weights_give_the_same_bits_every_time():
    shapes = [(512, 512, 3, 3), (2048, 512, 1, 1), (320, 320, 3, 3, 3), (64, 64, 3, 3)] * 4
    weights = [torch.randn(shape, device=DEVICE) for shape in shapes]
    targets = [map_form(shape, torch.bfloat16) for shape in shapes]
    assert_copies(weights, targets)
    plan = planned(weights, targets)
    assert_repeats(lambda: plan(*weights))
