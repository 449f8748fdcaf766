"""Random networks against stock in float64: outputs, gradients, buffers, strides and aliasing.

`make fuzz` draws new ones for an hour.
"""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume

import convweld as cw
from convweld.fusion import capture
from convweld.ops.common.tensors import FLOATS
from convweld.ops.gram.passes import OP as GRAM
from convweld.ops.prologue.passes import OP as PROLOGUE
from convweld.runtime.registry import registry
from convweld.runtime.torch_compat import TorchRuntimeError
from tests.support.checks import DEVICE, backends
from tests.support.programs import programs
from tests.support.properties import for_each
from tests.support.training import noise


@pytest.fixture(autouse=True)
def no_failures(monkeypatch):
    """A fault in our back end would else pass for a right answer, since the forward then runs as written."""
    failure_from = capture._failure_from

    def strict(error):
        assert isinstance(error, TorchRuntimeError), error
        return failure_from(error)

    monkeypatch.setattr(capture, "_failure_from", strict)


def outcome(program, dtype, fuse=False, nudge=0.0):
    """Every tensor that a step gives or changes, by name; and which outputs share memory."""
    model = program.model().to(DEVICE, dtype)
    leaves = [noise(shape, index).double() + nudge * noise(shape, 9) for index, shape in enumerate(program.shapes)]
    leaves = [leaf.to(dtype, memory_format=program.layout).requires_grad_() for leaf in leaves]
    inputs = [leaf.clone() for leaf in leaves]
    torch.manual_seed(1)
    outputs = (cw.fuse(model) if fuse else model)(*inputs)
    found = {f"output {index}": out for index, out in enumerate(outputs)}
    found |= {f"input {index}": given for index, given in enumerate(inputs)}
    memory = [tensor.untyped_storage().data_ptr() for tensor in found.values()]
    wanted = {f"x{index}": leaf for index, leaf in enumerate(leaves)} | found | dict(model.named_parameters())
    wanted = {f"gradient of {name}": tensor for name, tensor in wanted.items() if tensor.requires_grad}
    losses = [(out * noise(out.shape, 3).to(dtype) + out.square()).sum() for out in outputs if out.requires_grad]
    gradients = torch.autograd.grad(losses, list(wanted.values()), allow_unused=True) if losses else []
    found |= {name: gradient for name, gradient in zip(wanted, gradients, strict=False) if gradient is not None}
    return found | dict(model.named_buffers()), [memory.index(address) for address in memory]


def without_onednn():
    """See `might_overrun`. PyTorch's own 3-D convolution has another layout than oneDNN's, so both sides must agree."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


def stock_outcome(program, dtype=torch.float64, nudge=0.0):
    try:
        with without_onednn():
            return outcome(program, dtype, nudge=nudge)
    except RuntimeError:  # it changes in place what backward needs
        assume(False)


def gap(found, expected, name):
    """Relative to the largest of its kind, since a gradient that a norm cancels is only rounding."""
    kind = [tensor for other, tensor in expected.items() if other.startswith("gradient") == name.startswith("gradient")]
    scale = expected[name].double().norm() + 1e-2 * max(tensor.double().norm() for tensor in kind) + 1e-30
    return float(((found[name].double() - expected[name].double()).norm() / scale).detach())


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_agrees(ours, stock, expected, tolerance):
    """Layouts and aliases are stock's in the same dtype: on a GPU, float64 convolutions have a layout of their own."""
    (found, aliases), (usual, usual_aliases) = ours, stock
    assert found.keys() == expected.keys() and aliases == usual_aliases
    for name in expected:
        assert gap(found, expected, name) <= tolerance, name
        assert found[name].requires_grad == expected[name].requires_grad, name
        if name.startswith(("output", "input")):
            assert strides(found[name]) == strides(usual[name]), name
        elif name.startswith("gradient of x") and all(tensor.is_contiguous() for tensor in usual.values()):
            assert found[name].is_contiguous(), name


def test_capture_in_float64():
    def check(program):
        exact = stock_outcome(program)
        with cw.record() as calls:
            assert_agrees(outcome(program, torch.float64, fuse=True), exact, exact[0], 1e-9)
        assert backends(calls, "batch_norm") | backends(calls, "group_norm") == {"reference"}

    for_each(programs(most_steps=12), check, examples=40)


@pytest.fixture
def half_precision_forms_in_float32(monkeypatch, always_gram, always_prologue):
    """So that the schedules of Gram layers and prologues can be held to float32's rounding, at any channel count."""
    if DEVICE != "cpu":
        return
    kernels = [replace(each, dtypes=FLOATS) if each.op in (GRAM, PROLOGUE) else each for each in registry.kernels]
    monkeypatch.setattr(registry, "kernels", kernels)
    monkeypatch.setattr("convweld.ops.gram.configs._fits_thin_kernels", lambda problem: True)
    monkeypatch.setattr("convweld.ops.prologue.configs.ALIGNMENT", 1)
    for kernels in "prologue.kernels.forward", "prologue.kernels.backward", "gram.kernels.smooth":
        monkeypatch.setattr(f"convweld.ops.{kernels}.aligned", lambda count, alignment: count)


@pytest.fixture
def norms_turn_any_map(monkeypatch):
    """These maps are too small for it, and too odd. Only the interpreter lets a kernel's constant change."""
    if DEVICE == "cpu":
        monkeypatch.setattr("convweld.graph.rewrites.boundary.LEAST_ELEMENTS", 1)
        monkeypatch.setattr("convweld.graph.rewrites.boundary.PLANE_ALIGNMENT", 1)
        monkeypatch.setattr("convweld.ops.norm.kernels.segments.PLANE_ALIGNMENT", 1)


def test_schedules_on_our_kernels(half_precision_forms_in_float32, norms_turn_any_map, always_in_phases):
    def check(program):
        exact, stock = stock_outcome(program), stock_outcome(program, torch.float32)
        # Leave out a program with a value so near an activation's bend that rounding could take it across.
        for other in stock_outcome(program, nudge=2e-5), stock_outcome(program, nudge=-2e-5), stock:
            assume(all(gap(other[0], exact[0], name) < 2e-4 for name in exact[0]))
        with without_onednn(), cw.backend("triton"), cw.record() as calls:
            assert_agrees(outcome(program, torch.float32, fuse=True), stock, exact[0], 1e-3)
        assert backends(calls, "batch_norm") | backends(calls, "group_norm") == {"triton"}

    for_each(programs(most_steps=7), check, examples=15)
