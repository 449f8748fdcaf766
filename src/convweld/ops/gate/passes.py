"""The gate in the registry."""

from convweld.ops.common.tensors import FLOATS
from convweld.ops.gate import configs
from convweld.runtime.registry import Deferred, Kernel, registry

KERNEL = Kernel(
    "gate", "forward", "triton", "gate_apply", Deferred("convweld.ops.gate.launch:Gated"), FLOATS,
    refuses=configs.refusals,
)  # fmt: skip
registry.register(KERNEL)
