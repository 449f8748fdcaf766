from concurrent.futures import ThreadPoolExecutor

import pytest

import convweld as cw
from convweld.runtime.context import Call, Context, entered, state

FORWARD, BACKWARD = (Call("blur", direction, "triton", "blur") for direction in ("forward", "backward"))


def test_overrides_nest_and_unwind_on_errors():
    with cw.backend("vendor"):
        with cw.backend(None):
            assert state.context.backend is None
        with pytest.raises(KeyError), cw.backend("reference"):
            assert state.context.backend == "reference"
            raise KeyError
        assert state.context.backend == "vendor"
    assert state.context == Context()


@pytest.mark.parametrize("caught", [ValueError, TypeError, RuntimeError])
def test_an_unknown_back_end_names_the_known_ones(caught):
    with pytest.raises(caught, match=r"backend: .*triton, vendor, reference.*'cudnn'"), cw.backend("cudnn"):
        pass


def test_recordings_nest_and_keep_the_override():
    with cw.record() as outer, cw.backend("triton"):
        with cw.record() as inner:
            assert state.context.backend == "triton"
            state.context.note(FORWARD)
        state.context.note(BACKWARD)
    state.context.note(FORWARD)
    assert (outer, inner) == ([FORWARD, BACKWARD], [FORWARD])


def test_another_thread_sees_a_context_only_when_it_is_handed_over():
    def backward(captured):
        with entered(captured):
            state.context.note(BACKWARD)
            return state.context.backend

    with ThreadPoolExecutor(1) as pool:
        with cw.backend("vendor"), cw.record() as calls:
            captured = state.context
            assert pool.submit(lambda: state.context).result() == Context()
        assert pool.submit(backward, captured).result() == "vendor"
    assert calls == [BACKWARD]
