"""Each fused op's forward and backward tasks."""

from collections.abc import Callable
from typing import NamedTuple

from convweld.graph.nodes import Node
from convweld.graph.tasks import bias, cast, conv, gram, layer_norm, norm, phases, slices, squeeze_excite, windows
from convweld.graph.tasks.builder import Backward, Forward


class Tasks(NamedTuple):
    forward: Callable[[Forward, Node], None]
    backward: Callable[[Backward, Node], None] | None = None  # called once the output's gradient is complete


OPS = {
    "cast": Tasks(cast.forward, cast.backward),
    "product": Tasks(conv.forward, conv.backward),
    "normalized_product": Tasks(conv.normalized),
    "statistics": Tasks(norm.statistics),
    "normalize": Tasks(norm.forward, norm.backward),
    "normalize_rows": Tasks(layer_norm.forward, layer_norm.backward),
    "gram": Tasks(gram.moments, gram.backward),
    "gram_normalize": Tasks(gram.forward, gram.through_mask),
    "gate": Tasks(squeeze_excite.forward, squeeze_excite.backward),
    "convolution": Tasks(conv.forward, conv.backward),
    "phase_weights": Tasks(phases.forward, phases.backward),
    "bias": Tasks(bias.forward, bias.backward),
    "resample": Tasks(windows.forward, windows.backward),
    "maxima": Tasks(windows.forward, windows.backward),
    "concatenate": Tasks(slices.concatenate, slices.split_gradient),
    "channels": Tasks(slices.channels, slices.add_to_source),
}
