"""Every private part of PyTorch that convweld uses, for its speed or because nothing public does the job.

Any release may move one. `tests/runtime/test_torch_compat.py` has a check for each name, and keeps them all in here.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch import Tensor, _meta_registrations, nn
from torch._C._dynamo import eval_frame, guards
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import convert_frame, symbolic_convert, trace_rules, utils
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import BackendCompilerFailed, Unsupported
from torch._dynamo.exc import TorchRuntimeError as TorchRuntimeError
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import TypeSource
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._ops import OperatorBase, OpOverloadPacket
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import batchnorm
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._sympy.printers import PythonPrinter

# Tensors and devices

TRACED_TENSORS = (FakeTensor, FunctionalTensor)
OPERATORS = (OperatorBase, OpOverloadPacket)  # the classes of what `torch.ops` holds
# (shape, strides, dtype) -> tensor on the current GPU, as in the code that torch.compile generates.
empty_strided_cuda: Any = getattr(guards, "_empty_strided_cuda", None)
# (tensor, shape, strides, offset) -> a tensor in the same storage, which autograd does not take for a view.
reinterpret: Any = guards._reinterpret_tensor  # type: ignore[attr-defined]
# Dynamo's check of many tensors' types, devices, dtypes, shapes and strides, in one call.
TensorGuards: Any = getattr(guards, "TensorGuards", None)
# (targets, sources): in one launch, where each pair has the same strides.
copy_many: Any = torch._foreach_copy_
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
keep_gpu_busy: Callable[[int], None] = torch.cuda._sleep  # for so many cycles
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
# Whether a gradient is one of the many that `is_grads_batched=True` sends at once. It has no memory of its own.
is_batched: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor
version: Callable[[Tensor], int] = attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(version, tensors))
    except RuntimeError:  # one made in inference mode has no version, and cannot be changed outside it
        return [0 if tensor.is_inference() else version(tensor) for tensor in tensors]


def lie_at(values: list[Any], addresses: list[Any], places: list[int]) -> bool:
    """Whether the tensors at these places have the addresses at the same places."""
    if compare := getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None):  # only a GPU build has it
        return compare(values, addresses, places)
    return all(values[place].data_ptr() == addresses[place] for place in places)


# Switches and modes

any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
set_cudnn_enabled: Callable[[bool], None] = torch._C._set_cudnn_enabled
without_dispatch_modes: Any = _disable_current_modes
without_function_mode: Any = torch.overrides._pop_mode_temporarily


def function_mode() -> object:
    return torch.overrides._get_current_function_mode() if torch._C._is_torch_function_mode_enabled() else None


def tf32_allowed() -> bool:
    """PyTorch's switch for float32 convolutions, whichever of its two interfaces set it."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def has_tangents() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether torch.func, forward-mode differentiation or torch.jit.trace needs to see standard operators."""
    in_func = torch._C._functorch.maybe_current_level() is not None
    return in_func or forward_ad._current_level >= 0 or torch._C._is_tracing()


def is_transformed_while_compiling() -> bool:
    """The same for torch.export and torch.func, in a form that Dynamo traces."""
    # In torch 2.11 `is_exporting()` is true under torch.compile as well. By 2.16 it is right, and its flag is gone.
    exporting = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exporting or torch._C._are_functorch_transforms_active()


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_is_whole() -> bool:
    """Whether the backward under way runs every node, and not only those that lead to chosen inputs."""
    return torch.autograd._is_checkpoint_valid()


current_backward: Callable[[], int] = torch._C._current_graph_task_id


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def age(node: Any) -> int:
    """Autograd numbers a thread's nodes in the order in which it makes them."""
    return node._sequence_nr()


def saved_by(node: Any) -> list[Tensor]:
    names = (name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors")
    return [each for each in tree_leaves([getattr(node, name) for name in names]) if isinstance(each, Tensor)]


def clear_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abandon_pool(index: int, pool: Any) -> None:
    """After a capture that could not be ended, the allocator still takes it to be under way."""
    torch._C._cuda_endAllocateToPool(index, pool)
    torch._C._cuda_releasePool(index, pool)


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


# Modules

BatchNormBase = batchnorm._BatchNorm
ConvBase = nn.modules.conv._ConvNd
MODULE_CALLS_FILE = nn.Module._call_impl.__code__.co_filename  # from which forwards and hooks are called
# Names of a module's attributes.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
OWN_TENSORS = ("_parameters", "_buffers")
COMPILED_CALL = "_compiled_call_impl"
REPLICATE = "_replicate_for_data_parallel"
_GLOBAL_HOOKS = tuple(getattr(torch_module, f"_global{name}") for name in HOOKS)


def children(module: nn.Module) -> dict[str, Any]:
    """By name, with repeats and Nones, as a Sequential runs them."""
    return module._modules


def set_children(module: nn.Module, new: dict[str, Any]) -> None:
    module._modules = new


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def compiled_inside(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` was given, if this is what it returned."""
    return module._orig_mod if isinstance(module, OptimizedModule) else None


def padding_amounts(conv: Any) -> Any:
    """As `F.pad` takes them."""
    return conv._reversed_padding_repeated_twice


# Dynamo

CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
# A callback's answer for a frame that it leaves alone. It says nothing about later frames, or other callbacks.
RUN_AS_WRITTEN = ConvertFrameReturn(apply_to_code=False)
# The same, and the callback is not asked about the frames that this one calls either.
RUN_ALL_AS_WRITTEN = ConvertFrameReturn(FrameExecStrategy(FrameAction.DEFAULT, FrameAction.SKIP), apply_to_code=False)
# Dynamo finds a callback's back end under this name, and keeps each back end's traces apart.
BACKEND_OF_CALLBACK = "_torchdynamo_orig_backend"
ADVICE_LOGGERS = ("torch._subclasses.fake_tensor", "torch._dynamo.variables.tensor")
dynamo_config: Any = torch._dynamo.config
compile_lock: Any = convert_frame.compile_lock
# Sets this thread's callback for new Python frames, and returns the one before.
set_callback: Callable[[Any], Any] = eval_frame.set_eval_frame
graph_break: Callable[..., None] = torch._dynamo.graph_break
register_backend: Callable[..., Any] = torch._dynamo.register_backend
skips: Callable[[CodeType], bool] = trace_rules.check
is_allowed_in_graph: Callable[[type], bool] = trace_rules.is_callable_allowed


def callback_for(backend: Any, keeps_guards: Any = None) -> Any:
    """It turns a frame into guarded code. None where Dynamo cannot run.

    `torch._dynamo.optimize` gives the same, after a second spent on importing Inductor for its debugging tools.
    """
    if not torch._dynamo.is_dynamo_supported():
        return None
    hooks = Hooks(guard_filter_fn=keeps_guards)
    return convert_frame.catch_errors_wrapper(convert_frame.convert_frame(backend, hooks), hooks)


class Guard(NamedTuple):
    """One condition on which a trace is used again."""

    path: str  # the expression that gives its value
    value: Any
    check: tuple[str, str]  # its kind and arguments
    fixes_class: bool
    fixes_identity: bool
    fixes_value: bool
    fixes_length: bool
    class_of: str  # if the path goes through a `type(…)`, what is between the brackets
    same_as: str  # the path of what the value must be identical to, if it is such a guard


def read_guard(candidate: Any) -> Guard:
    """From one of those that `keeps_guards` is given."""
    guard, kinds = candidate.orig_guard, (candidate.guard_type, *candidate.derived_guard_types)
    source, arguments = guard.originating_source, getattr(guard.create_fn, "keywords", {})
    while source is not None and not isinstance(source, TypeSource):
        source = getattr(source, "base", None)
    return Guard(
        guard.name, candidate.value, (kinds[0], repr(arguments) if source else ""), kinds[0] == "TYPE_MATCH",
        "ID_MATCH" in kinds, "EQUALS_MATCH" in kinds, kinds[0] == "SEQUENCE_LENGTH",
        source.base.name if source else "", getattr(arguments.get("source_b"), "name", ""),
    )  # fmt: skip


def add_guard(converted: Any, holds: Callable[[Any], bool], description: str) -> None:
    """To what a callback returned. `holds` is given the frame's variables, after all other guards have passed."""
    converted.guarded_code.guard_manager.root.add_epilogue_lambda_guard(holds, [description], None)


def is_compiled_or_disabled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") or hasattr(function, "_torchdynamo_disable")


def never_start_in(function: Any) -> None:
    """Dynamo still follows a call into it from a frame that it traces."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))


def traces_kept(code: CodeType) -> int:
    return len(eval_frame._debug_get_cache_entry_list(code))


def obstacles() -> Counter[str]:
    """Dynamo's running count of what it could not trace, by message."""
    return utils.counters["graph_break"] + utils.counters["unimplemented"]


@contextmanager
def obstacles_stacks() -> Iterator[dict[str, Any]]:
    """By message, the user's stack at each of those that Dynamo meets inside the block."""
    stacks: dict[str, Any] = {}
    count = Unsupported.add_to_stats

    def add_to_stats(obstacle: Any, *category: Any) -> None:
        stacks.setdefault(obstacle.msg, obstacle.real_stack)
        count(obstacle, *category)

    replace = partial(setattr, Unsupported, "add_to_stats")
    replace(add_to_stats)
    try:
        yield stacks
    finally:
        replace(count)


def traced_frame() -> Any:
    """A `FrameSummary` of the line that the trace under way has reached in its outermost frame, or None."""
    output = graph_under_way()
    return output and output.root_tx.frame_summary()


def cause_of(error: Exception) -> Exception:
    """Dynamo wraps what a back end raises, and leaves `__cause__` empty."""
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else error


def graph_under_way() -> Any:
    """Dynamo's record of it, with `compiler_fn`, `export` and `add_cleanup_hook`. None outside a trace."""
    return getattr(getattr(symbolic_convert.tls, "current_tx", None), "output", None)


def swap_pool_division(new: Any) -> Callable[[], None]:
    """Replace the function by which PyTorch 2.11 works out a traced pool's size. Returns what puts it back."""
    if (division := getattr(_meta_registrations, "div_rtn", None)) is None:
        return lambda: None
    replace = partial(setattr, _meta_registrations, "div_rtn")
    replace(new)
    return partial(replace, division)


@contextmanager
def wrapped_examples(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wrap the function by which Dynamo runs a new node on fake tensors."""
    run_node = utils.run_node
    utils.run_node = wrap(run_node)
    try:
        yield
    finally:
        utils.run_node = run_node


@contextmanager
def without_fake_tensors() -> Iterator[None]:
    """In the middle of a trace, calls reach PyTorch's real kernels."""
    with _disable_current_modes(), no_python_dispatcher():
        yield


def hint(size: Any) -> Any:
    """A size's value in the call that is being traced. Unlike `int`, this does not fix the size."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


def formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def as_python(formula: Any) -> str:
    return PythonPrinter().doprint(formula)
