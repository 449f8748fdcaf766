"""A direct launch gives Triton's C function what Triton itself would, and keeps its kernel loaded."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher

from convweld.runtime import launcher
from convweld.runtime.device import describe
from convweld.runtime.launcher import Launch, kernel, shortest_way
from tests.support.targets import DEVICES


@kernel
def fill(out_ptr: tl.tensor, value: tl.int32, BLOCK: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, BLOCK), value)


class Compiled:
    """Triton's own Python launcher, around a C function that only takes notes."""

    function, packed_metadata = 77, (4, 1, 0)

    def __init__(self, scratch=0):
        self.calls, self.run = [], object.__new__(CudaLauncher)
        vars(self.run).update(
            launch=lambda *arguments: self.calls.append(arguments), launch_cooperative_grid="cooperative",
            launch_pdl="pdl", arg_annotations="annotations", kernel_signature="signature", gsan_enabled=False,
            num_ctas=1, global_scratch_size=scratch, global_scratch_align=1, profile_scratch_size=0,
            profile_scratch_align=1,
        )  # fmt: skip


@pytest.fixture
def absent_gpu(monkeypatch):
    """GPU 0 is the current one, unless a `torch.cuda.device` block says otherwise. Its stream is 100 + its index."""
    current = [0]

    class Guard:
        def __init__(self, index):
            self.index = index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *error):
            current.pop()

    monkeypatch.setattr(torch.cuda, "device", Guard)
    monkeypatch.setattr(launcher, "current_device", lambda: current[-1])
    monkeypatch.setattr(launcher, "current_stream", lambda index: 100 + current[-1])
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=None))


@pytest.mark.parametrize("index", [0, 1])
def test_the_c_function_gets_what_triton_would_give_it_on_any_gpu(absent_gpu, index):
    compiled = Compiled()
    launch = Launch(fill, replace(DEVICES["sm_90"], index=index), (3,), value=5, BLOCK=16)
    launch.direct = shortest_way(compiled, (5, 16))
    launch(4096)
    compiled.run(3, 1, 1, 100 + index, compiled.function, compiled.packed_metadata, None, None, None, 4096, 5, 16)
    ours, tritons = compiled.calls
    assert ours == tritons and launch.direct.function is compiled.run.launch


def test_a_kernel_with_scratch_memory_goes_through_tritons_wrapper(absent_gpu):
    compiled = Compiled(scratch=128)
    assert shortest_way(compiled, ()).function is compiled.run


def test_a_launch_keeps_its_kernel_loaded(absent_gpu):
    compiled = Compiled()
    compiled.run.launch = print
    alive, direct = weakref.ref(compiled), shortest_way(compiled, ())
    del compiled
    gc.collect()
    assert alive() is direct.compiled is not None


def test_an_unknown_release_takes_tritons_dispatch_and_says_so(absent_gpu, monkeypatch):
    monkeypatch.setattr(launcher, "triton_release", lambda: "4.2")
    assert shortest_way(Compiled(), ()) is None and "Triton 4.2" in launcher.why_not_direct()


@pytest.mark.gpu
def test_launches_outlive_tritons_own_hold_on_their_kernel():
    outs = [torch.zeros(32, dtype=torch.int32, device="cuda") for _ in range(2)]
    launches = [Launch(fill, describe(outs[0].device), (1,), value=value, BLOCK=32) for value in (1, 2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(Launch.__call__, launches, outs))
    fill.device_caches.clear()
    gc.collect()
    for launch, out in zip(launches, outs, strict=True):
        assert launch.direct is not None
        launch(out.zero_())
    assert [out.unique().tolist() for out in outs] == [[1], [2]]
