"""Dense and grouped convolution's kernels in the registry.

Every back end's plans take the same roles:

    forward(x, w) -> y, moments            with an epilogue: forward(x, w, statistics, …) -> y, mask
    data_gradient(dy, w, onto, mask) -> dx
    weight_gradient(x, dy) -> dw

Operands are channels-last and in the problem's dtype. On our kernels, a stem's are packed first.
"""

from functools import partial

from convweld.ops.common.tensors import FLOATS
from convweld.ops.conv import choice, configs, vendor
from convweld.ops.conv.dilated import configs as dilated_configs
from convweld.ops.conv.grouped import choice as grouped_choice
from convweld.ops.conv.grouped import configs as grouped_configs
from convweld.ops.conv.narrow import configs as narrow_configs
from convweld.ops.conv.problem import ConvProblem, is_grouped, is_stem
from convweld.runtime.registry import Deferred, Kernel, registry

OP = "conv"
STAGES = ("forward", "data_gradient", "weight_gradient")


def _is_dense(problem: ConvProblem) -> bool:
    """These kernels also answer for windows in one and three dimensions, which they refuse but for a stem's."""
    return not is_grouped(problem)


for _stage in STAGES:
    _theirs = getattr(vendor, _stage)
    for _kernel in (
        Kernel(
            OP, _stage, "triton", f"dilated_{_stage}", Deferred(f"convweld.ops.conv.dilated.launch:{_stage}"), FLOATS,
            covers=partial(dilated_configs.serves, _stage), priority=3,
        ),
        Kernel(
            OP, _stage, "triton", f"narrow_{_stage}", Deferred(f"convweld.ops.conv.narrow.launch:{_stage}"), FLOATS,
            covers=partial(narrow_configs.serves, _stage), priority=2,
        ),
        Kernel(
            OP, _stage, "triton", f"grouped_{_stage}", Deferred(f"convweld.ops.conv.grouped.launch:{_stage}"), FLOATS,
            refuses=grouped_configs.refusals, yields=partial(grouped_choice.vendor_advantages, _stage),
            covers=is_grouped, priority=1,
        ),
        Kernel(
            OP, _stage, "triton", f"conv_{_stage}", Deferred(f"convweld.ops.conv.launch:{_stage}"), FLOATS,
            refuses=configs.refusals, yields=partial(choice.vendor_advantages, _stage), covers=_is_dense,
        ),
        Kernel(OP, _stage, "vendor", f"library_{_stage}", _theirs),
        Kernel(OP, _stage, "reference", f"native_{_stage}", partial(_theirs, native=True)),
    ):  # fmt: skip
        registry.register(_kernel)
for _stage in ("pack_images", "pack_filters"):
    _ours = Deferred(f"convweld.ops.conv.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", "conv_pack_stem", _ours, FLOATS, covers=is_stem))


def packs(problem: ConvProblem, requested_backend: str | None) -> bool:
    """Whether the operands are packed as a stem's. The vendor never takes one of a stem's passes alone."""
    dense_stem = is_stem(problem) and _is_dense(problem)
    return dense_stem and registry.why_not_triton(OP, "forward", problem, requested_backend) is None
