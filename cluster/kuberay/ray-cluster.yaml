# A standing Ray cluster on Kubernetes: a CPU head, and up to two pods of 4 GPUs each that start when a run needs them.
# For KubeRay 1.7. Validated offline, and never run on Kubernetes. The image is that of the Dockerfile beside this.
#
#     kubectl apply --filename cluster/kuberay/ray-cluster.yaml
#     kubectl port-forward service/orchestrator-head-svc 8265    # leave it running
#     export RAY_AUTH_TOKEN=$(kubectl get secret orchestrator --output jsonpath='{.data.auth_token}' | base64 --decode)
#     orchestrator submit config.yaml resources.workers=8 output=s3://BUCKET/run --address http://127.0.0.1:8265
#     kubectl delete --filename cluster/kuberay/ray-cluster.yaml

apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: orchestrator
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"               # no training worker lands here
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: ray
            image: &image replace-me/orchestrator:0.1.0
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: &mounts
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      # To start pods for resources.accelerator, the autoscaler must know their card. Name it, with a nodeSelector:
      # resources: {"accelerator_type:A100": "1"}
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
            - name: shm             # what it holds counts against the pod's memory
              emptyDir: {medium: Memory, sizeLimit: 64Gi}
