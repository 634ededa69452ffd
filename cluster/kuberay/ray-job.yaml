# One run on Kubernetes: it starts a cluster with two pods of 4 GPUs each, trains on all 8, and removes the cluster.
# For KubeRay 1.7. Validated offline, and never run on Kubernetes. The image is that of the Dockerfile beside this.
# The config, its data and its output lie on a ReadWriteMany volume that user 1000 can write to, mounted at /shared.
#
#     kubectl apply --filename cluster/kuberay/ray-job.yaml
#     kubectl logs --follow job/orchestrator-run
#     kubectl delete --filename cluster/kuberay/ray-job.yaml

apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator-run
spec:
  # Inside a Ray job, `run` joins the job's cluster, so the config needs no address.
  entrypoint: python -m orchestrator run /shared/config.yaml
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"   # time for a checkpoint when the job is stopped
  backoffLimit: 2                 # each retry gets a new cluster, and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"             # no training worker lands here
        disable-usage-stats: "true"
      template:
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: ray
              image: &image replace-me/orchestrator:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shm, mountPath: /dev/shm}
                - {name: shared, mountPath: /shared}
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
            - &shared
              name: shared
              persistentVolumeClaim: {claimName: replace-me}
    workerGroupSpecs:
      - groupName: gpu
        # A fixed size, so that all are up when the run starts and resources.workers: auto takes every GPU.
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 120   # time for a checkpoint when a pod is evicted
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                env:                  # or Ray ends the node after 30 of those seconds
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  limits: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "4"}
                volumeMounts: *mounts
            volumes:
              - name: shm           # what it holds counts against the pod's memory
                emptyDir: {medium: Memory, sizeLimit: 64Gi}
              - *shared
