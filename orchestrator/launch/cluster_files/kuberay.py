"""Reading a KubeRay file, a RayCluster or a RayJob: its schema, and the operator's rules that no schema holds."""

import re
from contextlib import suppress
from typing import Any

from ruamel.yaml.error import YAMLError

from orchestrator.config.yaml_io import Keys, UnusableYaml, parse_yaml
from orchestrator.launch.cluster_files.checks import MIN_SHM_BYTES, NO_TOKEN, SMALL_SHM, Review, check_pinned
from orchestrator.launch.cluster_files.cluster import UNLIMITED, Cluster, NodeType
from orchestrator.launch.ray_backend.compat import MissingName, kuberay_resources, parse_quantity

_DRAIN_VARIABLE, _USUAL_GRACE_SECONDS = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", 30  # both Ray's and Kubernetes'
_GPU = "nvidia.com/gpu"
_RESOURCES = ("cpu", "memory", "ephemeral-storage", _GPU)
_FIRST_WITH_TOKENS = [2, 52]

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_FLAG: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 0}
_TEXTS: Schema = {"type": "object", "additionalProperties": _TEXT}
_QUANTITY: Schema = {
    "type": ["string", "number"],
    "pattern": r"^(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d{1,2})?$",
    "minimum": 0,
    "description": "a Kubernetes quantity, such as 4, 500m or 16Gi",
}


def _object(checked: Schema, unchecked: str = "", required: tuple[str, ...] = ()) -> Schema:
    """The schema of a mapping. `unchecked` lists the keys that may hold anything."""
    properties: Schema = {name: {} for name in unchecked.split()} | checked
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _list(member: Schema, minimum: int = 0) -> Schema:
    return {"type": "array", "items": member, "minItems": minimum}


def _choice(*choices: str) -> Schema:
    return {"enum": choices}


def _name(longest: int) -> Schema:
    description = f"at most {longest} lower-case letters, digits and dashes, with a letter first"
    return _TEXT | {"pattern": rf"^[a-z]([-a-z0-9]{{0,{longest - 2}}}[a-z0-9])?$", "description": description}


_QUANTITIES = {"type": "object", "additionalProperties": _QUANTITY}
_CONTAINER = _object(
    {
        "name": _TEXT,
        "image": _TEXT,
        "resources": _object({"limits": _QUANTITIES, "requests": _QUANTITIES}, "claims"),
        "env": _list(_object({"name": _TEXT, "value": _TEXT}, "valueFrom", ("name",))),
        "ports": _list(_object({"containerPort": _COUNT, "hostPort": _COUNT}, "name protocol hostIP")),
        "volumeMounts": _list(
            _object(
                {"name": _TEXT, "mountPath": _TEXT},
                "readOnly recursiveReadOnly subPath subPathExpr mountPropagation",
                ("name", "mountPath"),
            )
        ),
    },
    "args command envFrom imagePullPolicy lifecycle livenessProbe readinessProbe startupProbe securityContext "
    "workingDir resizePolicy restartPolicy restartPolicyRules stdin stdinOnce tty volumeDevices "
    "terminationMessagePath terminationMessagePolicy",
    ("name", "image"),
)
_VOLUME = {
    "type": "object",
    "required": ["name"],
    "properties": {"name": _TEXT, "emptyDir": _object({"medium": _TEXT, "sizeLimit": _QUANTITY})},
}
_POD = _object(
    {
        "containers": _list(_CONTAINER, minimum=1),
        "initContainers": _list(_CONTAINER),
        "volumes": _list(_VOLUME),
        "nodeSelector": _TEXTS,
        "hostNetwork": _FLAG,
        "terminationGracePeriodSeconds": _COUNT,
    },
    "activeDeadlineSeconds affinity automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks "
    "ephemeralContainers hostAliases hostIPC hostPID hostUsers hostname imagePullSecrets nodeName os overhead "
    "preemptionPolicy priority priorityClassName readinessGates resourceClaims resources restartPolicy "
    "runtimeClassName schedulerName schedulingGates securityContext serviceAccount serviceAccountName "
    "setHostnameAsFQDN shareProcessNamespace subdomain tolerations topologySpreadConstraints",
    ("containers",),
)
_TEMPLATE = _object({"spec": _POD}, "metadata", ("spec",))
_GROUP = {"template": _TEMPLATE, "rayStartParams": _TEXTS, "resources": _TEXTS, "labels": _TEXTS}
_SERVICE_TYPE = _choice("ClusterIP", "NodePort", "LoadBalancer", "ExternalName")
_SERVICE = {"type": "object", "properties": {"spec": {"type": "object", "properties": {"type": _SERVICE_TYPE}}}}
_CLUSTER = _object(
    {
        "rayVersion": _TEXT,
        "authOptions": _object({"mode": _choice("token", "disabled")}, "secretName enableK8sTokenAuth"),
        "enableInTreeAutoscaling": _FLAG,
        "autoscalerOptions": _object(
            {
                "version": _choice("v1", "v2"),
                "upscalingMode": _choice("Default", "Aggressive", "Conservative"),
                "idleTimeoutSeconds": _COUNT,
            },
            "resources image imagePullPolicy securityContext env envFrom volumeMounts",
        ),
        "headGroupSpec": _object(
            _GROUP | {"serviceType": _SERVICE_TYPE, "headService": _SERVICE, "enableIngress": _FLAG},
            required=("template",),
        ),
        "workerGroupSpecs": _list(
            _object(
                _GROUP
                | {"groupName": _TEXT, "numOfHosts": _COUNT | {"minimum": 1}, "suspend": _FLAG}
                | dict.fromkeys(("replicas", "minReplicas", "maxReplicas", "idleTimeoutSeconds"), _COUNT),
                "scaleStrategy priority",
                ("groupName", "template"),
            )
        ),
    },
    "suspend managedBy upgradeStrategy headServiceAnnotations gcsFaultToleranceOptions networkPolicy "
    "historyServerOptions",
    ("headGroupSpec",),
)
_JOB = _object(
    {
        "rayClusterSpec": _CLUSTER,
        "entrypoint": _TEXT,
        "runtimeEnvYAML": _TEXT,
        "shutdownAfterJobFinishes": _FLAG,
        "suspend": _FLAG,
        "ttlSecondsAfterFinished": _COUNT,
        "backoffLimit": _COUNT,
        "activeDeadlineSeconds": _COUNT | {"minimum": 1},
        "submissionMode": _choice("K8sJobMode", "HTTPMode", "InteractiveMode", "SidecarMode"),
        "submitterPodTemplate": _TEMPLATE,
    },
    "clusterSelector metadata submitterConfig managedBy deletionStrategy jobId entrypointResources "
    "entrypointNumCpus entrypointNumGpus preRunningDeadlineSeconds",
)


def _schema_of(kind: str) -> Schema:
    spec, longest = (_JOB, 47) if kind == "RayJob" else (_CLUSTER, 53)
    metadata = {"type": "object", "properties": {"name": _name(longest), "labels": _TEXTS, "annotations": _TEXTS}}
    checked = {"apiVersion": _choice("ray.io/v1"), "metadata": metadata, "spec": spec}
    return _object(checked, "kind status", tuple(checked))


def read_kuberay(values: dict[str, Any], review: Review) -> Cluster:
    review.check_schema(values, _schema_of(values["kind"]), is_complete=False)
    review.raise_errors()
    if not (name := values["metadata"].get("name") or values["metadata"].get("generateName")):
        review.refuse(("metadata", "name"), "is missing.")
    keys: Keys = ("spec",)
    spec = values["spec"]
    if values["kind"] == "RayJob":
        _check_job(spec, review)
        review.raise_errors()
        keys, spec = (*keys, "rayClusterSpec"), spec["rayClusterSpec"]
    _check_token(keys, spec, review)
    head, at = spec["headGroupSpec"], (*keys, "headGroupSpec")
    _check_service(at, head, review)
    _check_pod(at, head, review)
    node_types = [NodeType("head", "", _group_resources(at, head, review), 1, 1, is_head=True)]
    for index, group in enumerate(spec.get("workerGroupSpecs", ())):
        at = (*keys, "workerGroupSpecs", index)
        if any(group["groupName"] == other.name for other in node_types[1:]):
            review.refuse((*at, "groupName"), "is that of an earlier group. Give each its own.")
        _check_pod(at, group, review)
        _check_drain_time(at, group, review)
        counts = _pod_counts(at, group, spec.get("enableInTreeAutoscaling", False), review)
        node_types.append(NodeType(group["groupName"], "", _group_resources(at, group, review), *counts))
    return Cluster(str(name), values["kind"], node_types)


def _pod_counts(keys: Keys, group: dict[str, Any], autoscales: bool, review: Review) -> tuple[int, int]:
    """A group's number of pods at the start, and at most."""
    minimum, maximum = group.get("minReplicas", 0), group.get("maxReplicas", UNLIMITED)
    if minimum > maximum:
        review.refuse((*keys, "minReplicas"), f"is {minimum}, above its maxReplicas of {maximum}.")
    replicas = min(max(group.get("replicas", 0), minimum), maximum)
    if replicas != group.get("replicas", replicas):
        review.warn((*keys, "replicas"), f"is outside minReplicas and maxReplicas, so there will be {replicas}.")
    if not autoscales and replicas < maximum < UNLIMITED:
        review.warn((*keys, "maxReplicas"), f"is never reached: without enableInTreeAutoscaling there are {replicas}.")
    hosts = 0 if group.get("suspend") else group.get("numOfHosts", 1)
    return hosts * replicas, min(hosts * (maximum if autoscales else replicas), UNLIMITED)


def _check_job(spec: dict[str, Any], review: Review) -> None:
    if "rayClusterSpec" not in spec:
        advice = " With a clusterSelector, check the file of that cluster instead." if "clusterSelector" in spec else ""
        review.refuse(("spec", "rayClusterSpec"), f"is missing.{advice}")
    if not spec.get("entrypoint") and spec.get("submissionMode") != "InteractiveMode":
        review.refuse(("spec", "entrypoint"), "is missing. Give python -m orchestrator run CONFIG.")
    if not spec.get("shutdownAfterJobFinishes"):
        for name in ("ttlSecondsAfterFinished", "suspend"):
            if spec.get(name):
                review.refuse(("spec", name), "needs shutdownAfterJobFinishes: true.")
        if "deletionStrategy" not in spec:
            review.warn(("spec", "shutdownAfterJobFinishes"), "is not true, so the pods keep their GPUs after the job.")
    try:
        is_mapping = isinstance(parse_yaml(spec.get("runtimeEnvYAML", "")), dict | None)
    except (YAMLError, UnusableYaml, ValueError, KeyError):
        is_mapping = False
    if not is_mapping:
        review.refuse(("spec", "runtimeEnvYAML"), "must hold valid YAML, with keys such as env_vars and pip.")


def _check_token(keys: Keys, spec: dict[str, Any], review: Review) -> None:
    variables = spec["headGroupSpec"]["template"]["spec"]["containers"][0].get("env", ())  # Ray runs in the first
    if "authOptions" not in spec:
        if not any(variable["name"].startswith("RAY_AUTH_TOKEN") for variable in variables):
            review.warn((*keys, "authOptions"), "is left out, so KubeRay makes no token. Set its mode to token.")
    elif spec["authOptions"].get("mode") == "disabled":
        review.warn((*keys, "authOptions", "mode"), f"is disabled, {NO_TOKEN}")
    elif [int(part) for part in re.findall(r"\d{1,9}", spec.get("rayVersion", ""))[:2]] < _FIRST_WITH_TOKENS:
        review.refuse((*keys, "rayVersion"), "must be given, and be 2.52 or later, for token authentication.")


def _check_service(keys: Keys, head: dict[str, Any], review: Review) -> None:
    ways_in = {
        ("serviceType",): head.get("serviceType"),
        ("headService", "spec", "type"): head.get("headService", {}).get("spec", {}).get("type"),
        ("enableIngress",): head.get("enableIngress"),
    }
    for below, value in ways_in.items():
        if value in ("LoadBalancer", "NodePort", True):
            advice = "Keep a ClusterIP service, and reach it with `kubectl port-forward`."
            review.warn((*keys, *below), f"opens Ray's ports outside Kubernetes, perhaps to the world. {advice}")


def _group_resources(keys: Keys, group: dict[str, Any], review: Review) -> dict[str, float]:
    """The resources of each pod in a group, as Ray's autoscaler reads them."""
    try:
        return kuberay_resources(group, is_head="groupName" not in group)
    except MissingName:
        raise
    except (ValueError, AssertionError, ArithmeticError) as error:
        reason = " ".join(str(error).split()).rstrip(".") or "custom ones must be whole numbers"
        review.refuse(keys, f"has resources that Ray cannot read: {reason}.")
        return {}


def _check_pod(group_keys: Keys, group: dict[str, Any], review: Review) -> None:
    keys, pod = (*group_keys, "template", "spec"), group["template"]["spec"]
    volumes = {volume["name"]: index for index, volume in enumerate(pod.get("volumes", ()))}
    if pod.get("hostNetwork"):
        review.warn((*keys, "hostNetwork"), "opens Ray's ports on the node's own address, perhaps to the world.")
    for index, container in enumerate(pod["containers"]):
        at = (*keys, "containers", index)
        check_pinned((*at, "image"), container["image"], review)
        _check_amounts((*at, "resources"), container.get("resources", {}), review)
        for number, port in enumerate(container.get("ports", ())):
            if port.get("hostPort"):
                review.warn((*at, "ports", number), "has a hostPort, which opens it on the node, perhaps to the world.")
        for number, mount in enumerate(container.get("volumeMounts", ())):
            if (volume := volumes.get(mount["name"])) is None:
                review.refuse((*at, "volumeMounts", number, "name"), f"is {mount['name']}, which volumes lacks.")
            elif mount["mountPath"].rstrip("/") == "/dev/shm":
                _check_shared_memory((*keys, "volumes", volume, "emptyDir"), pod["volumes"][volume], review)


def _check_drain_time(group_keys: Keys, group: dict[str, Any], review: Review) -> None:
    """On eviction, a run has the shorter of the pod's grace period and Ray's own wait in which to save."""
    keys, pod = (*group_keys, "template", "spec"), group["template"]["spec"]
    grace = pod.get("terminationGracePeriodSeconds", _USUAL_GRACE_SECONDS)
    given = {variable["name"]: variable.get("value") for variable in pod["containers"][0].get("env", ())}
    with suppress(TypeError, ValueError):  # the value comes from elsewhere, or from another variable
        drain = float(given.get(_DRAIN_VARIABLE, _USUAL_GRACE_SECONDS))
        if drain < grace * 0.75:
            advice = f'Set {_DRAIN_VARIABLE} to "{max(grace - 10, grace * 9 // 10)}" in the first container\'s env.'
            problem = f"is {grace}, but Ray ends an evicted node after {drain:g} seconds, and with it a longer save."
            review.warn((*keys, "terminationGracePeriodSeconds"), f"{problem} {advice}")
        elif drain > grace and _DRAIN_VARIABLE in given:
            problem = f"has {_DRAIN_VARIABLE} at {drain:g}, but Kubernetes kills the pod after {grace} seconds."
            review.warn((*keys, "containers", 0, "env"), f"{problem} Raise terminationGracePeriodSeconds.")


def _check_amounts(keys: Keys, resources: dict[str, Any], review: Review) -> None:
    limits, requests = resources.get("limits", {}), resources.get("requests", {})
    for part, amounts in (("limits", limits), ("requests", requests)):
        for name in amounts:
            if name.lower() in ("gpu", "gpus"):
                review.refuse((*keys, part, name), f"is not a resource of Kubernetes. Write {_GPU}.")
        review.check_spelling((*keys, part), amounts, _RESOURCES)
    if parse_quantity(limits.get(_GPU, 0)) % 1:
        review.refuse((*keys, "limits", _GPU), "must be a whole number.")
    for name, amount in requests.items():
        if name == _GPU and parse_quantity(amount) != parse_quantity(limits.get(name, 0)):
            review.refuse((*keys, "requests", name), "must be in limits too, with the same number.")
        elif parse_quantity(amount) > parse_quantity(limits.get(name, amount)):
            review.refuse((*keys, "requests", name), f"is {amount}, above its limit of {limits[name]}.")


def _check_shared_memory(keys: Keys, volume: dict[str, Any], review: Review) -> None:
    """Check a volume that is mounted at /dev/shm. Where a pod mounts none, the operator gives it one."""
    if (folder := volume.get("emptyDir")) is None:
        return
    if folder.get("medium") != "Memory":
        review.warn(keys, "puts /dev/shm on the disk. Add medium: Memory.")
    elif parse_quantity(folder.get("sizeLimit", MIN_SHM_BYTES)) < MIN_SHM_BYTES:
        review.warn((*keys, "sizeLimit"), SMALL_SHM)
