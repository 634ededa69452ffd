"""A file for `ray up`. Nothing here may call a provider's own code, which would use the cloud account.

The nodes of a launcher file, and the parts of their settings that Ray's schema leaves to the provider.
"""

import json
import re
from dataclasses import replace
from importlib.resources import files
from typing import Any

from orchestrator.config.yaml_io import Keys
from orchestrator.launch.cluster_files.checks import Review, check_launcher_safety
from orchestrator.launch.cluster_files.cluster import Cluster, NodeType
from orchestrator.launch.ray_backend.compat import MissingName, check_launcher_config, launcher_providers

_MACHINE_KEY = {"aws": "InstanceType", "gcp": "machineType"}
_GPU_MACHINES = {"aws": r"(p|gr?)\d", "gcp": r"[ag]\d"}
_USUAL_KEYS = {
    "aws": (
        *("InstanceType", "ImageId", "InstanceMarketOptions", "BlockDeviceMappings", "IamInstanceProfile"),
        *("KeyName", "SecurityGroupIds", "SubnetIds", "NetworkInterfaces", "TagSpecifications"),
    ),
    "gcp": ("machineType", "guestAccelerators", "disks", "scheduling", "serviceAccounts", "networkInterfaces"),
}
_SPELT_ALIKE = ("SecurityGroups", "SubnetId")

# Those that Ray's code reads and its schema leaves out.
_MORE_PROVIDER_KEYS = (
    *("aws_credentials", "key_pair", "coordinator_address", "external_head_ip", "use_external_head_ip"),
    *("disable_launch_config_check", "foreground_node_launch", "worker_liveness_check"),
)
_PROVIDER_NEEDS = {
    "aws": ("region",),
    "gcp": ("region", "availability_zone", "project_id"),
    "local": ("head_ip", "worker_ips"),
}


def cloud_node_type(name: str, config: dict[str, Any], review: Review) -> list[NodeType]:
    """The head's type gives a second one if workers may be of it too."""
    node, provider = config["available_node_types"][name], config["provider"]["type"]
    keys, settings, resources = ("available_node_types", name), node["node_config"], node["resources"]
    machine, has_gpus = _machine((*keys, "node_config"), settings, provider, review)
    attached = [card.get("acceleratorCount") for card in _mappings(settings.get("guestAccelerators"))]
    gpus, is_head = resources.get("GPU"), name == config["head_node_type"]
    if attached and gpus and attached != [gpus]:
        review.refuse((*keys, "resources", "GPU"), f"is {gpus}, but guestAccelerators attaches {attached[0]}.")
    elif gpus and machine and not (has_gpus or attached or "sourceInstanceTemplate" in settings):
        review.warn((*keys, "resources", "GPU"), f"is {gpus}, but {machine} does not look like a machine with GPUs.")

    lacking = [] if "CPU" in resources or (is_head and not (gpus or node["max_workers"])) else ["CPU"]
    lacking += ["GPU"] if gpus is None and (has_gpus or attached) else []
    if lacking:
        review.warn((*keys, "resources"), f"has no {' or '.join(lacking)}, which cannot be counted offline. Add it.")
    fewest, most = node["min_workers"], min(node["max_workers"], config["max_workers"])
    if most < node["max_workers"]:
        review.warn((*keys, "max_workers"), f"is never reached: the whole cluster's max_workers is {most}.")
    workers = NodeType(name, machine, resources, fewest, most, is_spot=_is_spot(settings), is_stated=not lacking)
    if not is_head:
        return [workers]
    if workers.is_spot:
        review.warn((*keys, "node_config"), "makes the head a spot machine, and losing the head ends every run.")
    return [replace(workers, fewest=1, most=1, is_head=True), *([workers] if most else [])]


def own_machines(config: dict[str, Any], review: Review) -> list[NodeType]:
    """The local provider has no node types, so `ray start` is the only place that can say what a machine has."""
    [counts] = config["available_node_types"].values()
    most = counts["max_workers"]
    head = _started_by("head", config, review)
    workers = (
        [replace(_started_by("worker", config, review), fewest=min(counts["min_workers"], most), most=most)]
        if most
        else []
    )
    return [replace(head, is_head=True), *workers]


def _started_by(role: str, config: dict[str, Any], review: Review) -> NodeType:
    key = f"{role}_start_ray_commands"
    commands = " ".join(config[key])
    resources: dict[str, float] = {
        name: int(found[1])
        for name in ("CPU", "GPU")
        if (found := re.search(rf"--num-{name.lower()}s[= ]+[\"']?(\d{{1,9}})\b", commands))
    }
    is_stated = len(resources) == 2
    if not is_stated:
        review.warn((key,), "lacks --num-cpus or --num-gpus, so the machines cannot be counted offline. Add both.")
    if custom := re.search(r"--resources[= ]+'([^']*)'", commands):
        try:
            resources |= {name: float(amount) for name, amount in json.loads(custom[1]).items()}
        except (ValueError, TypeError, AttributeError):
            review.refuse((key,), """has --resources that are not JSON, such as '{"accelerator_type:A100": 1}'.""")
    return NodeType(role, "", resources, 1, 1, is_stated=is_stated)


def _machine(keys: Keys, settings: dict[str, Any], provider: str, review: Review) -> tuple[str, bool]:
    """Its name, and whether that is the name of one with GPUs."""
    if provider not in _MACHINE_KEY:
        return "", False
    review.check_spelling(keys, settings, (*_USUAL_KEYS[provider], *_SPELT_ALIKE))
    machine = settings.get(key := _MACHINE_KEY[provider])
    if not isinstance(machine, str):
        if not {"acceleratorType", "acceleratorConfig"} & set(settings):  # a TPU
            review.refuse((*keys, key), "must name the kind of machine.")
        return "", False
    machine = machine.rpartition("/")[2]
    return machine, re.match(_GPU_MACHINES[provider], machine) is not None


def _is_spot(settings: dict[str, Any]) -> bool:
    options = _mappings(settings.get("InstanceMarketOptions")) + _mappings(settings.get("scheduling"))
    return any(
        one.get("MarketType") == "spot" or one.get("preemptible") is True or one.get("provisioningModel") == "SPOT"
        for one in options
    )


def _mappings(value: Any) -> list[dict[str, Any]]:
    return [member for member in (value if isinstance(value, list) else [value]) if isinstance(member, dict)]


def read_launcher(values: dict[str, Any], review: Review) -> Cluster:
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    # Ray takes these out before it validates.
    schema["properties"] |= {"min_workers": {"type": "integer", "minimum": 0}}
    values = {key: value for key, value in values.items() if value or key not in ("head_node", "worker_nodes")}
    review.check_schema(values, schema, is_whole=True)
    review.raise_any()
    _check_provider(values, [*schema["properties"]["provider"]["properties"], *_MORE_PROVIDER_KEYS], review)
    _check_node_types(values, review)
    review.raise_any()

    config, provider = _as_ray_takes_it(values, review), values["provider"]["type"]
    check_launcher_safety(values, config, review)
    if provider == "local":
        node_types = own_machines(config, review)
    else:
        node_types = [kind for name in config["available_node_types"] for kind in cloud_node_type(name, config, review)]
    return Cluster(config["cluster_name"], provider, node_types, config["max_workers"])


def _check_provider(values: dict[str, Any], known: list[str], review: Review) -> None:
    provider = values["provider"]
    kind = provider["type"]
    if kind not in (*launcher_providers(), "external") or kind.startswith("fake_"):
        review.refuse(("provider", "type"), f"is {kind}, which Ray cannot launch. Use aws, gcp, azure or local.")
    if kind not in _PROVIDER_NEEDS:
        return
    review.check_keys(("provider",), provider, known)
    review.raise_any()
    if "coordinator_address" in provider:
        if "max_workers" not in values:
            review.refuse(("max_workers",), "is missing, and a coordinator needs it.")
    else:
        for name in _PROVIDER_NEEDS[kind]:
            if provider.get(name) is None:
                review.refuse(("provider", name), f"is missing, and the {kind} provider needs it.")
    if kind == "local":
        addresses = [provider.get("head_ip"), *provider.get("worker_ips", ())]
        for place, address in enumerate(addresses[1:]):
            if address in addresses[: place + 1]:
                review.refuse(("provider", "worker_ips", place), "names a machine a second time. Remove it.")


def _check_node_types(values: dict[str, Any], review: Review) -> None:
    if not (node_types := values.get("available_node_types")):
        return
    if values["provider"]["type"] == "local":
        advice = "Remove it, and give `ray start` --num-cpus and --num-gpus."
        review.refuse(("available_node_types",), f"is not for the local provider. {advice}")
    elif values.get("head_node_type") not in node_types:
        review.refuse(("head_node_type",), f"must be one of available_node_types: {', '.join(node_types)}.")
    for name, node in node_types.items():
        keys, fewest = ("available_node_types", name), node.get("min_workers", 0)
        for bound in ("min_workers", "max_workers"):
            if node.get(bound, 0) < 0:
                review.refuse((*keys, bound), f"must be at least 0, not {node[bound]}.")
        if fewest > node.get("max_workers", fewest):
            review.refuse((*keys, "min_workers"), f"is {fewest}, above its max_workers of {node['max_workers']}.")
        for resource in node["resources"]:
            meant = resource.upper().removeprefix("NUM_").removeprefix("NVIDIA.COM/").removesuffix("S")
            if meant in ("CPU", "GPU") and resource != meant:
                review.refuse((*keys, "resources", resource), f"is not a {meant} to Ray. Write {meant}.")
    fewest = sum(node.get("min_workers", 0) for node in node_types.values())
    if fewest > values.get("max_workers", fewest):
        review.refuse(("max_workers",), f"is {values['max_workers']}, but the types' min_workers add up to {fewest}.")


def _as_ray_takes_it(values: dict[str, Any], review: Review) -> dict[str, Any]:
    """With Ray's defaults, and after its own checks, which have the last word."""
    config: dict[str, Any] = {}
    try:
        config = check_launcher_config(values)
    except MissingName:
        raise
    except Exception as error:  # Ray raises many kinds, AssertionError among them
        place = ("docker",) if isinstance(error, AssertionError) and "docker" in values else ()
        review.refuse(place, f"is refused by Ray: {str(error).partition(chr(10))[0].rstrip('.')}.")
    review.raise_any()
    return config
