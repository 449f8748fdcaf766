"""Every kernel that writes a map can write it as a channel slice of a wider one."""

from dataclasses import fields, replace

import pytest
import torch
from torch import nn

import convweld as cw
from convweld.runtime import plans
from convweld.runtime.execute import Program
from convweld.runtime.memory import allocate
from convweld.runtime.registry import registry
from tests.ops.conv.test_grouped import on_hopper
from tests.ops.squeeze_excite.test_gate import block
from tests.support.awkward import bottleneck
from tests.support.checks import DEVICE
from tests.support.training import feature_map, randomized, step

BEFORE, AFTER, UNTOUCHED = 8, 16, 7.0  # the channels on each side of the slice, and what they hold


def with_pitch(problem, pitch):
    names = {field.name for field in fields(problem)}
    if "pitch" in names:
        return replace(problem, pitch=pitch)
    inner = {name: with_pitch(getattr(problem, name), pitch) for name in names & {"conv", "norm"}}
    return replace(problem, **inner)


def check_in_a_slice(task, backend, reads, written):
    """Run the task again, into a slice. Returns its kernel's name, or None if it writes no map."""

    def planned(pitch):
        return registry.plan(task.op, task.stage, with_pitch(task.problem, pitch), backend, strict=False).run

    role = next((role for role, form in planned(4096).buffers.items() if form != planned(0).buffers[role]), None)
    if role is None:
        return None
    batch, channels, *sides = written[role].shape
    wide = torch.full((batch, *sides, BEFORE + channels + AFTER), UNTOUCHED, dtype=written[role].dtype, device=DEVICE)
    wide, plan = wide.movedim(-1, 1), planned(BEFORE + channels + AFTER)
    inside = wide[:, BEFORE:-AFTER]
    if "onto" in reads:  # it has the destination's pitch
        onto = inside if task.problem.overwrites else wide.clone()[:, BEFORE:-AFTER]
        reads = reads | {"onto": onto.copy_(reads["onto"])}
    others = {name: torch.empty_like(tensor) for name, tensor in written.items() if name not in plan.buffers}
    plan(*map(reads.get, plan.reads), **others, **{role: inside})
    assert torch.equal(inside, written[role]), plan.kernel
    assert wide[:, :BEFORE].eq(UNTOUCHED).all() and wide[:, -AFTER:].eq(UNTOUCHED).all(), plan.kernel
    return plan.kernel


@pytest.fixture
def checked(monkeypatch, always_gram, unbundled):
    """Programs run task by task, and check each. Gives the names of the kernels that wrote into a slice."""
    kernels, build = set(), Program.__init__

    def remembering(program, tasks, *arguments):
        build(program, tasks, *arguments)
        program.tasks, program.backend = tasks, arguments[-1]

    def run(program, given, device):
        values = dict(zip(program.inputs, given, strict=True))
        for task in program.tasks:
            plan = registry.plan(task.op, task.stage, task.problem, program.backend, strict=False).run
            reads = {role: values[name] for role, name in task.reads.items()}
            before = reads | {role: reads[role].clone() for role in reads.keys() & {"onto"}}
            destinations = {role: allocate(program.forms[name], device) for role, name in task.writes.items()}
            results = plan(*map(reads.get, plan.reads), **destinations)
            results = dict(zip(plan.writes, results if len(plan.writes) > 1 else [results], strict=True))
            written = {role: results[role] for role in task.writes}
            values |= {task.writes[role]: tensor for role, tensor in written.items()}
            kernels.add(check_in_a_slice(task, program.backend, before, written))
        return [values[name] for name in program.outputs]

    monkeypatch.setattr(Program, "__init__", remembering)
    monkeypatch.setattr(Program, "__call__", run)
    plans.cache.clear()
    yield kernels
    plans.cache.clear()


def layer(*arguments, **options):
    conv = nn.Conv2d(*arguments, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


def stem():
    return nn.Sequential(layer(3, 7, 3, 2, 1), nn.MaxPool2d(3, 2, 1), layer(7, 5, 3, 1, 2, 2))


def grouped():
    return nn.Sequential(*(layer(16, 16, 3, stride, 1, groups=2) for stride in (1, 2)))


def depthwise():
    windows = (9, 1), (5, 2), (3, 1), (3, 3)
    return nn.Sequential(*(layer(8, 8, taps, stride, taps // 2, groups=8) for taps, stride in windows))


# Each model with its input's channels, and the kernels that it must reach.
CASES = {
    "stem": (stem, 3, "conv_forward conv_data_gradient norm_pool norm_pool_input_gradient norm_apply"),
    "bottleneck": (
        lambda: bottleneck(8, 8, 2),
        8,
        "pointwise_forward pointwise_normalized pointwise_data_gradient fold_data_gradient norm_mask_gradient",
    ),
    "grouped": (grouped, 16, "grouped_sliding grouped_strided_data_gradient norm_input_gradient"),
    "depthwise": (depthwise, 8, "banded general sliding sliding_gradients"),
    "gate": (lambda: block(8, 1, 3), 8, "gate_apply gate_input_gradient"),
}


@on_hopper
@pytest.mark.parametrize("name", CASES)
def test_a_slice_gets_the_same_bits_and_its_neighbours_none(name, checked):
    build, channels, kernels = CASES[name]
    with cw.backend("triton"):
        step(cw.fuse(randomized(build())), [feature_map(2, channels, 7, 5, dtype=torch.bfloat16)], torch.bfloat16)
    assert checked >= set(kernels.split())
