"""`make targets`: every kernel, with every tile that the rules pick, compiles and fits on each GPU named, or on all."""

import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

import convweld as cw
from convweld.ops.gram import configs as gram_configs
from convweld.runtime.precompile import planning_for
from tests.support import awkward
from tests.support.targets import DEVICES, compile_launch, excesses

# A float16 tile is a bfloat16 one, but in a Gram layer.
DTYPES = (torch.bfloat16, torch.float32)
WIDTHS = (16, 32, 64, 128, 256, 512)
# The arguments that decide how much of the GPU a program takes. Softmax has them all in `F`.
SHAPING = ("BLOCK", "num_", "STAGES", "TRANSPOSED", "FLATTENED", "TF32", "PRECISION")


def blank(*shape, dtype):
    return torch.empty(shape, device="meta", dtype=dtype, memory_format=torch.channels_last).requires_grad_()


def both_ways(out):
    out.backward(torch.empty_like(out))


def unit(channels, filters, taps, dtype, **options):
    """In training and in inference."""
    layer = cw.nn.ResNetUnit(channels, filters, taps, **options).to("meta", dtype)
    x = blank(64, channels, 56, 56, dtype=dtype)
    others = [x] if options.get("has_shortcut") else [blank(64, filters, 56, 56, dtype=dtype)] * bool(options)
    both_ways(layer(x, *others))
    with torch.no_grad():
        layer.eval()(x, *others)


def workload():
    for dtype, channels, filters, taps in itertools.product(DTYPES, (3, *WIDTHS), WIDTHS, (1, 3)):
        with cw.backend("triton" if dtype.itemsize == 2 else None):  # the vendor has all of float32 but its stems
            for options in {}, {"fuse_add": True}, {"has_shortcut": True}:
                unit(channels, filters, 7 if channels == 3 and taps == 1 else taps, dtype, **options)
    with cw.backend("triton"):
        unit(128, 128, 3, torch.float32, fuse_add=True)
        with mock.patch.object(gram_configs, "pays", lambda problem: True):
            for dtype, channels in itertools.product((torch.bfloat16, torch.float16), WIDTHS[:-1]):
                unit(channels, 4 * channels, 1, dtype, fuse_add=True)
        for taps, side, stride in itertools.product((3, 5, 7, 13, 31), (7, 28, 56, 130), (1, 2)):
            x, weight = blank(32, 64, side, side, dtype=DTYPES[0]), blank(64, 1, taps, taps, dtype=DTYPES[0])
            both_ways(cw.depthwise_conv2d(x, weight, stride=stride, padding=taps // 2))
        for dtype, (batch, channels, hidden) in itertools.product(DTYPES, ((8, 32, 8), (256, 1152, 48))):
            gated = nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU(), SqueezeExcitation(channels, hidden))
            both_ways(cw.fuse(gated.to("meta", dtype))(blank(batch, channels, 14, 14, dtype=dtype)))
    awkward.workload(torch.device("meta"))  # last, since its odd sizes take less shared memory with the same tile


def tiles(device):
    with planning_for(device) as listing:
        workload()
    found = {}
    for launch, leading in listing.launches:
        shaping = {name: value for name, value in launch.arguments.items() if name.startswith(SHAPING) or name == "F"}
        kinds = [getattr(given, "dtype", given is None) for given in leading]
        found.setdefault(f"{launch.kernel.__name__} {shaping} {kinds}", (launch, leading))
    return found


def faults(arch):
    device, found = DEVICES[arch], []
    launches = tiles(device)
    for name, (launch, leading) in launches.items():
        try:
            broken = excesses(compile_launch(launch, leading, device), launch, device)
        except Exception as error:
            broken = [str(error)[-300:]]
        if broken:
            found.append(name)
            print(f"{arch}: {name}: {', '.join(broken)}", flush=True)
    print(f"{arch}: {len(launches) - len(found)} of {len(launches)} tiles compile and fit", flush=True)
    return found


if __name__ == "__main__":
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        sys.exit(any(list(pool.map(faults, sys.argv[1:] or DEVICES))))
