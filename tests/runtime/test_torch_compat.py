"""Each private part of PyTorch that we use still does what we take it to do, and is used in one file alone."""

import ast
import contextlib
import logging
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from convweld.fusion import dynamo
from convweld.runtime import torch_compat as compat

SOURCE = Path(compat.__file__)
ONE = torch.ones(1)


def only_inside(block, question):
    assert not question()
    with block():
        assert question()


def test_tensors():
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert compat.suggest_memory_format(x) == torch.channels_last and compat.has_storage(x)
    assert compat.version(x) + 1 == compat.version(x.add_(1))
    assert compat.tree_leaves({"a": [1, (2,)]}) == [1, 2]
    assert isinstance(torch.ops.aten.add, compat.OPERATORS) and isinstance(torch.ops.aten.add.Tensor, compat.OPERATORS)
    with FakeTensorMode():
        assert type(torch.ones(1)) in compat.TRACED_TENSORS
    compat.copy_many([narrow := torch.empty_like(x, dtype=torch.bfloat16)], [x])
    assert narrow.eq(2).all()
    guards = compat.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    assert guards.check(x + 1) and not guards.check(x.contiguous()) and not guards.check(x.clone().requires_grad_())


def test_addresses():
    whole = torch.arange(8.0)
    part = compat.reinterpret(whole, (2, 2), (1, 2), 3)
    assert part.tolist() == [[3, 5], [4, 6]] and part._base is None
    assert compat.version(part.zero_()) == 1 and not compat.version(whole) and whole.sum() == 10
    values, addresses = [whole, 5, part], [whole.data_ptr(), None, whole.data_ptr()]
    assert compat.lie_at(values, addresses, [0]) and not compat.lie_at(values, addresses, [0, 2])


@pytest.mark.gpu
def test_devices():
    made = compat.empty_strided_cuda((2, 3), (1, 2), torch.float16)
    assert made.is_cuda and made.stride() == (1, 2) and compat.current_device() == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.current_stream(made.device.index) == stream.cuda_stream
        compat.keep_gpu_busy(1000)


def test_the_fast_ways_to_a_gpu_exist_in_a_cuda_build():
    assert torch.version.cuda is None or (compat.empty_strided_cuda and compat.current_stream)


def test_modes(monkeypatch):
    only_inside(lambda: torch.autocast("cpu"), compat.any_autocast)
    only_inside(FakeTensorMode, compat.dispatch_modes)
    only_inside(compat.TorchDispatchMode, compat.dispatch_modes)
    with compat.TorchDispatchMode(), compat.without_dispatch_modes():
        assert not compat.dispatch_modes()
    only_inside(forward_ad.dual_level, compat.has_tangents)
    only_inside(forward_ad.dual_level, compat.is_transformed)
    only_inside(torch.autograd.graph.save_on_cpu, compat.has_saved_tensor_hooks)
    seen = []
    torch.vmap(lambda x: seen.append(compat.is_transformed() and compat.is_transformed_while_compiling()) or x)(ONE)
    assert seen == [True] and not compat.is_transformed_while_compiling()
    with TorchFunctionMode() as mode:
        with compat.without_function_mode():
            assert compat.function_mode() is None
        assert compat.function_mode() is mode
    for allowed in True, False:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        assert compat.tf32_allowed() == allowed
    for enabled in False, True:
        compat.set_cudnn_enabled(enabled)
        assert torch.backends.cudnn.enabled == enabled


def test_what_a_backward_can_learn():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := x * 2).register_hook(lambda dy: seen.append((compat.backward_retains_graph(), compat.is_batched(dy))))
    torch.autograd.grad(y, x, torch.ones(3, 1), retain_graph=True, is_grads_batched=True)
    y.backward()
    assert seen == [(True, True), (False, False)]


def test_process_groups():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert compat.process_group(dist.group.WORLD.group_name) is dist.group.WORLD
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind):
    module = nn.ReLU()
    only_inside(lambda: getattr(module, f"register_{kind}_hook")(print), lambda: compat.has_hooks(module))
    with getattr(module, f"register_{kind}_hook")(print):
        assert sum(len(getattr(module, name)) for name in compat.HOOKS) == 1
    for_all = getattr(nn.modules.module, f"register_module_{kind}_hook")
    only_inside(lambda: for_all(print), compat.has_global_hooks)


def test_modules():
    conv, norm = nn.Conv2d(1, 1, 3, padding=(1, 2)), nn.SyncBatchNorm(1)
    model = nn.Sequential(conv, conv)
    assert list(compat.children(model).values()) == [conv, conv] and list(compat.padding_amounts(conv)) == [2, 2, 1, 1]
    compat.set_children(model, {"0": norm})
    assert model[0] is norm and isinstance(norm, compat.BatchNormBase) and isinstance(conv, compat.ConvBase)
    assert {name for table in compat.OWN_TENSORS for name in getattr(norm, table)} == norm.state_dict().keys()
    assert type(getattr(norm, compat.REPLICATE)()) is nn.SyncBatchNorm
    assert compat.compiled_inside(torch.compile(conv, backend="eager")) is conv and not compat.compiled_inside(conv)
    assert not compat.is_compiled_in_place(norm)
    norm.compile(backend="eager")
    assert compat.is_compiled_in_place(norm) and vars(norm)[compat.COMPILED_CALL]
    assert nn.modules.module.__file__ == compat.MODULE_CALLS_FILE


@contextlib.contextmanager
def under(callback):
    before = compat.set_callback(callback)
    try:
        yield
    finally:
        compat.set_callback(before)


def test_dynamos_callbacks():
    def inner():
        pass

    def outer():
        inner()

    def asked(answer):
        seen = []
        with under(lambda frame, *_: seen.append(frame.f_code.co_name) or answer):
            outer()
        return {"outer", "inner"}.intersection(seen)

    assert asked(compat.RUN_ALL_AS_WRITTEN) == {"outer"} and asked(compat.RUN_AS_WRITTEN) == {"outer", "inner"}
    compat.never_start_in(outer)
    assert asked(compat.RUN_AS_WRITTEN) == {"inner"}
    assert compat.skips(nn.Module.to.__code__) and not compat.skips(outer.__code__)
    hidden = torch.compiler.allow_in_graph(type("Hidden", (nn.Module,), {}))
    assert compat.is_allowed_in_graph(hidden) and not compat.is_allowed_in_graph(nn.Sequential)
    wrapped = torch.compile(inner, backend="eager"), torch.compiler.disable(inner), inner
    assert list(map(compat.is_compiled_or_disabled, wrapped)) == [True, True, False]


def test_a_trace():
    targets, records, lines, before = [], [], [], compat.obstacles()

    def backend(module, inputs):
        targets.extend(node.target for node in module.graph.nodes)
        records.append(compat.graph_under_way())
        lines.append(compat.traced_frame().line)
        return module.forward

    def function(x):
        x = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
        compat.graph_break("for the test")
        return x

    callback = compat.callback_for(backend)
    with compat.obstacles_stacks() as stacks, under(callback):
        function(ONE)
    assert [stacks[message][-1].line for message in compat.obstacles() - before] == lines[:1]
    assert lines[0] == 'compat.graph_break("for the test")' and compat.traced_frame() is None
    assert compat.CHECKPOINT in targets and compat.traces_kept(function.__code__) == 1 and compat.obstacles() - before
    assert all(hasattr(records[0], name) for name in ("compiler_fn", "export", "add_cleanup_hook"))
    assert getattr(callback, compat.BACKEND_OF_CALLBACK) and compat.graph_under_way() is None


def test_guards():
    read, layer = [], nn.Identity()

    def keep(candidates):
        read.extend(map(compat.read_guard, candidates))
        return [compat.read_guard(each).value != "ab" for each in candidates]

    def function(x, scale, first, second):
        return type(first).forward(second, x) * len(scale)

    with under(compat.callback_for(lambda module, _: module.forward, keep)):
        results = function(ONE, "ab", layer, layer), function(ONE, "abc", layer, layer)
    assert results == (2, 2) and all(isinstance(guard, compat.Guard) for guard in read)
    assert any(guard.fixes_class and guard.value is layer for guard in read)
    assert any(guard.class_of == "L['first']" and guard.path.endswith(".forward") for guard in read)
    assert {"L['first']", "L['second']"} in [{guard.path, guard.same_as} for guard in read]


def test_a_guard_of_our_own():
    convert, traces, holds, read = compat.callback_for(lambda module, _: module.forward), [], [True], []

    def callback(*arguments):
        traces.append(convert(*arguments))
        compat.add_guard(traces[-1], lambda variables: read.append(variables["scale"]) or holds.pop(), "ours")
        return traces[-1]

    def function(x, scale):
        return x * scale

    setattr(callback, compat.BACKEND_OF_CALLBACK, convert)
    with under(callback):
        function(ONE, 2), function(ONE, 2)
    assert len(traces) == 1 and read == [2]
    with under(callback):
        function(ONE, 2)  # the guard now raises
    assert len(traces) == 2


def test_real_tensors_in_the_middle_of_a_trace():
    def wrap(run_node):
        def run(tracer, node, args, kwargs, module):
            with compat.without_fake_tensors():
                real = compat.tree_map_only(torch.Tensor, lambda fake: torch.zeros(fake.shape), args)
                seen.append(run_node(tracer, node, real, kwargs, module).tolist())
            return run_node(tracer, node, args, kwargs, module)

        return run

    seen = []
    with compat.wrapped_examples(wrap):
        torch.compile(lambda x: x.exp(), backend="eager", fullgraph=True)(ONE)
    torch.compile(lambda x: x.tan(), backend="eager", fullgraph=True)(ONE)
    assert seen == [[1.0]]


def test_the_cause_of_a_back_ends_failure():
    fault = ValueError("from the back end")

    def backend(module, inputs):
        raise fault

    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x.cos(), backend=backend, fullgraph=True)(ONE)
    assert compat.cause_of(caught.value) is fault and compat.cause_of(fault) is fault


def test_dynamos_names():
    compat.register_backend(lambda module, inputs: module.forward, name="convweld_probe")
    with pytest.raises(compat.TorchRuntimeError), compat.compile_lock:
        torch.compile(lambda x: x.view(7), backend="convweld_probe", fullgraph=True)(ONE)
    assert [name for name in dynamo._SETTINGS if not hasattr(compat.dynamo_config, name)] == []
    assert set(compat.ADVICE_LOGGERS) <= logging.root.manager.loggerDict.keys()


def test_symbolic_sizes():
    def pooled(x):
        side = nn.functional.max_pool2d(x, 3, 2, 1).shape[2]
        source = compat.as_python(compat.formula(side))
        found.append((compat.hint(side), eval(source, {str(compat.formula(x.shape[2])): 21})))
        found.extend(guard for guard in side.node.shape_env.guards if "Mod" in str(guard.expr))

    found, put_back = [], compat.swap_pool_division(lambda size, stride: size // stride)
    try:
        make_fx(pooled, tracing_mode="symbolic")(torch.ones(1, 1, 12, 7))
    finally:
        put_back()
    assert found == [(6, 11)]


def test_the_autograd_graph():
    x, seen = torch.ones(2, requires_grad=True), []
    first = x.exp()
    second = first * x
    assert compat.age(first.grad_fn) < compat.age(second.grad_fn) and len(compat.saved_by(second.grad_fn)) == 2
    assert not compat.has_gradient_hooks(first)
    first.register_hook(lambda _: seen.append((compat.backward_is_whole(), compat.current_backward())))
    assert compat.has_gradient_hooks(first)
    torch.autograd.grad(second.sum(), x, retain_graph=True)
    second.sum().backward()
    assert [whole for whole, _ in seen] == [False, True] and seen[0][1] != seen[1][1]
    with torch.inference_mode():
        constant = torch.ones(1)
    assert compat.versions([constant, torch.ones(1).add_(1)]) == [0, 1]


@pytest.mark.gpu
def test_cuda_graphs_memory():
    square = torch.ones(64, 64, device="cuda")
    square @ square
    before = torch.cuda.memory_allocated()
    compat.clear_blas_workspaces()
    assert torch.cuda.memory_allocated() < before
    with pytest.raises(RuntimeError, match="not currently recording"):
        compat.abandon_pool(0, torch.cuda.graph_pool_handle())


def test_every_name_has_a_check():
    names = set()
    for node in ast.parse(SOURCE.read_text()).body:
        if isinstance(node, ast.ImportFrom):
            names |= {alias.name for alias in node.names if alias.asname == alias.name}
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names.add((node.target if isinstance(node, ast.AnnAssign) else node.targets[0]).id)
    checked = set(re.findall(r"compat\.(\w+)", Path(__file__).read_text()))
    assert len(names) > 50 and {name for name in names if not name.startswith("_")} <= checked


def private_uses(tree):
    """Imports of PyTorch's underscored names, and underscored attributes of anything but `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".") for alias in node.names)
            yield from (path for path in paths if path.startswith("torch") and "._" in path)
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*", node.attr):
            if ast.unparse(node.value) != "self":
                yield node.attr


def test_no_other_file_uses_a_private_part():
    not_pytorchs = {"_replace", "_asdict", "_fields", "_make", "_text", "_getframe", "_load_module_from_path"}
    found = {path: set(private_uses(ast.parse(path.read_text()))) for path in SOURCE.parents[1].rglob("*.py")}
    assert len(found.pop(SOURCE)) > 30
    assert {path.name: uses - not_pytorchs for path, uses in found.items() if uses - not_pytorchs} == {}
