"""How we run Dynamo: its settings for our traces, and reading the graphs that it gives."""

import gc
import itertools
import logging
import math
import operator
import os
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from convweld.fusion import guards
from convweld.runtime import torch_compat

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # so that a hook added later is noticed
    # PyTorch 2.11 would not notice a parameter that is thawed, or whose `.data` is replaced.
    "skip_tensor_guards_with_matching_dict_tags": False,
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
    "record_runtime_overhead": False,  # its marks for the profiler are five more frames at every call
}
_copies = itertools.count()


def converter(backend: Backend, sieve: guards.Sieve) -> Any:
    """Dynamo's callback, which turns a frame into guarded code. None if Dynamo is turned off, or cannot run here."""
    return None if os.environ.get("TORCHDYNAMO_DISABLE") == "1" else torch_compat.callback_for(backend, sieve)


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
    loggers = [logging.getLogger(name) for name in torch_compat.ADVICE_LOGGERS]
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
    return torch_compat.swap_pool_division(operator.floordiv)


@contextmanager
def our_settings() -> Iterator[None]:
    """For one trace. Dynamo traces one frame at a time, so the user's own torch.compile never sees them.

    A trace leaves cycles that hold the model. With the collector paused they stay young, and are quick to collect.
    """
    config = torch_compat.dynamo_config
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with torch_compat.compile_lock, config.patch(settings), _quietly():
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
    return torch_compat.skips(code)


def wrap_current_backend(wrap: Callable[[Backend], Backend], unless_named: str) -> None:
    """While Dynamo traces: change the back end that the graph under way will go to. Once a graph."""
    output = torch_compat.graph_under_way()
    if output is not None and output.compiler_fn is not None and not output.export:
        if getattr(output.compiler_fn, "__name__", None) != unless_named:
            output.compiler_fn = wrap(output.compiler_fn)
            output.compiler_fn.__name__ = unless_named
            output.add_cleanup_hook(_pool_any_size())


def example(node: Any) -> Any:
    """What a node gives in stock PyTorch: fake tensors, and symbols for sizes that vary."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_buffer(node: Any) -> bool:
    """Dynamo names an input after the path by which it reached it."""
    return isinstance(node, fx.Node) and node.op == "placeholder" and "_buffers_" in node.name


def module_of(node: fx.Node) -> int:
    """The id of the innermost module whose call made this node."""
    key = next(reversed(node.meta.get("nn_module_stack") or {"0": None})).partition("@")[0]
    return int(key) if key.isdigit() else 0


def sizes_from_inputs(graph: fx.Graph, sizes: Sequence[Any]) -> tuple[Callable[..., Any], tuple[fx.Node, ...]] | None:
    """A function that gives these sizes as a `torch.Size`, and the graph's inputs that it takes."""
    inputs = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    given = {torch_compat.formula(example(node)): node for node in inputs}
    formulas = list(map(torch_compat.formula, sizes))
    symbols = sorted({symbol for each in formulas for symbol in getattr(each, "free_symbols", ())}, key=str)
    if not all(symbol in given for symbol in symbols):
        return None
    source = f"lambda {', '.join(map(str, symbols))}: torch.Size([{', '.join(map(torch_compat.as_python, formulas))}])"
    function = eval(source, {"math": math, "torch": torch, "__name__": __name__})
    function.__name__ = "sizes"
    return function, tuple(given[symbol] for symbol in symbols)
