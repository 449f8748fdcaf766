"""What planning knows about a device. Rules take this record as data, so they can be tested for absent hardware."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass

import torch

from convweld.runtime import settings
from convweld.runtime.precompile import current_listing


@dataclass(frozen=True)
class Device:
    kind: str  # "cuda", "hip", or the torch device type of anything else
    name: str = ""
    arch: str = ""  # "sm_90", "gfx942"
    index: int = -1
    # The defaults shape launches in Triton's interpreter: small, so that small inputs span several programs.
    processors: int = 2
    warp_size: int = 32
    max_threads: int = 1024
    shared_bytes: int = 64 * 1024  # for one program
    l2_bytes: int = 1024 * 1024

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "hip")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in 90; 0 on other hardware."""
        return int(self.arch.removeprefix("sm_")) if self.kind == "cuda" else 0

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.arch == "gfx942"

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether it has tensor cores that take bfloat16: NVIDIA's from Ampere on; AMD's from CDNA 2 and RDNA 3 on."""
        return self.capability >= 80 or self.arch.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))

    def warps(self, threads: int) -> int:
        """How many warps make up a program of about this many threads."""
        return max(1, min(threads, self.max_threads) // self.warp_size)


def describe(device: torch.device) -> Device:
    if device.type == "cuda":
        return _describe_gpu(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "meta" and (listing := current_listing()):
        return listing.device
    return Device(device.type, device.type)


@functools.cache
def _describe_gpu(index: int) -> Device:
    found = torch.cuda.get_device_properties(index)
    hip = torch.version.hip is not None
    return Device(
        kind="hip" if hip else "cuda",
        name=found.name,
        arch=found.gcnArchName.split(":")[0] if hip else f"sm_{found.major}{found.minor}",
        index=index,
        processors=found.multi_processor_count,
        warp_size=found.warp_size,
        shared_bytes=getattr(found, "shared_memory_per_block_optin", Device.shared_bytes),
        l2_bytes=found.L2_cache_size,
    )


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def triton_release() -> str:
    """As in "3.6"."""
    return ".".join(importlib.import_module("triton").__version__.split(".")[:2])


def triton_refusals(device: Device, *, requested: bool) -> list[str]:
    """Why no Triton kernel can run on this device. The interpreter is slow, so it serves only when asked by name."""
    if not has_triton():
        return ["Triton is not installed"]
    if device.is_gpu and not device.multiplies_bfloat16:
        needed = "compute capability 8.0" if device.kind == "cuda" else "CDNA 2 and RDNA 3"
        return [f"{device.name} is older than {needed}"]
    if device.is_gpu or (requested and device.kind == "cpu" and settings.interpreting()):
        return []
    return [f"the tensors are on {device.kind}, not on a GPU"]
