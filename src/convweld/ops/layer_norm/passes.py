"""Layer norm's passes in the registry."""

from convweld.ops.common import rows
from convweld.ops.common.tensors import FLOATS
from convweld.ops.layer_norm.problem import LayerNormProblem
from convweld.runtime.registry import Deferred, Kernel, registry

OP = "layer_norm"
_MOST_CHANNELS = 8192  # a program holds whole rows


def _refusals(problem: LayerNormProblem) -> list[str]:
    return (
        [f"more than {_MOST_CHANNELS} channels"] if problem.shape[1] > _MOST_CHANNELS else rows.refusals(problem.shape)
    )


for _stage in ("forward", "input_gradient"):
    _build = Deferred(f"convweld.ops.layer_norm.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", f"layer_norm_{_stage}", _build, FLOATS, refuses=_refusals))
