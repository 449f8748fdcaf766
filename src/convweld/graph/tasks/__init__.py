"""Each fused op's forward and backward tasks."""

from collections.abc import Callable
from typing import NamedTuple

from convweld.graph.nodes import Node
from convweld.graph.tasks import cast, conv, gram, norm, squeeze_excite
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
    "gram": Tasks(gram.moments, gram.backward),
    "gram_normalize": Tasks(gram.forward, gram.through_mask),
    "gate": Tasks(squeeze_excite.forward, squeeze_excite.backward),
}
