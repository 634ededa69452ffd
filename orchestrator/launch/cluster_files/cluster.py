"""The cluster that a file describes, whichever tool would start it, and how a config's workers would fit on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError
from orchestrator.maths.batching import ceil_divide
from orchestrator.planning.devices import Capacity, Devices, Nodes, choose_on_cluster, worker_needs

UNLIMITED = 2**31 - 1  # KubeRay's own default for maxReplicas


@dataclass(frozen=True)
class NodeType:
    """One kind of node, and how many of it there may be."""

    name: str
    machine: str
    """The provider's machine type, if the file names one."""
    resources: Mapping[str, float]
    """The resources of each node, under Ray's names."""
    min_nodes: int
    max_nodes: int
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


_Counts = list[tuple[NodeType, int]]


@dataclass(frozen=True)
class Cluster:
    """A cluster as its file describes it."""

    name: str
    kind: str
    """The launcher's provider, or KubeRay's kind."""
    node_types: list[NodeType]
    max_worker_nodes: int = UNLIMITED
    """The limit for all types together."""
    warnings: list[str] = field(default_factory=list)
    placeholders: list[str] = field(default_factory=list)

    @property
    def spare_nodes(self) -> int:
        """How many nodes may be added to those that are up from the start."""
        return self.max_worker_nodes - sum(kind.min_nodes for kind in self.node_types if not kind.is_head)

    def at_start(self) -> _Counts:
        return [(kind, kind.min_nodes) for kind in self.node_types]

    def maximum(self, worth: Callable[[NodeType], float]) -> _Counts:
        """The largest count of each type, when the spare nodes go to the types that are worth most."""
        spare, counts = self.spare_nodes, []
        for kind in sorted(self.node_types, key=worth, reverse=True):
            added = min(kind.max_nodes - kind.min_nodes, spare)
            spare -= added
            counts.append((kind, kind.min_nodes + added))
        return counts


@dataclass(frozen=True)
class NodeUsage:
    """The nodes of one type that a run uses, and the workers on all of them."""

    node_type: NodeType
    nodes: int
    workers: int


@dataclass(frozen=True)
class ClusterFit:
    """How a run's workers would be placed on a cluster."""

    devices: Devices
    max_workers: int
    """The most that the cluster can ever hold."""
    used: list[NodeUsage]
    used_at_minimum: list[NodeUsage]
    """The nodes for the low end of a range of workers."""


def fit_on(cluster: Cluster, resources: ResourcesConfig, place: str) -> ClusterFit:
    if unstated := [kind.name for kind in cluster.node_types if not kind.is_stated]:
        raise InputError(
            f"{place} does not say how many CPUs and GPUs its {unstated[0]} nodes have, so no fit can be worked out. "
            f"`cluster check {place}` says where to add them."
        )
    on_gpus = resources.gpus != "none" and any(kind.gpus and kind.max_nodes for kind in cluster.node_types)
    needs = worker_needs(resources, on_gpus)

    def holds(kind: NodeType) -> int:
        workers = kind.nodes(1).workers_on_each(needs)
        return min(workers, 1) if resources.placement == "strict_spread" else workers

    # Where no type will do, the refusal should speak of them all.
    possible = cluster if any(map(holds, cluster.node_types)) else replace(cluster, max_worker_nodes=2**62)
    capacity = Capacity(
        now=[kind.nodes(count) for kind, count in cluster.at_start()],
        maximum=[kind.nodes(count) for kind, count in possible.maximum(holds)],
    )
    devices = choose_on_cluster(resources, capacity, place)
    if isinstance(resources.gpus, list):
        warning = "A cluster assigns its own GPUs: resources.gpus is not used."
        devices = replace(devices, warnings=(*devices.warnings, warning))
    sizes = [(kind, holds(kind)) for kind in cluster.node_types if holds(kind)]
    return ClusterFit(
        devices,
        capacity.workers_ever(resources, on_gpus),
        _place_workers(devices.workers, sizes, cluster, resources.placement),
        _place_workers(resources.min_workers or devices.workers, sizes, cluster, resources.placement),
    )


def _place_workers(workers: int, sizes: _Counts, cluster: Cluster, placement: str) -> list[NodeUsage]:
    """Fill the nodes that are up from the start, and then add as few and as small ones as will do."""
    if placement == "strict_pack":
        obtainable = [
            (kind, size) for kind, size in sizes if kind.min_nodes or (cluster.spare_nodes and kind.max_nodes)
        ]
        whole = [(kind, size) for kind, size in obtainable if size >= workers]
        return [NodeUsage(min(whole, key=lambda pair: (not pair[0].min_nodes, pair[1]))[0], 1, workers)]
    sizes = sorted(sizes, key=lambda pair: -pair[1])
    nodes, held, left = [0] * len(sizes), [0] * len(sizes), workers

    def take(index: int, limit: int, each: int) -> None:
        nonlocal left
        taken = min(limit, ceil_divide(left, each))
        nodes[index] += taken
        held[index] += (placed := min(left, taken * each))
        left -= placed

    if placement == "spread":  # one on each first, so that none stays empty
        for index, (kind, _) in enumerate(sizes):
            take(index, kind.min_nodes, 1)
        for index, (kind, size) in enumerate(sizes):
            held[index] += (placed := min(left, kind.min_nodes * (size - 1)))
            left -= placed
    else:
        for index, (kind, size) in enumerate(sizes):
            take(index, kind.min_nodes, size)
    while left:
        spare = [index for index, (kind, _) in enumerate(sizes) if nodes[index] < kind.max_nodes]
        enough = [index for index in spare if sizes[index][1] >= left]
        index = min(enough, key=lambda index: sizes[index][1]) if enough else spare[0]
        kind, size = sizes[index]
        take(index, min(kind.max_nodes - nodes[index], max(left // size, 1)), size)
    return [NodeUsage(kind, nodes[index], held[index]) for index, (kind, _) in enumerate(sizes) if nodes[index]]
