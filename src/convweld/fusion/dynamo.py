"""All use of Dynamo's private parts."""

import gc
import itertools
import logging
import math
import operator
import os
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
import torch._dynamo
from torch import _meta_registrations, fx
from torch._C._dynamo import eval_frame
from torch._dynamo import config, convert_frame, trace_rules, utils
from torch._dynamo.eval_frame import OptimizedModule as OptimizedModule
from torch._dynamo.exc import TorchRuntimeError as TorchRuntimeError
from torch._dynamo.hooks import Hooks
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.utils._sympy.printers import PythonPrinter

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# Sets this thread's callback for new Python frames, and returns the one before.
set_callback: Callable[[Any], Any] = eval_frame.set_eval_frame
graph_break: Callable[..., None] = torch._dynamo.graph_break
CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
# A callback's answer for a frame that it leaves alone. It says nothing about later frames, or other callbacks.
RUN_AS_WRITTEN = ConvertFrameReturn(apply_to_code=False)
# The same, and the callback is not asked about the frames that this one calls either.
RUN_ALL_AS_WRITTEN = ConvertFrameReturn(FrameExecStrategy(FrameAction.DEFAULT, FrameAction.SKIP), apply_to_code=False)

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # so that a hook added later is noticed
    "capture_autograd_function": False,  # its backward is the user's code, and must see real tensors
    "trace_numpy": False,  # NumPy's random numbers are not PyTorch's
    "allow_unspec_int_on_nn_module": True,  # so that a counter is no reason to trace at every call
    "optimize_ddp": False,  # we cut graphs for DistributedDataParallel ourselves
    "recompile_limit": 2**30,  # captures keep a limit of their own, and warn
    "accumulated_recompile_limit": 2**30,
    "error_on_recompile": False,
    "suppress_errors": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "specialize_float": False,
    "run_gc_after_compile": False,
}
_copies = itertools.count()


def converter(backend: Backend) -> Any:
    """Dynamo's callback, which turns a frame into guarded code. None if Dynamo is turned off, or cannot run here.

    `torch._dynamo.optimize` gives the same, after a second spent on importing Inductor for its debugging tools.
    """
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1" or not torch._dynamo.is_dynamo_supported():
        return None
    return convert_frame.catch_errors_wrapper(convert_frame.convert_frame(backend, Hooks()), Hooks())


def convert(callback: Any, *arguments: Any) -> Any:
    """CPython keeps frames in blocks of 16 KiB, and maps and unmaps one each time that the stack crosses its edge. A
    trace does so tens of thousands of times. This function asks for so large a block that a trace fits in the rest."""
    return callback(*arguments)


convert.__code__ = convert.__code__.replace(co_stacksize=2**16)


def _never(record: logging.LogRecord) -> bool:
    return False


@contextmanager
def _quietly() -> Iterator[None]:
    """Dynamo's advice is for those who called torch.compile. `explain` gives ours."""
    loggers = [logging.getLogger(name) for name in ("torch._subclasses.fake_tensor", "torch._dynamo.variables.tensor")]
    for logger in loggers:
        logger.addFilter(_never)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(_never)


def _pool_any_size() -> Callable[[], None]:
    """PyTorch 2.11 works out a pool's size by a floor division that guards on the remainder. Odd and even sides would
    each be traced again, at every pool. Returns the function that puts that division back."""
    if (division := getattr(_meta_registrations, "div_rtn", None)) is None:
        return lambda: None
    replace = partial(setattr, _meta_registrations, "div_rtn")
    replace(operator.floordiv)
    return partial(replace, division)


@contextmanager
def our_settings() -> Iterator[None]:
    """For one trace. Dynamo traces one frame at a time, so the user's own torch.compile never sees them.

    A trace leaves cycles that hold the model. With the collector paused they stay young, and are quick to collect.
    """
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with convert_frame.compile_lock, config.patch(settings), _quietly():
        collects, put_back = gc.isenabled(), _pool_any_size()
        gc.disable()
        try:
            yield
        finally:
            put_back()
            gc.collect(0)
            if collects:
                gc.enable()


def own_copy(function: Any) -> Any:
    """Dynamo keeps traces by code object, and which sizes vary by the code's name. This copy shares neither."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name.strip('<>')}_{next(_copies)}")
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_skipped(code: types.CodeType) -> bool:
    """Whether Dynamo never starts a trace in this code, as in PyTorch's own."""
    return _is_skipped(code, code.co_filename)


@lru_cache(maxsize=4096)
def _is_skipped(code: types.CodeType, file: str) -> bool:
    """Equal code in two files compares equal, so the file is part of the key."""
    return trace_rules.check(code)


def is_compiled_or_disabled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") or hasattr(function, "_torchdynamo_disable")


def never_start_in(function: Any) -> None:
    """Dynamo still follows a call into it from a frame that it traces."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))


def traces_kept(code: types.CodeType) -> int:
    return len(eval_frame._debug_get_cache_entry_list(code))


def obstacles() -> Counter[str]:
    """Dynamo's running count of what it could not trace, by message."""
    return utils.counters["graph_break"] + utils.counters["unimplemented"]


def wrap_current_backend(wrap: Callable[[Backend], Backend], unless_named: str) -> None:
    """While Dynamo traces: change the back end that the graph under way will go to. Once a graph."""
    output = getattr(getattr(tls, "current_tx", None), "output", None)
    if output is not None and output.compiler_fn is not None and not output.export:
        if getattr(output.compiler_fn, "__name__", None) != unless_named:
            output.compiler_fn = wrap(output.compiler_fn)
            output.compiler_fn.__name__ = unless_named
            output.add_cleanup_hook(_pool_any_size())


def register_backend(backend: Any, name: str) -> None:
    torch._dynamo.register_backend(backend, name=name)


def example(node: Any) -> Any:
    """What a node gives in stock PyTorch: fake tensors, and symbols for sizes that vary."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def hint(size: Any) -> Any:
    """A size's value in the call that is being traced. Unlike `int`, this does not fix the size."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def module_of(node: fx.Node) -> int:
    """The id of the innermost module whose call made this node."""
    key = next(reversed(node.meta.get("nn_module_stack") or {"0": None})).partition("@")[0]
    return int(key) if key.isdigit() else 0


def sizes_from_inputs(graph: fx.Graph, sizes: Sequence[Any]) -> tuple[Callable[..., Any], tuple[fx.Node, ...]] | None:
    """A function that gives these sizes as a `torch.Size`, and the graph's inputs that it takes."""
    inputs = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    given = {example(node).node.expr: node for node in inputs}
    formulas = [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]
    symbols = sorted({symbol for each in formulas for symbol in getattr(each, "free_symbols", ())}, key=str)
    if not all(symbol in given for symbol in symbols):
        return None
    source = f"lambda {', '.join(map(str, symbols))}: torch.Size([{', '.join(map(PythonPrinter().doprint, formulas))}])"
    function = eval(source, {"math": math, "torch": torch, "__name__": __name__})
    function.__name__ = "sizes"
    return function, tuple(given[symbol] for symbol in symbols)
