"""Errors, dtypes, choice of back end, and PyTorch's own tools."""

import pytest
import torch
import torch.nn.functional as F

import convweld as cw
from convweld.ops.softmax.cross_entropy import autograd
from convweld.runtime.errors import InputError
from tests.ops.softmax.cross_entropy.helpers import (
    both_ways,
    classes_last,
    labels_for,
    probabilities_for,
    sample,
    weights_for,
)
from tests.support.checks import DEVICE, backends, ran

close = torch.testing.assert_close
LOGITS, LABELS = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"input": [1.0]}, "input: expected a tensor, got list"),
        ({"input": LOGITS.long()}, "input: expected float16"),
        ({"input": LOGITS[0, 0]}, "input: expected an axis of classes"),
        ({"target": LABELS[:, None]}, r"labels of shape \(2,\) or probabilities, got torch.int64 of shape \(2, 1\)"),
        ({"target": LABELS.int()}, "int64 or uint8 labels"),
        ({"target": LABELS.float()}, r"probabilities of shape \(2, 3\) or int64 labels"),
        ({"target": LABELS.to("meta")}, "target: expected it on cpu"),
        ({"target": LOGITS, "ignore_index": 0}, "probabilities have no label to ignore"),
        ({"weight": torch.ones(2)}, "weight: expected a float for each of the 3 classes"),
        ({"ignore_index": 0.5}, "ignore_index: expected a 64-bit int"),
        ({"ignore_index": 2**63}, "ignore_index: expected a 64-bit int"),
        ({"reduction": "average"}, "reduction: expected one of mean, sum, none"),
        ({"label_smoothing": 1.5}, "label_smoothing: expected a number from 0 to 1"),
        ({"label_smoothing": "0.1"}, "label_smoothing: expected a number from 0 to 1"),
    ],
)
def test_bad_arguments_raise_before_anything_runs(wrong, message):
    with cw.record() as calls, pytest.raises(InputError, match=message):
        cw.cross_entropy(**{"input": LOGITS, "target": LABELS, **wrong})
    assert not calls


@pytest.mark.parametrize(
    ("backend", "dtype", "chosen"),
    [
        (None, torch.float32, "triton" if DEVICE == "cuda" else "reference"),
        (None, torch.float64, "reference"),
        ("vendor", torch.float32, "vendor"),
    ],
)
def test_choice_of_back_end(backend, dtype, chosen):
    logits = sample(4, 8, dtype=dtype)
    labels = labels_for(logits)
    with cw.backend(backend), cw.record() as calls:
        close(both_ways(cw.cross_entropy, logits, labels), both_ways(F.cross_entropy, logits, labels))
    assert backends(calls, "cross_entropy") == {chosen}


def test_autocast_gives_float32_and_keeps_two_numbers_a_row():
    logits = sample(6, 40, dtype=torch.bfloat16).requires_grad_()
    labels, weight, saved = labels_for(logits), weights_for(logits).float(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same)
    with torch.autocast(DEVICE, torch.bfloat16):
        with cw.backend("triton"), hooks:
            loss = cw.cross_entropy(logits, labels, weight)
        assert loss.dtype == F.cross_entropy(logits, labels, weight).dtype == torch.float32
    close(loss, F.cross_entropy(logits.float(), labels, weight))
    given = {tensor.data_ptr() for tensor in (logits, labels, weight)}
    assert [tensor.numel() for tensor in saved if tensor.data_ptr() not in given] == [2 * 6 + 1]


@pytest.mark.parametrize("wider", [torch.float32, torch.float64])
def test_wider_probabilities_widen_the_loss(wider):
    logits = sample(6, 24, dtype=torch.bfloat16)
    target = probabilities_for(logits).to(wider)
    with cw.backend("triton" if wider == torch.float32 else None):
        loss, gradient = both_ways(cw.cross_entropy, logits, target)
    expected = both_ways(F.cross_entropy, logits.to(wider), target)
    assert loss.dtype == F.cross_entropy(logits, target).dtype
    close((loss, gradient), (expected[0], expected[1].bfloat16()))


def test_one_plan_serves_other_settings_and_addresses():
    logits, storage = sample(6, 8), weights_for(sample(1, 9))
    labels = labels_for(logits)
    for weight, ignored, smoothing in (storage[:8], 3, 0.1), (storage[1:], 2**40, 0.5), (storage[:8], 1, 1):
        options = {"ignore_index": ignored, "label_smoothing": smoothing}
        with cw.backend("triton"):
            ours = both_ways(cw.cross_entropy, logits, labels, weight, **options)
        close(ours, both_ways(F.cross_entropy, logits, labels, weight, **options))


def test_what_is_left_to_pytorch():
    logits = sample(4, 5)
    labels, teacher = labels_for(logits), probabilities_for(logits).requires_grad_()

    def results(function):
        return (
            function(logits[:0], labels[:0], reduction="sum"),
            torch.autograd.grad(function(logits, teacher), teacher),
            torch.vmap(function)(logits, labels),
            torch.func.grad(function)(logits, labels),
            torch.fx.symbolic_trace(lambda logits, labels: function(logits, labels))(logits, labels),
        )

    with cw.backend("triton"), cw.record() as calls:
        close(results(cw.cross_entropy), results(F.cross_entropy))
    assert ran(calls, "cross_entropy") == {("reference", "standard")}


def test_second_and_batched_derivatives():
    logits = sample(4, 8).requires_grad_()
    labels, weight = labels_for(logits, -100), weights_for(logits)

    def derivatives(function):
        losses = function(logits, labels, weight, reduction="none", label_smoothing=0.1)
        batched = torch.autograd.grad(losses, logits, torch.eye(4, device=DEVICE), True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(losses.square().sum(), logits, create_graph=True)
        return batched, torch.autograd.grad(slope.square().sum(), logits)

    with cw.backend("triton"):
        close(derivatives(cw.cross_entropy), derivatives(F.cross_entropy), rtol=1e-4, atol=1e-5)


def test_compiles_once_for_every_size():
    graphs = []

    def counting(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
        return graphs[-1]

    compiled = torch.compile(cw.cross_entropy, backend=counting, fullgraph=True, dynamic=True)
    for shape in (2, 3, 8), (4, 6, 5):
        logits = classes_last(sample(*shape))
        labels = labels_for(logits)
        with cw.backend("triton"), cw.record() as calls:
            close(both_ways(compiled, logits, labels), both_ways(F.cross_entropy, logits, labels))
        assert backends(calls, "cross_entropy") == {"triton"}
    assert len(graphs) == 1


@pytest.mark.parametrize("target_for", [labels_for, probabilities_for])
def test_library_operators(target_for):
    logits = classes_last(sample(2, 3, 4))
    given, settings = (target_for(logits), weights_for(logits)), (-100, "none", 0.1)
    arguments = (*given, *settings, torch.float32, "triton")
    torch.library.opcheck(autograd.forward_op, (logits.clone().requires_grad_(), *arguments))
    loss, saved = autograd.forward_op(logits, *arguments)
    torch.library.opcheck(autograd.backward_op, (logits, *given, saved, loss, *settings, "triton"))


def test_export_gives_standard_operators():
    class Loss(torch.nn.Module):
        def forward(self, logits, labels):
            return cw.cross_entropy(logits, labels)

    logits = sample(2, 3)
    given = logits, labels_for(logits)
    program = torch.export.export(Loss(), given)
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    close(program.module()(*given), F.cross_entropy(*given))
