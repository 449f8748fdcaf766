"""Which calls of a captured forward are replayed, and when their graphs are made and dropped."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.fusion.graphed.autograd import Replayed, first_line
from convweld.fusion.graphed.recording import Forward, NotReplayableError, Recording, modes
from convweld.fusion.graphed.survey import Inputs
from convweld.fusion.observer import scope
from convweld.runtime import cuda_graphs, settings, torch_compat
from convweld.runtime.context import entered, state
from convweld.runtime.cuda_graphs import Pool

ORDINARY_CALLS = 2  # of a kind, before it is captured. They compile the kernels, and let cuDNN choose its own
MOST_RECORDINGS = 8  # of one forward
_MOST_KINDS = 64  # that are remembered
_IDLE_CALLS = 200  # after which a recording gives way to another
_HEADROOM = 2  # an ordinary call must fit beside the pools, with as much again to spare
_NO_ROOM = "would leave too little memory beside its graphs"


@dataclass
class _Kind:
    """Calls that one graph could serve."""

    elements: int  # of the tensors that are copied in
    calls: int = 0
    last_call: int = 0
    is_warm: bool = False  # a whole step has run in the ordinary way, with its backward if it has one
    objection: str = ""
    recordings: dict[Pool, Recording] = field(default_factory=dict)

    def refuse(self, objection: str) -> None:
        self.objection = objection
        self.discard()

    def discard(self) -> None:
        while self.recordings:
            self.recordings.popitem()[1].discard()

    def __del__(self) -> None:
        self.discard()


class _Addresses(NamedTuple):
    """Of the tensors that graphs read where they lie."""

    by_place: list[int | None]
    places: list[int]


def _addresses(inputs: Inputs, args: Sequence[Any]) -> _Addresses:
    by_place = [given.data_ptr() if isinstance(given, Tensor) else None for given in args]
    return _Addresses(by_place, [*inputs.parameters, *inputs.buffers])


def _key(inputs: Inputs, args: Sequence[Any]) -> tuple[Hashable, ...]:
    """What Dynamo does not guard, or lets vary."""
    cudnn = torch.backends.cudnn
    return (
        tuple([(args[index].shape, args[index].stride()) for index in inputs.copied]),
        tuple([args[index].item() for index in inputs.floats] + [args[index] for index in inputs.numbers]),
        (modes(inputs.device), cudnn.enabled, cudnn.deterministic, torch_compat.tf32_allowed()),
        (state.context.backend, settings.fingerprint(), threading.current_thread()),
    )


class Replays:
    """The graphs of one forward. They end with it."""

    def __init__(self) -> None:
        self.reason = ""  # why the last call that ran in the ordinary way did, unless it was warming up
        self._kinds: OrderedDict[tuple[Hashable, ...], _Kind] = OrderedDict()
        self._addresses: dict[Forward, _Addresses] = {}
        self._calls = 0
        self._lock = threading.RLock()

    def clear(self) -> None:
        self._kinds.clear()

    def wrap(self, forward: Forward, inputs: Inputs | str) -> Forward:
        """Dynamo keeps the result for as long as it likes, so that holds the graphs only weakly."""
        reference = weakref.ref(self)

        def run(*args: Any) -> Sequence[Any]:
            replays = reference()
            return forward(*args) if replays is None else replays.run(forward, inputs, args)

        return run

    def run(self, forward: Forward, inputs: Inputs | str, args: Sequence[Any]) -> Sequence[Any]:
        if isinstance(inputs, str):
            return self._ordinary(forward, args, inputs)
        # Calls that warm up, or that miss a graph, take the same kernels as those that are replayed.
        with entered(state.context._replace(replayed=True)):
            return self._replayable(forward, inputs, args)

    def _replayable(self, forward: Forward, inputs: Inputs, args: Sequence[Any]) -> Sequence[Any]:
        if (stream := cuda_graphs.stream_of(inputs.device)) is None:
            return self._ordinary(forward, args, "runs inside your own CUDA graph")
        if torch_compat.has_saved_tensor_hooks() or torch.is_anomaly_enabled():
            return self._ordinary(forward, args, "runs under a checkpoint, hooks on saved tensors or anomaly mode")
        if scope.observer:
            return forward(*args)
        call = Replayed()
        with self._lock:
            kind = self._kind_of(forward, inputs, args, stream)
            is_ready = kind.is_warm and kind.calls > ORDINARY_CALLS
            found = kind.objection or (is_ready and self._recording(kind, forward, inputs, args, stream, call))
        if isinstance(found, Recording):
            return call.run(found, args, _check_memory)
        del call
        return self._ordinary(forward, args, found) if found else _warm_up(kind, forward, inputs, args)

    def _ordinary(self, forward: Forward, args: Sequence[Any], reason: str) -> Sequence[Any]:
        self.reason = reason
        return forward(*args)

    def _kind_of(self, forward: Forward, inputs: Inputs, args: Sequence[Any], stream: Hashable) -> _Kind:
        if (known := self._addresses.get(forward)) is None:
            self._addresses[forward] = _addresses(inputs, args)
        elif not torch_compat.lie_at(list(args), *known):
            self._addresses[forward] = _addresses(inputs, args)
            self.reason = self.reason if self._recorded() else "has parameters or buffers that keep moving"
            self._kinds = OrderedDict(item for item in self._kinds.items() if item[0][0] is not forward)
        key = (forward, stream, *_key(inputs, args))
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = _Kind(sum(args[index].numel() for index in inputs.copied))
            self._make_room(kind, inputs.device)
        self._kinds.move_to_end(key)
        self._calls += 1
        kind.calls, kind.last_call = kind.calls + 1, self._calls
        for objection in [recording.objection for recording in kind.recordings.values() if recording.objection]:
            kind.refuse(objection)
        return kind

    def _recorded(self) -> list[_Kind]:
        """The least recently used first."""
        return [kind for kind in self._kinds.values() if kind.recordings]

    def _make_room(self, new: _Kind, device: torch.device) -> None:
        """For a kind's first call, which may need far more memory than those that were captured."""
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.popitem(last=False)
            self.reason = "is called with sizes or settings that keep changing"
        recorded = self._recorded()
        growth = max((new.elements / max(kind.elements, 1) for kind in recorded), default=0)
        if growth > 1 and cuda_graphs.bytes_free(device) < _HEADROOM * growth * cuda_graphs.bytes_held():
            for kind in recorded:
                kind.discard()

    def _recording(
        self, kind: _Kind, forward: Forward, inputs: Inputs, args: Sequence[Any], stream: Hashable, call: Replayed
    ) -> Recording | str:
        """With its pool held for the call; or why there is none."""
        if (pool := cuda_graphs.acquire(stream, call, kind.recordings)) is None:
            return f"finds {cuda_graphs.MOST_POOLS} earlier calls still waiting for their backward"
        if pool in kind.recordings:
            return kind.recordings[pool]
        recorded = self._recorded()
        if sum(len(each.recordings) for each in recorded) >= MOST_RECORDINGS:
            if self._calls - recorded[0].last_call < _IDLE_CALLS:
                return f"has {MOST_RECORDINGS} graphs already, for other sizes or settings"
            recorded[0].discard()
        try:
            recording = Recording(forward, inputs, args, pool)
        except NotReplayableError as error:
            objection = str(error)
        except torch.OutOfMemoryError:
            objection = _NO_ROOM
        except Exception as error:  # the ordinary way raises it again, if it is no fault of the capture
            objection = f"cannot be captured ({first_line(error)})"
        else:
            _check_memory(recording)
            if not (objection := recording.objection):
                return kind.recordings.setdefault(pool, recording)
        kind.refuse(objection)
        return objection


def _check_memory(recording: Recording) -> None:
    if cuda_graphs.bytes_free(recording.device) < _HEADROOM * cuda_graphs.bytes_held():
        recording.objection = _NO_ROOM


def _warm_up(kind: _Kind, forward: Forward, inputs: Inputs, args: Sequence[Any]) -> Sequence[Any]:
    before, outputs = modes(inputs.device), forward(*args)
    if modes(inputs.device) != before:
        kind.refuse("leaves autograd or autocast switched")
    nodes = [output.grad_fn for output in outputs if isinstance(output, Tensor) and output.grad_fn]
    kind.is_warm |= not nodes
    reference = weakref.ref(kind)

    def warmed(_: Any) -> None:
        if found := reference():
            found.is_warm = True

    for node in () if kind.is_warm else nodes:
        node.register_prehook(warmed)
    return outputs
