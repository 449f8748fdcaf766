"""The gate's passes in the registry."""

from convweld.ops.common.tensors import FLOATS
from convweld.ops.squeeze_excite import configs
from convweld.runtime.registry import Deferred, Kernel, registry

OP = "gate"

for _stage in ("forward", "network_gradients", "input_gradient"):
    _build = Deferred(f"convweld.ops.squeeze_excite.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", f"gate_{_stage}", _build, FLOATS, refuses=configs.refusals))
