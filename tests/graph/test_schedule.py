"""Rewrites and schedules as plain data, planned for a GPU that is not here."""

import pytest
import torch

from convweld.graph import cuts, planner, rewrites
from convweld.graph.nodes import Add, Graph, Node
from convweld.graph.prepared import prepare
from convweld.graph.problem import Facts, GraphProblem, Modes
from convweld.graph.rewrites import casts
from convweld.ops.conv.problem import Window
from convweld.ops.elementwise.activations import Activation
from convweld.ops.norm.problem import NormSettings
from convweld.runtime.memory import Lifetime, map_form, pack, table_form
from convweld.runtime.precompile import planning_for
from tests.support.targets import DEVICES

HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def on_hopper():
    with planning_for(DEVICES["sm_90"]):
        yield


def layer(name, x, act=True, training=True):
    """A 1×1 convolution and its norm. The last node's output has the layer's name."""
    roles = ("weight", "bias", "running_mean", "running_var", "momentum", "eps")
    normed = f"{name}.normed" if act else name
    yield Node("conv", {"x": x, "weight": f"{name}.filters"}, f"{name}.y", Window((1, 1), (0, 0), (1, 1), 1))
    yield Node("norm", {"x": f"{name}.y"} | {role: f"{name}.{role}" for role in roles}, normed, NormSettings(training))
    if act:
        yield Node("activation", {"x": normed}, name, Activation("relu"))


def block(name, x, training=True):
    yield from layer(f"{name}.narrow", x, training=training)
    yield from layer(f"{name}.wide", f"{name}.narrow", act=False, training=training)
    yield Node("add", {"x": f"{name}.wide", "z": x}, f"{name}.sum", Add())
    yield Node("activation", {"x": f"{name}.sum"}, name, Activation("relu"))


def problem(graph, batch, trains=lambda value: True, autocast=None):
    def facts(value):
        channels, filters = (256, 64) if ".narrow" in value else (64, 256)
        weight = map_form((filters, channels, 1, 1), torch.float32 if autocast else HALF)
        form = weight if value.endswith("filters") else table_form(filters)
        form = map_form((batch, 256, 56, 56), HALF) if value == "x" else form
        return Facts(form, torch.device("meta"), True, trains(value) and "running" not in value)

    return GraphProblem(graph, tuple(map(facts, graph.inputs)), Modes(autocast, False, None))


def stages(tasks):
    return [task.stage for task in tasks]


def test_rewrites_fuse_a_block_and_leave_their_input_alone():
    graph = Graph(tuple(block("a", "x")))
    before = [(node.output, dict(node.inputs)) for node in graph.nodes]
    fused = rewrites.fuse(graph)
    assert [node.op for node in fused.nodes] == ["product", "statistics", "normalize"] * 2
    assert (fused.nodes[-1].inputs["residual"], fused.nodes[-1].settings.after) == ("x", Activation("relu"))
    assert before == [(node.output, node.inputs) for node in graph.nodes] and fused == rewrites.fuse(graph)


def test_a_second_reader_keeps_a_value_out_of_a_rewrite():
    graph = Graph((*layer("a", "x"), Node("add", {"x": "a", "z": "a.normed"}, "sum", Add())))
    assert "activation" in {node.op for node in rewrites.fuse(graph).nodes}


def test_what_is_kept_follows_from_the_backward_tasks():
    graph = Graph(tuple(block("a", "x")))
    small, large = (planner.plan(problem(graph, batch)) for batch in (1, 256))
    assert "a.wide.y" in small.schedule.kept and "a.wide.y" in small.declined
    assert "a.wide.y" not in large.schedule.kept and "a.wide.y" not in large.declined  # a Gram layer
    assert {"a.narrow.y", "a.mask"} <= set(small.schedule.kept) and "a.narrow" not in small.schedule.kept


def test_frozen_parts_get_no_tasks():
    graph = Graph(tuple(block("a", "x")))
    head = planner.plan(problem(graph, 2, lambda value: value.startswith("a.wide"))).schedule
    assert stages(head.backward).count("weight_gradient") == 1 and "data_gradient" not in stages(head.backward)
    assert set(head.gradients) == {"a.wide.filters", "a.wide.weight", "a.wide.bias"}
    inference = planner.plan(problem(Graph(tuple(block("a", "x", training=False))), 256, lambda value: False)).schedule
    assert not inference.backward and not inference.saved
    assert [task.op for task in inference.forward if task.stage == "forward"] == ["conv", "conv"]


def test_weights_are_narrowed_together_unless_that_would_hold_much_memory(monkeypatch):
    graph = Graph((*block("a", "x"), *block("b", "a")))
    first, *rest = planner.plan(problem(graph, 2, autocast=HALF)).schedule.forward
    assert first.stage == "copies" and "copy" not in stages(rest)
    assert set(first.reads.values()) == {value for value in graph.inputs if value.endswith("filters")}
    monkeypatch.setattr(casts, "_MOST_EARLY_BYTES", 256 * 64 * HALF.itemsize)
    training, inference = (planner.plan(problem(graph, 2, lambda _, t=trains: t, HALF)) for trains in (True, False))
    assert [len(task.reads) for task in training.schedule.forward if task.stage == "copies"] == [4]
    assert [len(task.reads) for task in inference.schedule.forward if task.stage == "copies"] == [2, 2]


def test_a_second_reader_adds_its_gradient_inside_its_kernel():
    backward = planner.plan(problem(Graph(tuple(block("a", "x"))), 2)).schedule.backward
    last = [task for task in backward if task.stage == "data_gradient"][-1]
    assert "onto" in last.reads and "add" not in stages(backward)


def test_a_norm_shows_with_its_own_task_and_adds_onto_the_gradient_so_far():
    def norm(name, x):
        _, node = layer(name, x, act=False)
        return Node("norm", node.inputs | {"x": x}, name, node.settings)

    graph = Graph((norm("a", "x"), norm("b", "a"), Node("add", {"x": "b", "z": "x"}, "sum", Add())))
    backward = planner.plan(problem(graph, 2)).schedule.backward
    assert "add" not in stages(backward) and backward[-1].reads["onto"] != backward[-1].writes["dy"]
    assert [task.op for task in backward for shown in task.shown if shown.op == "batch_norm"] == ["batch_norm"] * 2


def test_a_neighbour_applies_a_gram_layers_mask():
    backward = planner.plan(problem(Graph((*block("a", "x"), *block("b", "a"))), 256)).schedule.backward
    assert stages(backward).count("mask_gradient") == 1
    assert [task.stage for task in backward if task.reads.get("mask") == "a.mask"] == ["data_gradient"]


@pytest.mark.parametrize("batch", [1, 256])
def test_each_buffer_lives_from_its_first_use_to_its_last(batch):
    prepared = prepare(problem(Graph((*block("a", "x"), *block("b", "a"))), batch))
    for program in prepared.programs:
        alive = set(program.inputs)
        for step, allocates, frees in program.instructions:
            used = {operand for operand in (*step.operands, step.result) if isinstance(operand, str)}
            alive |= {*allocates, step.result} - {None}
            assert {*allocates, *frees} <= used <= alive
            alive -= set(frees)
        assert alive == set(program.outputs)


def test_small_values_are_kept_in_one_tensor_of_each_dtype():
    prepared = prepare(problem(Graph((*block("a", "x"), *block("b", "a"))), 32, autocast=HALF))
    forms, kept = prepared.forward.forms, set(prepared.schedule.kept)
    bundles, bundled = set(prepared.kept) - kept, kept - set(prepared.kept)
    assert {"a.narrow.y.w", "b.wide.y.w"} < bundled and "a.narrow.y" not in bundled
    assert len(bundles) == len({forms[value].dtype for value in bundled}) < len(bundled) / 3
    assert sum(forms[name].nbytes for name in bundles) >= sum(forms[value].nbytes for value in bundled)


def test_cuts_fall_between_blocks_about_a_bucket_of_gradients_apart():
    graph = Graph((*block("a", "x"), *block("b", "a"), *block("c", "b")))
    nbytes = {value: 7 * 2**20 for value in graph.inputs if value.endswith("filters")}
    assert [piece.output for piece in cuts.by_gradients(graph, nbytes)] == ["a", "c"]
    assert cuts.by_gradients(graph, {}) == [graph]


def test_buffers_share_bytes_only_if_they_are_never_alive_together():
    offsets, size = pack({"a": Lifetime(0, 1, 1000), "b": Lifetime(1, 3, 10), "c": Lifetime(2, 2, 1024)})
    assert (offsets, size) == ({"a": 0, "b": 1024, "c": 0}, 1536)
