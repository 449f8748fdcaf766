"""Every kind of target, option, layout and schedule, against stock."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import convweld as cw
from tests.ops.softmax.cross_entropy.helpers import (
    BACKENDS,
    both_ways,
    check,
    classes_last,
    labels_for,
    probabilities_for,
    sample,
    weights_for,
)
from tests.support.checks import DEVICE, FLOATS
from tests.support.properties import for_each

REDUCTIONS = ("mean", "sum", "none")
# By the kernels that they take forward and backward: shape, and whether classes are innermost.
LAYOUTS = {
    "few classes": ((2, 21, 4, 6), True, ("resident_rows", "packed_rows")),
    "two classes, odd rows": ((3, 2, 3, 5, 7), True, ("resident_rows", "packed_rows")),
    "edges": ((2, 150, 9), True, ("resident_rows", "mapped_rows")),
    "aligned": ((5, 1000), True, ("resident_rows", "mapped_rows")),
    "long": ((3, 20011), True, ("streamed_rows", "mapped_rows")),
    "columns": ((2, 5, 7, 6), False, ("resident_columns", "mapped_columns")),
    "long columns": ((2, 3001, 12), False, ("streamed_columns", "mapped_columns")),
}


def logits_of(layout, dtype=torch.float32):
    shape, is_last, _ = LAYOUTS[layout]
    return classes_last(sample(*shape, dtype=dtype)) if is_last else sample(*shape, dtype=dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_schedule(layout, dtype):
    logits, kernels = logits_of(layout, dtype), LAYOUTS[layout][2]
    weight, probabilities = weights_for(logits), torch.empty_like(logits).copy_(probabilities_for(logits))
    assert check(logits, labels_for(logits, -100)) == kernels
    assert (
        check(logits, labels_for(logits, 1), weight, ignore_index=1, reduction="none", label_smoothing=0.2) == kernels
    )
    assert check(logits, probabilities, weight, label_smoothing=0.1) == kernels


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_each_option(backend, reduction):
    logits = classes_last(sample(2, 6, 4))
    targets = labels_for(logits, 255), probabilities_for(logits)
    for target, weight, smoothing in itertools.product(targets, (None, weights_for(logits)), (0.0, 0.3)):
        ignoring = {} if target.is_floating_point() else {"ignore_index": 255}
        check(logits, target, weight, backend=backend, reduction=reduction, label_smoothing=smoothing, **ignoring)


def test_the_most_classes():
    logits = sample(2, 262144, dtype=torch.bfloat16)
    assert check(logits, torch.tensor([0, 262143], device=DEVICE)) == ("streamed_rows", "mapped_rows")


def test_a_program_takes_several_groups_of_rows(monkeypatch):
    monkeypatch.setattr("convweld.ops.softmax.cross_entropy.launch._PROGRAMS", 1)
    logits = sample(60000 if DEVICE == "cuda" else 1200, 21)
    for reduction in "mean", "none":
        check(logits, labels_for(logits, -100), weights_for(logits), reduction=reduction)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_row(backend):
    logits, label = sample(7), torch.tensor(3, device=DEVICE)
    for target, reduction in itertools.product((label, logits.flip(0).softmax(0)), ("mean", "none")):
        check(logits, target, backend=backend, reduction=reduction)


def test_byte_labels():
    logits = sample(9, 200)
    check(logits, labels_for(logits, 255).byte(), ignore_index=255)


VIEWS = {
    "padded classes": lambda: sample(6, 104)[:, :97],
    "unaligned": lambda: sample(6 * 72 + 1)[1:].view(6, 72),
    "shifted tokens": lambda: sample(3, 5, 70)[:, :-1].transpose(1, 2),
    "time first": lambda: sample(5, 3, 12).permute(1, 2, 0),
    "broadcast": lambda: sample(1, 9, 4).expand(3, 9, 4),
    "cropped": lambda: sample(2, 5, 6, 6)[:, :, 1:, 2:],
    "transposed": lambda: sample(2, 5, 4, 3).transpose(2, 3),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(view):
    logits = VIEWS[view]()
    labels, weight = (torch.stack([each] * 2, -1)[..., 1] for each in (labels_for(logits), weights_for(logits)))
    forward, _ = check(logits, labels, weight, reduction="none")
    assert forward.endswith("_after_copy") == (view in ("cropped", "transposed"))
    check(logits, probabilities_for(logits)[:1].expand(logits.shape))


def test_the_gradient_is_laid_out_like_the_probabilities_or_else_the_logits():
    logits = classes_last(sample(2, 5, 3, 4))
    for backend in BACKENDS:
        with cw.backend(backend):
            assert both_ways(cw.cross_entropy, logits, labels_for(logits))[1].stride() == logits.stride()
            assert both_ways(cw.cross_entropy, logits, probabilities_for(logits))[1].is_contiguous()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["few classes", "edges", "long", "columns"])
def test_special_values(backend, layout):
    """A class at a time: masked, in every row; then in single rows +inf, NaN, and nothing but −inf."""
    logits = logits_of(layout)
    rows = logits.movedim(1, -1)
    rows[..., 0] = -torch.inf
    labels = labels_for(logits).clamp(min=1)
    check(logits, labels, backend=backend)
    first, second, third = (index for index in itertools.islice(itertools.product(*map(range, labels.shape)), 3))
    rows[first][-1], rows[second][-1], rows[third] = torch.inf, torch.nan, -torch.inf
    for smoothing in 0.0, 0.1:
        with cw.backend(backend):
            ours = both_ways(cw.cross_entropy, logits, labels, reduction="none", label_smoothing=smoothing)
        stock = both_ways(F.cross_entropy, logits, labels, reduction="none", label_smoothing=smoothing)
        torch.testing.assert_close(ours, stock, equal_nan=True)


@pytest.mark.parametrize("layout", ["few classes", "edges", "long"])
@pytest.mark.parametrize("offset", [1e7, -1e9, -3e38])
def test_large_logits_keep_their_differences(layout, offset):
    logits = logits_of(layout) + offset
    check(logits, labels_for(logits), label_smoothing=0.1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["few classes", "edges", "columns"])
@pytest.mark.parametrize("excess", [-1, 0, 2**32])
def test_a_label_out_of_range_voids_its_row(backend, layout, excess):
    """The last would pass for class 0 if it were cut to 32 bits."""
    logits = logits_of(layout)
    labels = labels_for(logits)
    labels.view(-1)[1] = excess or logits.shape[1]
    wrong = labels == labels.view(-1)[1]
    with cw.backend(backend):
        losses, gradient = both_ways(cw.cross_entropy, logits, labels, weights_for(logits) * 0, reduction="none")
        assert torch.equal(losses.isnan(), wrong)
        assert torch.equal(gradient.isnan(), wrong.unsqueeze(1).expand_as(gradient))
        assert cw.cross_entropy(logits, labels).isnan()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_with_every_row_ignored_the_mean_is_nan_and_the_gradient_zero(backend, smoothing):
    logits, labels = sample(4, 6), torch.full((4,), -100, device=DEVICE)
    with cw.backend(backend):
        loss, gradient = both_ways(cw.cross_entropy, logits, labels, label_smoothing=smoothing)
    assert loss.isnan() and not gradient.any()
    torch.testing.assert_close(
        (loss, gradient), both_ways(F.cross_entropy, logits, labels, label_smoothing=smoothing), equal_nan=True
    )


def test_random_shapes_and_options():
    @st.composite
    def problems(draw):
        sides = draw(st.lists(st.integers(1, 5), max_size=3))
        shape = (draw(st.integers(4, 7)), draw(st.one_of(st.integers(2, 70), st.integers(2, 600))), *sides)
        flags = [draw(st.booleans()) for _ in range(3)]
        options = {
            "reduction": draw(st.sampled_from(REDUCTIONS)),
            "label_smoothing": draw(st.sampled_from([0, 0.1, 1])),
        }
        return shape, draw(st.permutations(range(len(shape)))), draw(st.sampled_from(FLOATS)), flags, options

    def agrees(problem):
        shape, order, dtype, (has_labels, is_weighted, is_permuted), options = problem
        torch.manual_seed(0)
        logits = torch.empty_permuted(shape, order if is_permuted else sorted(order), dtype=dtype, device=DEVICE)
        logits.copy_(sample(*shape, dtype=dtype))
        target = labels_for(logits, -100) if has_labels else probabilities_for(logits)
        check(logits, target, weights_for(logits) if is_weighted else None, **options)

    for_each(problems(), agrees, examples=30)
