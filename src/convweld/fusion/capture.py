"""One function of one module under Dynamo, with convweld as the back end."""

import inspect
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from convweld.fusion import dynamo, guards, source, true_strides, views
from convweld.fusion.backend import lower
from convweld.fusion.graphed.replays import Replays
from convweld.fusion.observer import Break, scope
from convweld.fusion.options import Options
from convweld.graph import precompile
from convweld.nn._layers import is_watched
from convweld.nn._markers import tracing
from convweld.runtime.torch_compat import (
    BACKEND_OF_CALLBACK,
    MODULE_CALLS_FILE,
    RUN_ALL_AS_WRITTEN,
    RUN_AS_WRITTEN,
    TorchRuntimeError,
    cause_of,
    is_compiled_or_disabled,
    never_start_in,
    obstacles,
    obstacles_stacks,
    set_callback,
    traces_kept,
)

MOST_TRACES = 16  # of one frame. Modes, precisions and sizes together seldom need half as many
KEEPS_CHANGING = f"reads something that keeps changing, and has been traced {MOST_TRACES} times"
IS_EMPTY = "has nothing to capture"
HAS_A_HOOK = "calls a module that has a hook, or is compiled by itself"
_PLAIN_WORDS = {"Data-dependent branching": "branches on a value known only at run time"}


class Failure(NamedTuple):
    """Why a frame runs as written."""

    reason: str  # it follows "its forward"
    blames_operands: bool = False  # a call refused its tensors, as it may well do again when it really runs
    blames_view: bool = False  # and that call was `.view`
    may_pass: bool = False  # memory ran out, as it does when a script searches for the largest batch
    hooked: tuple[weakref.ref[nn.Module], ...] = ()  # it stands while these are, since a hook may be the cause
    source: str = ""  # the user's line at which the trace stopped

    def stands(self) -> bool:
        return all((module := reference()) is not None and is_watched(module) for reference in self.hooked)


class NotCapturedError(Exception):
    """Raised before any of the function has run."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


def _calling(function: Any) -> Any:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(module, *args, **kwargs)

    return call


def for_dynamo(function: Any) -> Any:
    """The same function, with code of its own in which Dynamo can start a trace."""
    is_plain = type(function) is FunctionType and not dynamo.is_skipped(function.__code__)
    return dynamo.own_copy(function if is_plain else _calling(function))


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0][:200]


def _in_words(obstacle: str) -> str:
    if "a module has a hook" in obstacle:
        return HAS_A_HOOK
    return _PLAIN_WORDS.get(_first_line(obstacle), f"has a step that Dynamo cannot trace ({_first_line(obstacle)})")


def _failure_from(error: Exception) -> Failure:
    refused = isinstance(error, TorchRuntimeError)
    if "out of memory" in str(error):
        return Failure("ran out of memory while it was traced", may_pass=True)
    if refused and "call_method view" in str(error):
        return Failure("calls .view on a map whose strides do not allow it", blames_view=True)
    cause = cause_of(error)
    return Failure(f"makes Dynamo fail ({type(cause).__name__}: {_first_line(cause)})", blames_operands=refused)


class Capture:
    """Copies of a module that have its structure, as DataParallel's replicas do, can share one.

    It is also the callback that Dynamo gives each frame for which it has no trace that fits: the function's own, and
    after a graph break, those of the rest of it and of what it calls.
    """

    def __init__(self, function: Any, options: Options, adopt: Callable[[nn.Module], bool]) -> None:
        """`adopt` gives entries to the new layers of a module, and says whether that module is fused."""
        self._function, self._adopt = for_dynamo(function), adopt
        self.replays = Replays() if options.cuda_graphs else None
        replays: Any = self.replays and weakref.proxy(self.replays)  # Dynamo may keep its back end for ever
        self._sieve = guards.Sieve()
        backend = partial(lower, channels_last=options.channels_last, replays=replays)
        self._converter = dynamo.converter(backend, self._sieve)
        setattr(self, BACKEND_OF_CALLBACK, self._converter)
        self._is_off = self._converter is None or is_compiled_or_disabled(function)
        self._forwards: dict[Any, Any] = {}
        self._traces: Counter[CodeType] = Counter()
        self._later_failures: dict[CodeType, Failure] = {}
        self.failures: dict[bool, Failure] = {}  # of the function's own frame, by whether the module is training
        self.is_exhausted = False

    def is_stale(self) -> bool:
        """Dynamo takes it that the forward of one of PyTorch's classes is never replaced."""
        return any(kind.forward is not forward for kind, forward in self._forwards.items())

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Dynamo's callback must be unset."""
        if self._is_off:
            raise NotCapturedError(Failure("is compiled already, or Dynamo is turned off for it"))
        set_callback(self)
        try:
            return self._function(module, *args, **kwargs)
        finally:
            set_callback(None)
            if self._later_failures and views.is_copying():
                views.CopyingViews().__exit__(None, None, None)

    def __call__(self, frame: Any, *arguments: Any) -> Any:
        code = frame.f_code
        if code is self._function.__code__:
            return self._own_frame(frame, arguments)
        if dynamo.is_skipped(code):
            return RUN_AS_WRITTEN
        if code not in self._later_failures:
            is_hook = sys._getframe(1).f_code.co_filename == MODULE_CALLS_FILE and code.co_name != "forward"
            if is_hook or not any(map(self._adopt, _modules_in(frame))):
                # A fused module that it calls captures itself. A decorator may have one among its `*args`.
                return RUN_AS_WRITTEN if code.co_flags & inspect.CO_VARARGS else RUN_ALL_AS_WRITTEN
            if self._is_at_limit(frame):
                return RUN_AS_WRITTEN
            if not isinstance(found := self._trace(frame, arguments), Failure):
                return found
            self._later_failures[code] = found
            _note_breaks(_modules_in(frame)[0], [Break(found.reason, found.source)])
        if self._later_failures[code].blames_view and not views.is_copying():
            views.CopyingViews().__enter__()  # until `run` ends
        return RUN_AS_WRITTEN

    def _own_frame(self, frame: Any, arguments: Any) -> Any:
        module = _modules_in(frame)[0]
        if (failure := self.failures.get(module.training)) and failure.stands():
            raise NotCapturedError(failure)
        if self._is_at_limit(frame):
            raise NotCapturedError(Failure(KEEPS_CHANGING))
        if not isinstance(found := self._trace(frame, arguments), Failure):
            return found
        if scope.observer:
            scope.observer.stopped_at[module] = found.source
        hooked = (weakref.ref(each) for each in module.modules() if each is not module and is_watched(each))
        failure = found._replace(hooked=tuple(hooked))
        # The caller keeps one that blames the operands, once the input has proved good.
        if not (failure.blames_operands or failure.may_pass):
            self.failures[module.training] = failure
        raise NotCapturedError(failure)

    def _is_at_limit(self, frame: Any) -> bool:
        """Calls that fit an earlier trace still use it."""
        if min(self._traces[frame.f_code], traces_kept(frame.f_code)) < MOST_TRACES:
            return False
        if not self.is_exhausted:
            self.is_exhausted = True
            warnings.warn(
                f"convweld: the forward of {type(_modules_in(frame)[0]).__name__} {KEEPS_CHANGING}. Calls that fit no "
                "trace now run as written, with its children fused one by one. "
                "TORCH_LOGS=recompiles shows what changes.",
                stacklevel=1,
            )
        return True

    def _trace(self, frame: Any, arguments: Any) -> Any:
        """Dynamo's guarded code, or a `Failure`."""
        modules = _modules_in(frame)
        for root in filter(self._adopt, modules):
            kinds = {type(module) for module in root.modules() if not isinstance(module, torch.jit.ScriptModule)}
            self._forwards |= {kind: kind.forward for kind in kinds}
        self._traces[frame.f_code] += 1
        if (weight := next(modules[0].parameters(), None)) is not None:
            precompile.start_compiler(weight.device)
        with dynamo.our_settings(), true_strides.in_examples(), obstacles_stacks() as stacks:
            before, tracing.is_ours = obstacles(), True
            try:
                converted = dynamo.convert(self._converter, frame, *arguments)
                self._sieve.finish(converted)
            except Exception as error:  # the frame will run as written, and raise if the fault is real
                return _failure_from(error)._replace(source=source.innermost(getattr(error, "real_stack", None) or ()))
            finally:
                tracing.is_ours = False
            breaks = [Break(_in_words(each), source.innermost(stacks.get(each, ()))) for each in obstacles() - before]
        if converted.guarded_code is None:
            return Failure(breaks[0].reason, source=breaks[0].source) if breaks else Failure(IS_EMPTY)
        _note_breaks(modules[0], breaks)
        return converted


def _modules_in(frame: Any) -> list[nn.Module]:
    """Among its arguments. The first is the module whose method it is, if it is one."""
    values = frame.f_locals
    first = [values[name] for name in frame.f_code.co_varnames[:1] if name in values]
    return list(dict.fromkeys(value for value in (*first, *values.values()) if isinstance(value, nn.Module)))


def _note_breaks(module: nn.Module, breaks: list[Break]) -> None:
    if scope.observer and breaks:
        scope.observer.breaks.setdefault(module, []).extend(breaks)


never_start_in(Capture.run)
