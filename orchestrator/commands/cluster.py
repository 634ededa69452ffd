"""`cluster check` and `plan --cluster`: what a cluster file would start, and how a run would fit on it."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import read_trees
from orchestrator.errors import InputError
from orchestrator.formatting import counted, labelled, table
from orchestrator.launch.cluster_files.checks import Review
from orchestrator.launch.cluster_files.cluster import UNLIMITED, Cluster, ClusterFit, NodeType, NodeUsage, fit_on

_YAML_VERSION = (1, 1)  # as Ray and kubectl read it: `yes` is true
_KUBERAY_KINDS = ("RayCluster", "RayJob")


def check(path: Path) -> tuple[str, dict[str, Any]]:
    """Check a cluster file. Return the report as text, and as JSON."""
    cluster = read_cluster(path)
    start, largest = cluster.at_start(), cluster.maximum(lambda kind: kind.gpus)
    nodes = [sum(count for _, count in counts) for counts in (start, largest)]
    gpus = [sum(kind.gpus * count for kind, count in counts) for counts in (start, largest)]
    is_stated = all(kind.is_stated for kind in cluster.node_types)
    lines = [
        f"{path} is valid: the cluster {cluster.name} ({cluster.kind}).",
        "",
        *table(["type", "nodes", "CPUs each", "GPUs each", "machine"], [_row(kind) for kind in cluster.node_types]),
        "",
        f"Nodes: {_span(*nodes)}. GPUs: {_span(*gpus)}{'' if is_stated else ', and any that the file does not state'}.",
        *_shared_limit(cluster),
        *(f"Warning: {warning}" for warning in cluster.warnings),
        *(f"To fill in: {placeholder}" for placeholder in cluster.placeholders),
    ]
    return "\n".join(lines), {
        "file": str(path),
        "name": cluster.name,
        "kind": cluster.kind,
        **_bounds("nodes", *nodes),
        **_bounds("gpus", *gpus),
        "node_types": [_record(kind) for kind in cluster.node_types],
        "warnings": cluster.warnings,
        "placeholders": cluster.placeholders,
    }


def plan_on(path: Path, config: Config, rows: int = 0) -> tuple[str, dict[str, Any]]:
    """The run's plan on the file's cluster, as text and as JSON. A misfit is refused before the data is read."""
    cluster = read_cluster(path)
    fit = fit_on(cluster, config.resources, str(path))

    from orchestrator.commands.plan import plan  # only now, since it imports torch

    there = config.model_copy(update={"resources": config.resources.model_copy(update={"address": None})})
    made = plan(there, fit.devices, rows)
    sentences = labelled({"Cluster": _describe_fit(fit, config, path)})
    made = replace(made, explanation=sentences + made.explanation, warnings=made.warnings + cluster.warnings)
    used = [{"name": one.node_type.name, "nodes": one.nodes, "workers": one.workers} for one in fit.used]
    return str(made), asdict(made) | {
        "cluster": {
            "file": str(path),
            "nodes": sum(one.nodes for one in fit.used),
            "node_types": used,
            "max_workers": fit.max_workers if fit.max_workers < UNLIMITED else None,
        }
    }


def read_cluster(path: Path) -> Cluster:
    """Read a `ray up` or KubeRay file, or raise one `InputError` that lists all that is wrong with it."""
    trees = [tree for tree in read_trees(path, "cluster file", _YAML_VERSION) if isinstance(tree.values, dict)]
    found = [tree for tree in trees if tree.values.get("kind") in _KUBERAY_KINDS]
    if len(found) > 1:
        raise InputError(f"{path}:{found[1].lines[()]}: this is a second cluster. Give each a file of its own.")
    if found:  # the readers import Ray, so only for a file that could be a cluster's
        from orchestrator.launch.cluster_files.kuberay import read_kuberay as read
    elif len(found := trees) == 1 and {"provider", "cluster_name"} & set(trees[0].values):
        from orchestrator.launch.cluster_files.launcher import read_launcher as read
    else:
        raise InputError(
            f"{path} describes no cluster. Expected a file for `ray up`, with cluster_name and provider, or one for "
            "KubeRay, with kind: RayCluster or kind: RayJob."
        )
    review = Review(path, found[0])
    with _silence_ray():
        cluster = read(_with_text_keys(found[0].values), review)
    review.raise_errors()
    return replace(cluster, warnings=review.warnings, placeholders=review.placeholders)


@contextmanager
def _silence_ray() -> Iterator[None]:
    # Its remarks have no line or key, and are about a launch that is not taking place.
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _with_text_keys(value: Any) -> Any:
    """The value with all its keys as strings, as a JSON schema needs."""
    if isinstance(value, dict):
        return {str(key): _with_text_keys(member) for key, member in value.items()}
    return [_with_text_keys(member) for member in value] if isinstance(value, list) else value


def _describe_fit(fit: ClusterFit, config: Config, path: Path) -> list[str]:
    resources, workers = config.resources, fit.devices.workers
    capacity = counted(fit.max_workers, "worker") if fit.max_workers < UNLIMITED else "any number of workers"
    sentences = [f"It fits {path}: {_describe_usage(fit.used)}.", f"The cluster can hold {capacity}."]
    if fit.used_at_minimum != fit.used:
        sentences.append(f"The run can continue with {_describe_usage(fit.used_at_minimum)}.")
    if resources.workers == "auto" and fit.devices.kind == "cuda" and workers < fit.max_workers:
        sentences.append("resources.workers is auto, which counts only the GPUs that are up. Set it to use more.")
    if any(one.node_type.is_spot for one in fit.used) and resources.min_workers == resources.max_workers:
        sentences.append("Spot nodes come and go: give resources.workers a min and a max to train on what is there.")
    return sentences


def _describe_usage(used: list[NodeUsage]) -> str:
    return " and ".join(
        f"{counted(one.workers, 'worker')} on {counted(one.nodes, 'node')} of type {one.node_type.name}"
        + (f" ({one.node_type.machine})" if one.node_type.machine else "")
        for one in used
    )


def _row(kind: NodeType) -> list[str]:
    cpus = f"{kind.resources['CPU']:g}" if "CPU" in kind.resources else "?"
    gpus = "?" if kind.stated_gpus is None else str(kind.stated_gpus)
    notes = [kind.machine, kind.accelerator, "spot" if kind.is_spot else "", "the head" if kind.is_head else ""]
    return [kind.name, _span(kind.min_nodes, kind.max_nodes), cpus, gpus, ", ".join(filter(None, notes))]


def _record(kind: NodeType) -> dict[str, Any]:
    return {
        "name": kind.name,
        "machine": kind.machine or None,
        "head": kind.is_head,
        "spot": kind.is_spot,
        **_bounds("nodes", kind.min_nodes, kind.max_nodes),
        "cpus": kind.resources.get("CPU"),
        "gpus": kind.stated_gpus,
        "accelerator": kind.accelerator,
    }


def _shared_limit(cluster: Cluster) -> list[str]:
    workers = [kind.max_nodes for kind in cluster.node_types if not kind.is_head]
    is_binding = cluster.max_worker_nodes < min(sum(workers), UNLIMITED)
    return [f"The types share the cluster's max_workers of {cluster.max_worker_nodes:,}."] if is_binding else []


def _span(minimum: int, maximum: int) -> str:
    if maximum >= UNLIMITED:
        return f"{minimum:,} or more"
    return f"{minimum:,} to {maximum:,}" if maximum > minimum else f"{maximum:,}"


def _bounds(name: str, minimum: int, maximum: int) -> dict[str, int | None]:
    return {f"min_{name}": minimum, f"max_{name}": maximum if maximum < UNLIMITED else None}
