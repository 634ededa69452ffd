"""`cluster check` and `plan --cluster`: what a cluster file would start, and how a run would sit on it.

From a file's path to the cluster that it describes.
"""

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
from orchestrator.launch.cluster_files.cluster import UNLIMITED, Cluster, Fit, NodeType, Used, fit_on

_YAML_VERSION = (1, 1)  # as Ray and kubectl read it: `yes` is true
_KUBERAY_KINDS = ("RayCluster", "RayJob")


def read_cluster(path: Path) -> Cluster:
    """Raise one `InputError` that lists what is wrong. Ray is imported only for a file that could be a cluster's."""
    trees = [tree for tree in read_trees(path, "cluster file", _YAML_VERSION) if isinstance(tree.values, dict)]
    found = [tree for tree in trees if tree.values.get("kind") in _KUBERAY_KINDS]
    if len(found) > 1:
        raise InputError(f"{path}:{found[1].lines[()]}: this is a second cluster. Give each a file of its own.")
    if found:
        from orchestrator.launch.cluster_files.kuberay import read_kuberay as read
    elif len(found := trees) == 1 and {"provider", "cluster_name"} & set(trees[0].values):
        from orchestrator.launch.cluster_files.launcher import read_launcher as read
    else:
        raise InputError(
            f"{path} describes no cluster. Expected a file for `ray up`, with cluster_name and provider, or one for "
            "KubeRay, with kind: RayCluster or kind: RayJob."
        )
    review = Review(path, found[0])
    with _ray_kept_quiet():
        cluster = read(_with_text_keys(found[0].values), review)
    review.raise_any()
    return replace(cluster, warnings=review.warnings, placeholders=review.placeholders)


@contextmanager
def _ray_kept_quiet() -> Iterator[None]:
    """Its remarks have no line or key, and are about a launch that is not taking place."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _with_text_keys(value: Any) -> Any:
    """A JSON schema takes no others."""
    if isinstance(value, dict):
        return {str(key): _with_text_keys(member) for key, member in value.items()}
    return [_with_text_keys(member) for member in value] if isinstance(value, list) else value


def check(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the account in words, and as JSON."""
    cluster = read_cluster(path)
    start, most = cluster.at_start(), cluster.at_most(lambda kind: kind.gpus)
    nodes = [sum(count for _, count in counts) for counts in (start, most)]
    gpus = [sum(kind.gpus * count for kind, count in counts) for counts in (start, most)]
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


def plan_on(path: Path, config: Config) -> tuple[str, dict[str, Any]]:
    """The same for the plan. A config that does not fit is refused before its data is read."""
    cluster = read_cluster(path)
    fit = fit_on(cluster, config.resources, str(path))

    from orchestrator.commands.plan import plan  # only now, since it imports torch

    there = config.model_copy(update={"resources": config.resources.model_copy(update={"address": None})})
    made = plan(there, fit.devices)
    sentences = labelled({"Cluster": _fit_in_words(fit, config, path)})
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


def _fit_in_words(fit: Fit, config: Config, path: Path) -> list[str]:
    resources, workers = config.resources, fit.devices.workers
    most = counted(fit.max_workers, "worker") if fit.max_workers < UNLIMITED else "any number of workers"
    sentences = [f"It fits {path}: {_placing(fit.used)}.", f"The cluster can hold {most}."]
    if fit.used_by_fewest != fit.used:
        sentences.append(f"The run can go on with {_placing(fit.used_by_fewest)}.")
    if resources.workers == "auto" and fit.devices.kind == "cuda" and workers < fit.max_workers:
        sentences.append("resources.workers is auto, which counts only the GPUs that are up. Set it to use more.")
    if any(one.node_type.is_spot for one in fit.used) and resources.min_workers == resources.max_workers:
        sentences.append("Spot nodes come and go: give resources.workers a min and a max to train on what is there.")
    return sentences


def _placing(used: list[Used]) -> str:
    return " and ".join(
        f"{counted(one.workers, 'worker')} on {counted(one.nodes, 'node')} of type {one.node_type.name}"
        + (f" ({one.node_type.machine})" if one.node_type.machine else "")
        for one in used
    )


def _row(kind: NodeType) -> list[str]:
    cpus = f"{kind.resources['CPU']:g}" if "CPU" in kind.resources else "?"
    gpus = "?" if kind.stated_gpus is None else str(kind.stated_gpus)
    notes = [kind.machine, kind.accelerator, "spot" * kind.is_spot, "the head" * kind.is_head]
    return [kind.name, _span(kind.fewest, kind.most), cpus, gpus, ", ".join(filter(None, notes))]


def _record(kind: NodeType) -> dict[str, Any]:
    return {
        "name": kind.name,
        "machine": kind.machine or None,
        "head": kind.is_head,
        "spot": kind.is_spot,
        **_bounds("nodes", kind.fewest, kind.most),
        "cpus": kind.resources.get("CPU"),
        "gpus": kind.stated_gpus,
        "accelerator": kind.accelerator,
    }


def _shared_limit(cluster: Cluster) -> list[str]:
    workers = [kind.most for kind in cluster.node_types if not kind.is_head]
    is_binding = cluster.most_worker_nodes < min(sum(workers), UNLIMITED)
    return [f"The types share the cluster's max_workers of {cluster.most_worker_nodes:,}."] if is_binding else []


def _span(fewest: int, most: int) -> str:
    return f"{fewest:,} or more" if most >= UNLIMITED else f"{fewest:,} to {most:,}" if most > fewest else f"{most:,}"


def _bounds(name: str, fewest: int, most: int) -> dict[str, int | None]:
    return {f"min_{name}": fewest, f"max_{name}": most if most < UNLIMITED else None}
