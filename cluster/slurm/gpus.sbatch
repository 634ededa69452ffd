#!/bin/bash
# One run on 2 nodes of 4 GPUs. From the environment that has orchestrator:
#   sbatch --partition=NAME cluster/slurm/gpus.sbatch config.yaml [KEY.PATH=VALUE]...
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --mem=64G
#SBATCH --time=4:00:00
# Five minutes before the limit the run saves and requeues the job, which then adds to the same log.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail
# With this, the hosts' tasks know each other from other users'. Without it they use MUNGE.
ORCHESTRATOR_SLURM_SECRET="$(head -c 32 /dev/urandom | base64)"
export ORCHESTRATOR_SLURM_SECRET
# Only what srun starts gets the warning, and some versions of it forget --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m orchestrator run "$@"
