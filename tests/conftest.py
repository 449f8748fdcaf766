import gc
import importlib
import os
from contextlib import nullcontext

import pytest
import torch
from filelock import FileLock

# Without a GPU the real kernels run in Triton's interpreter. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("tests.support.interpreter")
# With AVX512-FP16, stock PyTorch's float16 depthwise convolution hangs on wide filters, in oneDNN's code generator.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
# Ultralytics stays off the network, installs nothing and prints nothing, whichever test imports it first.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collectstart():
    # Models that a file builds as it is imported draw their weights before any fixture runs.
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    # Compiling for a target takes up to a minute. Left to the end, it would keep every other worker idle.
    items.sort(key=lambda item: not item.name.startswith(("test_kernels_compile", "test_compiles")))
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    # Millions of objects came with the imports and stay to the end. The collector need not walk them again.
    gc.freeze()


@pytest.fixture(autouse=True)
def shared_gpu_memory(request, tmp_path_factory):
    """Workers share one GPU: the largest tests take turns, and every large one gives its memory back."""
    takes_turns = "full_size" in request.keywords
    with FileLock(tmp_path_factory.getbasetemp().parent / "full_size.lock") if takes_turns else nullcontext():
        yield
        if "gpu" in request.keywords:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_tuned_plans(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVWELD_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def no_cached_plans():
    cache = importlib.import_module("convweld.runtime.plans").cache
    cache.clear()
    yield
    cache.clear()


@pytest.fixture
def always_gram(monkeypatch, no_cached_plans):
    """Every widening 1×1 layer that can take the Gram form does, at sizes far below those where it pays."""
    monkeypatch.setattr("convweld.ops.gram.configs.pays", lambda problem: problem.filters > problem.channels)


@pytest.fixture
def always_prologue(monkeypatch, no_cached_plans):
    """In the same way, every 1×1 layer that can take a prologue does."""
    monkeypatch.setattr("convweld.ops.prologue.configs.pays", lambda problem: True)


@pytest.fixture
def always_in_phases(monkeypatch, no_cached_plans):
    """And so does every 3×3 layer that can read through the upsampling before it."""
    monkeypatch.setattr("convweld.graph.rewrites.phases.pays", lambda *_: True)


@pytest.fixture
def unbundled(monkeypatch, no_cached_plans):
    """Each value that is kept for backward is a tensor of its own, as a large one is."""
    monkeypatch.setattr("convweld.runtime.bundles._MOST_BYTES", 0)


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """Seed each test, keep float32 exact, and fill fresh buffers with NaN so that an unwritten element shows."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
