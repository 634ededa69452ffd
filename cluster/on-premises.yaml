# A Ray cluster on three machines of your own, with 4 GPUs each. The head trains too.
# Each needs SSH, Docker, NVIDIA's container toolkit and a folder that all share, here /mnt/shared.
# Validated offline, and never started with `ray up`. Put in your addresses, user, CPUs and GPUs.
#
#     ray up cluster/on-premises.yaml           # from the repository's root
#     ray dashboard cluster/on-premises.yaml    # an SSH tunnel to the Jobs API; leave it running
#     orchestrator submit config.yaml output=/mnt/shared/run --address http://127.0.0.1:8265
#     ray down cluster/on-premises.yaml

cluster_name: orchestrator
auth_mode: token

provider:
  type: local
  # Addresses on a private network: nothing here sets up a firewall, and torch's own ports take no token.
  head_ip: replace-me-head
  worker_ips: [replace-me-worker-1, replace-me-worker-2]

auth:
  ssh_user: replace-me
  ssh_private_key: ~/.ssh/replace-me   # `ray up` copies it to the head, so make one for this purpose

# In a container, `ray down` cannot reach other people's Ray processes on the same machines.
docker:
  container_name: orchestrator
  image: rayproject/ray:2.61.0-py311-gpu
  run_options:
    - --shm-size=64g
    - --ulimit nofile=65536:65536
    - --ulimit memlock=-1
    # With InfiniBand or RoCE, add the next line and install rdma-core in the image, or NCCL falls back to TCP.
    # - --device=/dev/infiniband --cap-add=IPC_LOCK
    - --volume /mnt/shared:/mnt/shared   # the image's user, number 1000, must be able to write there

file_mounts:
  ~/source: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - pip install --constraint ~/source/constraints.txt "$HOME/source[huggingface,images,optuna]"

# This provider has no node types, so `cluster check` and `plan --cluster` count what these commands state.
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --num-cpus=32 --num-gpus=4 --resources='{"accelerator_type:A100": 1}'
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    ray start --address=$RAY_HEAD_IP:6379
    --num-cpus=32 --num-gpus=4 --resources='{"accelerator_type:A100": 1}'
