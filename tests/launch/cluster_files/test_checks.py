"""The errors and warnings about `ray up` and KubeRay files."""

import re

import pytest

from orchestrator.commands.cluster import check, read_cluster
from orchestrator.errors import InputError
from tests.launch.cluster_files.editing import CLUSTER, edited
from tests.support.runs import DIGITS

AWS, GCP, OWN = "aws.yaml", "gcp.yaml", "on-premises.yaml"
PODS, JOB = "kuberay/ray-cluster.yaml", "kuberay/ray-job.yaml"
GPU_TYPE, GROUP = "available_node_types.gpu", "spec.workerGroupSpecs[0]"
CONTAINER = f"{GROUP}.template.spec.containers[0]"


def rule(ports, ranges):
    return f"security_group: {{GroupName: x, IpPermissions: [{{{ports}, {ranges}}}]}}\n  region:"


# Each message starts with the key, and ... stands for any words.
MISTAKES = [
    (AWS, "idle_timeout_minutes:", "idle_timeout_minute:", "idle_timeout_minute ... mean idle_"),
    (AWS, "idle_timeout_minutes:", "max_workers:", "max_workers ... twice ... line 11"),
    (AWS, "idle_timeout_minutes:", "7:", "7 ... choices"),
    (AWS, "region:", "regoin:", "provider.regoin ... mean region?"),
    (AWS, "type: aws", "type: ec2", "provider.type is ec2"),
    (AWS, "GPU: 4", 'GPU: "4"', f"{GPU_TYPE}.resources.GPU ... quotes off"),
    (AWS, "GPU: 4", "gpu: 4", f"{GPU_TYPE}.resources.gpu ... Write GPU"),
    (AWS, "min_workers: 0", "min_workers: 3", f"{GPU_TYPE}.min_workers is 3 ... max_workers of 2"),
    (AWS, "head_node_type: head", "head_node_type: cpu", "head_node_type ... available_node_types: head"),
    (AWS, "InstanceType: g5", "instanceType: g5", f"{GPU_TYPE}.node_config.instanceType ... mean"),
    (AWS, "docker:\n  container_name: orchestrator", "docker:", "docker ... Ray: Must provide"),
    (AWS, "region:", rule("FromPort: 1", "IpRanges: [all]"), "provider.security_group.IpPermissions[0] ... IpRanges"),
    (GCP, "GPU: 4", "GPU: 8", f"{GPU_TYPE}.resources.GPU is 8 ... attaches 4"),
    (GCP, "project_id: replace-me", "project_id:", "provider.project_id is missing"),
    (OWN, "[replace-me-worker-1", "[replace-me-head", "provider.worker_ips[0] ... second time"),
    (OWN, "auth_mode: token", "available_node_types: {a: {resources: {}, node_config: {}}}", "available_node_types is"),
    (PODS, "apiVersion: ray.io/v1", "apiVersion: v1", "apiVersion ... ray.io/v1, not v1"),
    (PODS, "name: orchestrator", "name: " + "a" * 54, "metadata.name ... 53 lower-case"),
    (JOB, "name: orchestrator-run", "name: " + "a" * 48, "metadata.name ... 47 lower-case"),
    (PODS, '"2.61.0"', '"2.9.0"', "spec.rayVersion ... 2.52"),
    (PODS, 'num-cpus: "0"', "num-cpus: 0", "spec.headGroupSpec.rayStartParams.num-cpus ... Put quotes"),
    (PODS, 'stats: "true"', "stats: yes", "spec.headGroupSpec.rayStartParams.disable-usage-stats must be text"),
    (PODS, "headGroupSpec:", "headGroupSpecs:", "spec.headGroupSpecs ... mean headGroupSpec?"),
    (PODS, "maxReplicas:", "maxReplica:", f"{GROUP}.maxReplica ... mean maxReplicas?"),
    (PODS, "minReplicas: 0", "minReplicas: 3", f"{GROUP}.minReplicas is 3 ... maxReplicas of 2"),
    (PODS, "memory: 128Gi", "memory: 128GB", f"{CONTAINER}.resources.limits.memory ... quantity"),
    (PODS, 'nvidia.com/gpu: "4"', "gpu: 4", f"{CONTAINER}.resources.limits.gpu ... nvidia.com/gpu"),
    (PODS, 'gpu: "4"', 'gpus: "4"', f"{CONTAINER}.resources.limits.nvidia.com/gpus ... mean"),
    (PODS, 'gpu: "4"', "gpu: 0.5", f"{CONTAINER}.resources.limits.nvidia.com/gpu ... whole number"),
    (PODS, 'limits: {cpu: "32"', 'requests: {cpu: "32"', f"{CONTAINER}.resources.requests.nvidia.com/gpu must be in"),
    (PODS, "{name: shm,", "{name: memory,", "spec.headGroupSpec.template.spec.containers[0].volumeMounts[0].name is"),
    (JOB, "runtimeEnvYAML: |\n    env_vars:", "runtimeEnvYAML: |\n    [env_vars:", "spec.runtimeEnvYAML must hold"),
    (JOB, "entrypoint: python -m orchestrator run /shared/config.yaml", 'entrypoint: ""', "spec.entrypoint is missing"),
]


@pytest.mark.parametrize(("name", "old", "new", "message"), MISTAKES, ids=[case[3][-40:] for case in MISTAKES])
def test_a_mistake_is_refused_with_its_file_line_and_key(tmp_path, name, old, new, message):
    path, line = edited(tmp_path, name, old, new)
    pattern = "[ ,].*".join(map(re.escape, f"{path}:{line}: {message}".split(" ... ")))
    with pytest.raises(InputError, match=pattern):
        read_cluster(path)


TCP = "IpProtocol: tcp, FromPort: {0}, ToPort: {0}".format
EVERYONE = "IpRanges: [{CidrIp: 0.0.0.0/0}]"
RISKS = [
    (AWS, "region:", rule(TCP(8265), EVERYONE), "port 8265"),
    (AWS, "region:", rule("IpProtocol: -1", 'Ipv6Ranges: [{CidrIpv6: "::/0"}]'), "every port"),
    (AWS, "host=127.0.0.1", "host 0.0.0.0", "every interface"),
    (AWS, "auth_mode: token", "auth_mode: disabled", "is disabled"),
    (AWS, "2.61.0-py311-gpu", "latest-gpu", "docker.worker_image"),
    (AWS, "--shm-size=96g", "--shm-size=64m", "under 1 GB"),
    (AWS, "GPU: 4, ", "", "has no GPU"),
    (AWS, "g5.12xlarge", "m5.12xlarge", "m5.12xlarge"),
    (AWS, "max_workers: 2", "max_workers: 1", "is never reached"),
    (AWS, "--autoscaling-config=~/ray_bootstrap_config.yaml", "", "--autoscaling-config"),
    (AWS, "region:", "colour: blue\n  region:", "provider.colour"),
    (OWN, "--num-gpus=4", "", "--num-gpus"),
    (PODS, "ClusterIP", "LoadBalancer", "outside Kubernetes"),
    (JOB, "serviceType: ClusterIP", "headService: {spec: {type: NodePort}}", "outside Kubernetes"),
    (PODS, "tolerations:", "hostNetwork: true\n          tolerations:", "hostNetwork"),
    (PODS, "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "OTHER", 'Set RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S to "110"'),
    (PODS, "GracePeriodSeconds: 120", "GracePeriodSeconds: 60", "kills the pod after 60 seconds"),
    (PODS, "mode: token", "mode: disabled", "is disabled"),
    (PODS, "medium: Memory, sizeLimit: 64Gi", "sizeLimit: 64Gi", "medium: Memory"),
    (PODS, "sizeLimit: 64Gi", "sizeLimit: 64Mi", "under 1 GB"),
    (PODS, "Autoscaling: true", "Autoscaling: false", "enableInTreeAutoscaling"),
]


@pytest.mark.parametrize(("name", "old", "new", "message"), RISKS, ids=[case[3][-40:] for case in RISKS])
def test_a_risk_is_one_warning(tmp_path, name, old, new, message):
    [warning] = read_cluster(edited(tmp_path, name, old, new)[0]).warnings
    assert message in warning


@pytest.mark.parametrize("given", [rule(TCP(22), EVERYONE), rule(TCP(8265), "IpRanges: [{CidrIp: 10.0.0.0/8}]")])
def test_ssh_and_a_private_network_are_no_risk(tmp_path, given):
    assert read_cluster(edited(tmp_path, AWS, "region:", given)[0]).warnings == []


def test_what_a_short_file_takes_from_rays_defaults_is_judged_too(tmp_path):
    (path := tmp_path / "short.yaml").write_text("cluster_name: short\nprovider: {type: aws, region: us-west-2}\n")
    warnings = "\n".join(read_cluster(path).warnings)
    assert "default opens" in warnings
    assert "nightly" in warnings


def test_a_secret_in_the_wrong_place_is_not_printed(tmp_path):
    path, _ = edited(tmp_path, GCP, "region:", "gcp_credentials: [my-private-key]\n  region:")
    with pytest.raises(InputError, match="gcp_credentials must be") as refusal:
        read_cluster(path)
    assert "my-private-key" not in str(refusal.value)


def test_a_job_is_found_among_other_kubernetes_objects_with_its_own_lines(tmp_path):
    path, line = edited(tmp_path, JOB, "backoffLimit: 2", "backoffLimit: -2")
    path.write_text("apiVersion: v1\nkind: ConfigMap\n---\n" + path.read_text() + "---\n")
    with pytest.raises(InputError, match=f":{line + 3}: spec.backoffLimit .*least 0"):
        read_cluster(path)


def test_a_group_with_no_maximum_has_none_in_the_totals(tmp_path):
    text, found = check(edited(tmp_path, PODS, "      maxReplicas: 2\n", "")[0])
    assert (found["max_nodes"], found["max_gpus"]) == (None, None)
    assert "Nodes: 1 or more. GPUs: 0 or more." in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DIGITS.read_text(), "describes no cluster"),
        ("", "describes no cluster"),
        ((CLUSTER / PODS).read_text() + "---\n" + (CLUSTER / JOB).read_text(), "second cluster"),
        ("provider: &p {type: aws, tags: *p}", "contains it"),
        ("provider:\n" + "- " * 100 + "x", "limit of 64 levels"),
    ],
    ids=["config", "empty", "two", "alias", "deep"],
)
def test_another_kind_of_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "file.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_cluster(path)
