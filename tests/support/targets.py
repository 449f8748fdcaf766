"""Compile kernels for GPUs that are not here.

`assert_compiles(function, arch)` calls `function()`, which runs ops on meta tensors, in a process without the
interpreter, and compiles every launch that it would make. To read registers and spills:

    PYTHONPATH=src python -m tests.support.targets tests.ops.conv.test_targets:workload sm_90 [FOLDER_FOR_IR]
"""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from convweld.runtime.device import Device
from convweld.runtime.precompile import planning_for

MIB = 1024 * 1024
# Each test compiles for one or two of them. `make targets` takes them all.
DEVICES = {
    device.arch: device
    for device in (
        Device("cuda", "A100", "sm_80", 0, processors=108, shared_bytes=163 * 1024, l2_bytes=40 * MIB),
        Device("cuda", "RTX 3090", "sm_86", 0, processors=82, shared_bytes=99 * 1024, l2_bytes=6 * MIB),
        Device("cuda", "RTX 4090", "sm_89", 0, processors=128, shared_bytes=99 * 1024, l2_bytes=72 * MIB),
        Device("cuda", "H100", "sm_90", 0, processors=132, shared_bytes=227 * 1024, l2_bytes=50 * MIB),
        Device("cuda", "B200", "sm_100", 0, processors=148, shared_bytes=227 * 1024, l2_bytes=126 * MIB),
        Device("cuda", "RTX 5090", "sm_120", 0, processors=170, shared_bytes=99 * 1024, l2_bytes=96 * MIB),
        Device("hip", "MI250X", "gfx90a", 0, processors=110, warp_size=64, l2_bytes=8 * MIB),
        Device("hip", "MI300X", "gfx942", 0, processors=304, warp_size=64, l2_bytes=4 * MIB),
    )
}
ROOT = Path(__file__).parents[2]


def compile_launch(launch, leading, device):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget(device.kind, device.capability or device.arch, device.warp_size)
    backend, kernel = make_backend(target), launch.kernel
    bound, kinds, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *leading, **launch.arguments
    )
    options, signature, constants, attributes = kernel._pack_args(backend, launch.arguments, bound, kinds, options)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)


def resources(compiled):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return " ".join(word for word in usage.split() if word.startswith(("REG:", "STACK:")))


def excesses(compiled, launch, device):
    """The device's limits that this launch would break."""
    used = compiled.metadata
    amounts = {
        "programs": (launch.grid[0], 2**31 - 1),
        "programs along a later axis": (max(launch.grid[1:]), 65535),
        "bytes of shared memory": (used.shared, device.shared_bytes),
        "threads": (used.num_warps * device.warp_size, device.max_threads),
        "columns of tensor memory": (getattr(used, "tmem_size", 0) or 0, 512),
    }
    return [f"{amount} {name}" for name, (amount, most) in amounts.items() if amount > most]


def main(workload, arch, folder=None):
    device = DEVICES[arch]
    module, function = workload.split(":")
    with planning_for(device) as listing:
        getattr(importlib.import_module(module), function)()
    seen = set()
    for launch, leading in listing.launches:
        compiled = compile_launch(launch, leading, device)
        assert not (broken := excesses(compiled, launch, device)), (compiled.name, broken, launch.arguments)
        if compiled.hash in seen:
            continue
        seen.add(compiled.hash)
        blocks = {name: value for name, value in launch.arguments.items() if name.startswith(("BLOCK", "num_"))}
        usage = resources(compiled) if device.kind == "cuda" else ""
        print(compiled.name, len(seen), usage, f"shared:{compiled.metadata.shared}", *blocks.values())
        for kind in ("ttgir", "ptx") if folder else ():
            Path(folder, f"{len(seen)}_{compiled.name}.{kind}").write_text(compiled.asm[kind])


def assert_compiles(function, arch):
    """Returns the names of the kernels compiled."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.support.targets", f"{function.__module__}:{function.__name__}", arch]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return {line.split()[0] for line in done.stdout.splitlines()}


if __name__ == "__main__":
    main(*sys.argv[1:])
