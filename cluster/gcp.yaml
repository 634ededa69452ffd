# A Ray cluster on Google Cloud: a CPU head, and up to two nodes of 4 GPUs each that start when a run needs them.
# Validated offline, and never run on Google Cloud. Put your project's ID for each replace-me.
#
#     ray up cluster/gcp.yaml           # from the repository's root; this creates machines that cost money
#     ray dashboard cluster/gcp.yaml    # an SSH tunnel to the Jobs API; leave it running
#     orchestrator submit config.yaml resources.workers=8 output=gs://BUCKET/run --address http://127.0.0.1:8265
#     ray down cluster/gcp.yaml

cluster_name: orchestrator
auth_mode: token
max_workers: 2
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: replace-me
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false      # a stopped node still pays for its disk

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}           # no training worker lands here
    node_config:
      machineType: n2-standard-8
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # Python 3.12 and NVIDIA's driver 580. There is no container, so /dev/shm is half the memory.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
      serviceAccounts: &account   # `ray up` creates it, with access to the project's buckets
        - email: ray-autoscaler-sa-v1@replace-me.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-48
      guestAccelerators:
        - {acceleratorType: nvidia-l4, acceleratorCount: 4}
      scheduling:
        onHostMaintenance: TERMINATE   # a machine with GPUs cannot be migrated; add provisioningModel: SPOT for spot
      disks: *disks
      serviceAccounts: *account

file_mounts:
  ~/source: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - sudo loginctl enable-linger "$USER"   # or systemd may empty /dev/shm when the SSH session ends
  # training.compile needs the last two.
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv python3-dev build-essential
  - python3 -m venv ~/venv
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >> ~/.bashrc
  - pip install --constraint ~/source/constraints.txt "$HOME/source[huggingface,images,optuna]"
head_setup_commands:
  - pip install google-api-python-client==2.204.1

head_start_ray_commands:
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
