"""The cluster that a file describes, whichever tool would start it.

Whether a config's workers fit on a cluster that is not running, and on which of its nodes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError
from orchestrator.maths.batching import ceil_divide
from orchestrator.planning.devices import Capacity, Devices, Nodes, choose_on_cluster, worker_needs

UNLIMITED = 2**31 - 1  # KubeRay's own default for maxReplicas


@dataclass(frozen=True)
class NodeType:
    name: str
    machine: str
    """What the file asks the provider for, where it does."""
    resources: Mapping[str, float]
    """Each node's, under Ray's names."""
    fewest: int
    most: int
    is_head: bool = False
    is_spot: bool = False
    is_stated: bool = True
    """False where Ray would have to look at the machine to count its CPUs or GPUs."""

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))

    @property
    def stated_gpus(self) -> int | None:
        return self.gpus if self.is_stated or "GPU" in self.resources else None

    @property
    def accelerator(self) -> str | None:
        return next((name.partition(":")[2] for name in self.resources if name.startswith("accelerator_type:")), None)

    def nodes(self, count: int) -> Nodes:
        return Nodes(self.resources, count)


@dataclass(frozen=True)
class Cluster:
    name: str
    kind: str
    """The launcher's provider, or KubeRay's kind."""
    node_types: list[NodeType]
    most_worker_nodes: int = UNLIMITED
    """Of all types together."""
    warnings: list[str] = field(default_factory=list)
    placeholders: list[str] = field(default_factory=list)

    @property
    def room(self) -> int:
        """How many nodes may be added to those that are up from the start."""
        return self.most_worker_nodes - sum(kind.fewest for kind in self.node_types if not kind.is_head)

    def at_start(self) -> list[tuple[NodeType, int]]:
        return [(kind, kind.fewest) for kind in self.node_types]

    def at_most(self, worth: Callable[[NodeType], float]) -> list[tuple[NodeType, int]]:
        """How many of each type, when the room that all types share goes to those that are worth most."""
        room, counts = self.room, []
        for kind in sorted(self.node_types, key=worth, reverse=True):
            added = min(kind.most - kind.fewest, room)
            room -= added
            counts.append((kind, kind.fewest + added))
        return counts


@dataclass(frozen=True)
class Used:
    """So many nodes of one type, and the workers on all of them."""

    node_type: NodeType
    nodes: int
    workers: int


@dataclass(frozen=True)
class Fit:
    devices: Devices
    max_workers: int
    """That the cluster can ever hold."""
    used: list[Used]
    used_by_fewest: list[Used]
    """At the low end of a range of workers."""


def fit_on(cluster: Cluster, resources: ResourcesConfig, place: str) -> Fit:
    if unstated := [kind.name for kind in cluster.node_types if not kind.is_stated]:
        raise InputError(
            f"{place} does not say how many CPUs and GPUs its {unstated[0]} nodes have, so no fit can be worked out. "
            f"`cluster check {place}` says where to add them."
        )
    on_gpus = resources.gpus != "none" and any(kind.gpus and kind.most for kind in cluster.node_types)
    needs = worker_needs(resources, on_gpus)

    def holds(kind: NodeType) -> int:
        workers = kind.nodes(1).workers_on_each(needs)
        return min(workers, 1) if resources.placement == "strict_spread" else workers

    # Where no type will do, the refusal should speak of them all.
    possible = cluster if any(map(holds, cluster.node_types)) else replace(cluster, most_worker_nodes=2**62)
    capacity = Capacity(
        now=[kind.nodes(count) for kind, count in cluster.at_start()],
        at_most=[kind.nodes(count) for kind, count in possible.at_most(holds)],
    )
    devices = choose_on_cluster(resources, capacity, place)
    if isinstance(resources.gpus, list):
        devices = replace(
            devices, warnings=(*devices.warnings, "A cluster assigns its own GPUs: resources.gpus is not used.")
        )
    sizes = [(kind, holds(kind)) for kind in cluster.node_types if holds(kind)]
    return Fit(
        devices,
        capacity.workers_ever(resources, on_gpus),
        _placed(devices.workers, sizes, cluster, resources.placement),
        _placed(resources.min_workers or devices.workers, sizes, cluster, resources.placement),
    )


def _placed(workers: int, sizes: list[tuple[NodeType, int]], cluster: Cluster, placement: str) -> list[Used]:
    """Fill the nodes that are up from the start, and then add as few and as small ones as will do."""
    if placement == "strict_pack":
        obtainable = [(kind, size) for kind, size in sizes if kind.fewest or (cluster.room and kind.most)]
        whole = [(kind, size) for kind, size in obtainable if size >= workers]
        return [Used(min(whole, key=lambda pair: (not pair[0].fewest, pair[1]))[0], 1, workers)]
    sizes = sorted(sizes, key=lambda pair: -pair[1])
    nodes, held, left = [0] * len(sizes), [0] * len(sizes), workers

    def take(place: int, most_nodes: int, each: int) -> None:
        nonlocal left
        taken = min(most_nodes, ceil_divide(left, each))
        nodes[place] += taken
        held[place] += (placed := min(left, taken * each))
        left -= placed

    if placement == "spread":  # one on each first, so that none stays empty
        for place, (kind, _) in enumerate(sizes):
            take(place, kind.fewest, 1)
        for place, (kind, size) in enumerate(sizes):
            held[place] += (placed := min(left, kind.fewest * (size - 1)))
            left -= placed
    else:
        for place, (kind, size) in enumerate(sizes):
            take(place, kind.fewest, size)
    while left:
        spare = [place for place, (kind, _) in enumerate(sizes) if nodes[place] < kind.most]
        enough = [place for place in spare if sizes[place][1] >= left]
        place = min(enough, key=lambda place: sizes[place][1]) if enough else spare[0]
        kind, size = sizes[place]
        take(place, min(kind.most - nodes[place], max(left // size, 1)), size)
    return [Used(kind, nodes[place], held[place]) for place, (kind, _) in enumerate(sizes) if nodes[place]]
