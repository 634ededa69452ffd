"""Reading a file for `ray up`. Nothing here may call a provider's own code, which would use the cloud account."""

import ipaddress
import json
import re
from dataclasses import replace
from importlib.resources import files
from typing import Any

from orchestrator.config.yaml_io import Keys
from orchestrator.launch.cluster_files.checks import MIN_SHM_BYTES, NO_TOKEN, SMALL_SHM, Review, check_pinned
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

# The keys that Ray's code reads and its schema leaves out.
_MORE_PROVIDER_KEYS = (
    *("aws_credentials", "key_pair", "coordinator_address", "external_head_ip", "use_external_head_ip"),
    *("disable_launch_config_check", "foreground_node_launch", "worker_liveness_check"),
)
_PROVIDER_NEEDS = {
    "aws": ("region",),
    "gcp": ("region", "availability_zone", "project_id"),
    "local": ("head_ip", "worker_ips"),
}
_MIN_PREFIX_LENGTH = 8  # a public range wider than this is as good as everyone


def read_launcher(values: dict[str, Any], review: Review) -> Cluster:
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    # Ray takes these out before it validates.
    schema["properties"] |= {"min_workers": {"type": "integer", "minimum": 0}}
    values = {key: value for key, value in values.items() if value or key not in ("head_node", "worker_nodes")}
    review.check_schema(values, schema, is_complete=True)
    review.raise_errors()
    _check_provider(values, [*schema["properties"]["provider"]["properties"], *_MORE_PROVIDER_KEYS], review)
    _check_node_types(values, review)
    review.raise_errors()

    config, provider = _with_rays_defaults(values, review), values["provider"]["type"]
    _check_safety(values, config, review)
    if provider == "local":
        node_types = _local_node_types(config, review)
    else:
        names = config["available_node_types"]
        node_types = [kind for name in names for kind in _cloud_node_types(name, config, review)]
    return Cluster(config["cluster_name"], provider, node_types, config["max_workers"])


def _check_provider(values: dict[str, Any], known: list[str], review: Review) -> None:
    provider = values["provider"]
    kind = provider["type"]
    if kind not in (*launcher_providers(), "external") or kind.startswith("fake_"):
        review.refuse(("provider", "type"), f"is {kind}, which Ray cannot launch. Use aws, gcp, azure or local.")
    if kind not in _PROVIDER_NEEDS:
        return
    review.check_keys(("provider",), provider, known)
    review.raise_errors()
    if "coordinator_address" in provider:
        if "max_workers" not in values:
            review.refuse(("max_workers",), "is missing, and a coordinator needs it.")
    else:
        for name in _PROVIDER_NEEDS[kind]:
            if provider.get(name) is None:
                review.refuse(("provider", name), f"is missing, and the {kind} provider needs it.")
    if kind == "local":
        addresses = [provider.get("head_ip"), *provider.get("worker_ips", ())]
        for index, address in enumerate(addresses[1:]):
            if address in addresses[: index + 1]:
                review.refuse(("provider", "worker_ips", index), "names a machine a second time. Remove it.")


def _check_node_types(values: dict[str, Any], review: Review) -> None:
    if not (node_types := values.get("available_node_types")):
        return
    if values["provider"]["type"] == "local":
        advice = "Remove it, and give `ray start` --num-cpus and --num-gpus."
        review.refuse(("available_node_types",), f"is not for the local provider. {advice}")
    elif values.get("head_node_type") not in node_types:
        review.refuse(("head_node_type",), f"must be one of available_node_types: {', '.join(node_types)}.")
    for name, node in node_types.items():
        keys, minimum = ("available_node_types", name), node.get("min_workers", 0)
        for bound in ("min_workers", "max_workers"):
            if node.get(bound, 0) < 0:
                review.refuse((*keys, bound), f"must be at least 0, not {node[bound]}.")
        if minimum > node.get("max_workers", minimum):
            review.refuse((*keys, "min_workers"), f"is {minimum}, above its max_workers of {node['max_workers']}.")
        for resource in node["resources"]:
            meant = resource.upper().removeprefix("NUM_").removeprefix("NVIDIA.COM/").removesuffix("S")
            if meant in ("CPU", "GPU") and resource != meant:
                review.refuse((*keys, "resources", resource), f"is not a {meant} to Ray. Write {meant}.")
    minimum = sum(node.get("min_workers", 0) for node in node_types.values())
    if minimum > values.get("max_workers", minimum):
        review.refuse(("max_workers",), f"is {values['max_workers']}, but the types' min_workers add up to {minimum}.")


def _with_rays_defaults(values: dict[str, Any], review: Review) -> dict[str, Any]:
    """The file with Ray's defaults filled in, after Ray's own checks, which have the last word."""
    config: dict[str, Any] = {}
    try:
        config = check_launcher_config(values)
    except MissingName:
        raise
    except Exception as error:  # Ray raises many kinds, AssertionError among them
        place = ("docker",) if isinstance(error, AssertionError) and "docker" in values else ()
        review.refuse(place, f"is refused by Ray: {str(error).partition(chr(10))[0].rstrip('.')}.")
    review.raise_errors()
    return config


def _check_safety(given: dict[str, Any], config: dict[str, Any], review: Review) -> None:
    """Warn of open ports, no token, drifting versions and little shared memory. `config` includes Ray's defaults."""
    if config.get("auth_mode") == "disabled":
        review.warn(("auth_mode",), f"is disabled, {NO_TOKEN}")
    _check_start(given, config, review)
    for index, rule in enumerate(config["provider"].get("security_group", {}).get("IpPermissions", ())):
        _check_rule(("provider", "security_group", "IpPermissions", index), rule, review)
    if "setup_commands" not in given and "ray-wheels/latest" in " ".join(config.get("setup_commands", ())):
        review.warn(("setup_commands",), "is left out, and Ray's default installs a nightly Ray on a node with none.")
    _check_docker(("docker",), config.get("docker", {}), review)
    for name, node in config["available_node_types"].items():
        _check_docker(("available_node_types", name, "docker"), node.get("docker", {}), review)


def _check_start(given: dict[str, Any], config: dict[str, Any], review: Review) -> None:
    key = "head_start_ray_commands"
    commands = " ".join(config.get(key, ()))
    if re.search(r"--dashboard-host[= ]+[\"']?(0\.0\.0\.0|::(?!1))", commands):
        subject = "opens" if key in given else "is left out, and Ray's default opens"
        review.warn(
            (key,),
            f"{subject} the dashboard and the Jobs API on every interface (0.0.0.0). "
            "Use --dashboard-host=127.0.0.1, and reach it with `ray dashboard`.",
        )
    if "ray start" in commands and "--autoscaling-config" not in commands and config["max_workers"]:
        review.warn((key,), "lacks --autoscaling-config=~/ray_bootstrap_config.yaml, so no worker would start.")


def _check_rule(keys: Keys, rule: Any, review: Review) -> None:
    try:
        sources = [one["CidrIp"] for one in rule.get("IpRanges", ())]
        sources += [one["CidrIpv6"] for one in rule.get("Ipv6Ranges", ())]
        networks = [ipaddress.ip_network(source, strict=False) for source in sources]
    except (AttributeError, KeyError, TypeError, ValueError):
        review.refuse(keys, "must be a rule whose IpRanges are such as [{CidrIp: 203.0.113.0/24}].")
        return
    first, last, protocol = rule.get("FromPort"), rule.get("ToPort"), str(rule.get("IpProtocol"))
    is_harmless = protocol.startswith("icmp") or (protocol != "-1" and first == last == 22)
    ports = "every port" if protocol == "-1" else f"port {first}" if first == last else f"ports {first} to {last}"
    for network in networks:
        if network.prefixlen < _MIN_PREFIX_LENGTH and not str(network).startswith("fc00:") and not is_harmless:
            review.warn(keys, f"opens {ports} to the world ({network}). Remove it: `ray dashboard` goes through SSH.")


def _check_docker(keys: Keys, docker: dict[str, Any], review: Review) -> None:
    for name, value in docker.items():
        if name.endswith("image") and value:
            check_pinned((*keys, name), value, review)
        elif name.endswith("run_options"):
            size = re.search(r"--shm-size[= ]+[\"']?([\d.]*\d)([kmg]?)", " ".join(map(str, value)).lower())
            if size and int(size[1].partition(".")[0] or 0) * 1024 ** " kmg".index(size[2] or " ") < MIN_SHM_BYTES:
                review.warn((*keys, name), SMALL_SHM)
    if docker.get("disable_shm_size_detection") and not re.search("--shm-size|--ipc", str(docker)):
        review.warn((*keys, "disable_shm_size_detection"), f"without --shm-size {SMALL_SHM}")


def _cloud_node_types(name: str, config: dict[str, Any], review: Review) -> list[NodeType]:
    """One entry of available_node_types. The head's gives two node types if workers may be of it too."""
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
    minimum, maximum = node["min_workers"], min(node["max_workers"], config["max_workers"])
    if maximum < node["max_workers"]:
        review.warn((*keys, "max_workers"), f"is never reached: the whole cluster's max_workers is {maximum}.")
    workers = NodeType(name, machine, resources, minimum, maximum, is_spot=_is_spot(settings), is_stated=not lacking)
    if not is_head:
        return [workers]
    if workers.is_spot:
        review.warn((*keys, "node_config"), "makes the head a spot machine, and losing the head ends every run.")
    return [replace(workers, min_nodes=1, max_nodes=1, is_head=True), *([workers] if maximum else [])]


def _machine(keys: Keys, settings: dict[str, Any], provider: str, review: Review) -> tuple[str, bool]:
    """A node's machine type, and whether its name is that of one with GPUs."""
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


def _local_node_types(config: dict[str, Any], review: Review) -> list[NodeType]:
    """The machines of the local provider. It has no node types, so only `ray start` can say what a machine has."""
    [counts] = config["available_node_types"].values()
    head = replace(_started_by("head", config, review), is_head=True)
    if not (maximum := counts["max_workers"]):
        return [head]
    minimum = min(counts["min_workers"], maximum)
    return [head, replace(_started_by("worker", config, review), min_nodes=minimum, max_nodes=maximum)]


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
