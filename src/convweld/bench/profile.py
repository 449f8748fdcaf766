"""Where the GPU time of a fused ResNet-50's training step goes, by kind of kernel."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from convweld.bench import results, sides
from convweld.bench.step import Case, Step, initial_model, random_batch
from convweld.runtime.execute import RUNS_BEFORE_REPLAY

# A kernel counts for the first pattern that its name matches.
_KINDS = {
    "Our convolutions, forward, with their epilogues": r"^(conv|pointwise)_(forward|normalized|pack)",
    "Our weight gradients": r"^conv_weight_gradient",
    "Our data gradients, Gram layers' included": r"^(conv|pointwise|fold)_data_gradient",
    "cuDNN and cuBLAS: 3×3 and wide 1×1 layers, all three passes": r"cudnn|fprop|dgrad|wgrad|nvjet|gemm",
    "Norms, backward: sums and input gradients": r"^norm_(gradient_sums|input_gradient|mask_gradient)",
    "Norms, forward: moments and application": r"^norm_(moments|apply)",
    "The stem's norm and max-pool, both ways": r"^norm_pool",
    "Gram layers' covariances and small products": r"^fold_",
    "Finalizes, casts, the loss and the optimizer": r"",
}


def by_kind(kernels: Iterable[tuple[str, float]]) -> list[dict[str, Any]]:
    """From each launch's name and microseconds."""
    times: dict[str, list[float]] = {kind: [] for kind in _KINDS}
    for name, microseconds in kernels:
        times[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))].append(microseconds)
    return [{"work": kind, "launches": len(found), "ms": sum(found) / 1e3} for kind, found in times.items()]


def run(command: str, quick: bool = False) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the profile needs a GPU, and PyTorch finds none")
    case = Case("resnet50", 32 if quick else 256, 224, "bfloat16")
    step = Step(sides.OURS, initial_model(case.model), random_batch(case, sides.default_device()), torch.bfloat16)
    with sides.cudnn(benchmark=True):
        for _ in range(RUNS_BEFORE_REPLAY + 1):
            step()
        with profile(activities=[ProfilerActivity.CUDA]) as seen:
            step()
            torch.cuda.synchronize()
    on_gpu = (event for event in seen.events() or () if event.device_type == DeviceType.CUDA)
    kernels = ((event.name, event.device_time) for event in on_gpu if not event.is_user_annotation)
    return results.report("profile", command, by_kind(kernels), batch=case.batch)


def table(report: dict[str, Any]) -> str:
    lines = [[row["work"], row["launches"], f"{row['ms']:.1f}"] for row in report["rows"]]
    return results.markdown(report, [f"ResNet-50 at batch {report['batch']}", "Launches", "ms"], lines)
