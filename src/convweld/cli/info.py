"""`convweld info`."""

import platform

import torch
import typer

from convweld import __version__
from convweld.bench import results, sides
from convweld.cli.tune import stored_plans
from convweld.runtime import plans, settings
from convweld.runtime.device import Device, describe, has_triton, triton_refusals
from convweld.runtime.registry import registry


def info() -> None:
    """Show versions, the device, the back ends that can run on it, and the caches."""
    found, device = results.environment(), describe(sides.default_device())
    refusals = triton_refusals(device, requested=False) or _why_nothing_builds(device)
    lines = {
        "convweld": __version__,
        "Python": platform.python_version(),
        "PyTorch": found["torch"],
        "Triton": (found["triton"] or "installed") if has_triton() else "not installed",
        "MIOpen" if torch.version.hip else "cuDNN": found["cudnn"] or "not installed",
        "Device": _device(device),
        "Back end triton": _backend("triton", refusals),
        "Back end vendor": _backend("vendor", [] if device.is_gpu else ["there is no GPU"]),
        "Back end reference": _backend("reference", []),
        "Launches": _launches(),
        "Kernel cache": _kernel_cache(),
        "Tuned plans": stored_plans(),
        "Plan cache": f"in memory, up to {plans.cache.info().capacity} plans",
    }
    for name, value in lines.items():
        typer.echo(f"{name:<20}{value}")


def _device(device: Device) -> str:
    if not device.is_gpu:
        return "CPU (PyTorch finds no GPU)"
    memory = torch.cuda.get_device_properties(device.index).total_memory
    return f"{device.name} ({device.arch}, {device.processors} processors, {memory / 2**30:.0f} GiB)"


def _backend(name: str, refusals: list[str]) -> str:
    if refusals:
        return f"unavailable: {'; '.join(refusals)}"
    ops = sorted({kernel.op for kernel in registry.kernels if kernel.backend == name})
    off = [op for op in ops if name == "vendor" and settings.vendor_disabled(op)]
    served = ", ".join(op for op in ops if op not in off) or "nothing"
    return f"serves {served}" + (f"; CONVWELD_DISABLE_VENDOR turns it off for {', '.join(off)}" if off else "")


def _why_nothing_builds(device: Device) -> list[str]:
    from convweld.runtime.compiler import why_nothing_builds

    return [reason] if (reason := why_nothing_builds(device.index)) else []


def _launches() -> str:
    if not has_triton():
        return "none without Triton"
    from convweld.runtime.launcher import why_not_direct

    return f"slower, through Triton's dispatch: {reason}" if (reason := why_not_direct()) else "direct"


def _kernel_cache() -> str:
    if not has_triton():
        return "none without Triton"
    import triton

    return str(triton.knobs.cache.dir)
