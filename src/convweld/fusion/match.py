"""Finding chains in a traced graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from convweld.fusion.gates import GateMatch, GateSlots, gate_ending_at
from convweld.fusion.roles import Role, role_of, takes_any_rank
from convweld.ops.batch_norm.problem import Activation, MaxPool

# A chain frees its tensors, and hands DistributedDataParallel its gradients, only when all its backward has run.
MOST_LAYERS = 4


class Link(NamedTuple):
    conv: Role | None
    norm: Role
    act: Activation
    gate: GateSlots | None = None


@dataclass(eq=False)
class Match:
    source: fx.Node
    nodes: list[fx.Node]  # the last one gives the chain's result, and the whole chain runs in its place
    links: list[Link]
    pool: MaxPool | None = None
    drop_path: Role | None = None
    added: fx.Node | None = None
    shortcut: Link | None = None
    adds_in_place: bool = False
    after: Activation = field(default_factory=Activation)
    private: bool = False  # the source is another chain's result, and nothing else reads it

    @property
    def is_open(self) -> bool:
        """Whether more can follow the last layer."""
        lone_sync_norm = self.links[0].conv is None and takes_any_rank(self.links[0].norm)
        return not (self.pool or self.added or lone_sync_norm)

    @property
    def takes_a_layer(self) -> bool:
        """A layer with no activation ends a block, and the next block does better whole than cut after its first."""
        return len(self.links) + (self.links[-1].act.name == "none") < MOST_LAYERS


class _Matcher:
    """Walks the graph once. `ends` maps each chain's last node to the chain."""

    def __init__(self, graph: fx.Graph) -> None:
        self.order = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(self.order)}
        self.roles = {node: role for node in self.order if (role := role_of(node))}
        self.ends: dict[fx.Node, Match] = {}

    def kind(self, node: fx.Node) -> str | None:
        return self.roles[node].kind if node in self.roles else None

    def is_private(self, node: fx.Node) -> bool:
        """Whether a node's tensor is new, and seen by its one user alone."""
        role = self.roles.get(node)
        if role is None or len(node.users) != 1 or role.kind == "pure":
            return False
        return not role.in_place or self.is_private(role.operands[0])

    def can_gather(self, nodes: list[fx.Node]) -> bool:
        """Whether running these nodes all at the last one's place changes nothing, given what lies between them."""
        places = [self.position[node] for node in nodes]
        norms = {id(self.roles[node].detail) for node in nodes if self.kind(node) == "norm"}
        for node in set(self.order[min(places) : max(places)]) - set(nodes):
            role = self.roles.get(node)
            if role is None or role.kind == "drop_path" or (role.kind == "norm" and id(role.detail) in norms):
                return False
            if role.in_place and not self.is_private(role.operands[0]):
                return False
        return True

    def open_chain(self, node: fx.Node) -> Match | None:
        match = self.ends.get(node)
        return match if match and match.is_open and len(node.users) == 1 else None

    def extend(self, match: Match, *nodes: fx.Node) -> bool:
        if not self.can_gather([*match.nodes, *nodes]):
            return False
        del self.ends[match.nodes[-1]]
        match.nodes += nodes
        self.ends[nodes[-1]] = match
        return True

    def norm(self, node: fx.Node, role: Role) -> None:
        source = role.operands[0]
        if self.kind(source) != "conv" or len(source.users) != 1 or not self.can_gather([source, node]):
            self.ends[node] = Match(source, [node], [Link(None, role, Activation())])
            return
        link = Link(self.roles[source], role, Activation())
        before = self.open_chain(self.roles[source].operands[0])
        if before and before.takes_a_layer and self.extend(before, source, node):
            before.links.append(link)
        else:
            self.ends[node] = Match(self.roles[source].operands[0], [source, node], [link])

    def act(self, node: fx.Node, role: Role) -> None:
        match = self.ends.get(role.operands[0])
        if match is None or len(role.operands[0].users) != 1 or self.kind(match.nodes[-1]) not in ("norm", "add"):
            return
        if self.extend(match, node):
            if match.added:
                match.after = role.detail
            else:
                match.links[-1] = match.links[-1]._replace(act=role.detail)

    def max_pool(self, node: fx.Node, role: Role) -> None:
        if (match := self.open_chain(role.operands[0])) and not match.links[-1].gate and self.extend(match, node):
            match.pool = role.detail

    def gate(self, gate: GateMatch) -> None:
        match = self.ends.get(gate.x)
        if match and match.is_open and not match.links[-1].gate and self.extend(match, *gate.nodes):
            match.links[-1] = match.links[-1]._replace(gate=gate.slots)

    def add(self, node: fx.Node, role: Role) -> None:
        sides = []
        for operand, other in (role.operands, role.operands[::-1]):
            dropped = [operand] if self.kind(operand) == "drop_path" and len(operand.users) == 1 else []
            match = self.open_chain(self.roles[operand].operands[0] if dropped else operand)
            if match is None or match.links[-1].gate or operand is other:
                continue
            if not role.in_place or self.is_private(role.operands[0]):
                sides.append((match, dropped, other))
        if not sides:
            return
        # The main path is the one that could least be a shortcut.
        sides.sort(key=lambda side: (len(side[1]), len(side[0].links), len(side[0].nodes)), reverse=True)
        (match, dropped, other), rest = sides[0], [side[0] for side in sides[1:] if not side[1]]
        shortcut = next((chain for chain in rest if list(map(self.kind, chain.nodes)) == ["conv", "norm"]), None)
        if shortcut and self.extend(match, *shortcut.nodes, *dropped, node):
            del self.ends[other]
            match.added, match.shortcut = shortcut.source, shortcut.links[0]
        elif self.extend(match, *dropped, node):
            match.added = other
        else:
            return
        match.drop_path = self.roles[dropped[0]] if dropped else None
        match.adds_in_place = role.in_place


def find_chains(graph: fx.Graph) -> list[Match]:
    """Every norm in the graph, each in one chain, in the order in which the chains run."""
    matcher = _Matcher(graph)
    for node in matcher.order:
        if (kind := matcher.kind(node)) in ("norm", "act", "max_pool", "add"):
            getattr(matcher, kind)(node, matcher.roles[node])
        elif gate := gate_ending_at(node):
            matcher.gate(gate)
    for match in matcher.ends.values():
        match.private = match.source in matcher.ends and match.source.users.keys() <= set(match.nodes)
    return sorted(matcher.ends.values(), key=lambda match: matcher.position[match.nodes[-1]])
