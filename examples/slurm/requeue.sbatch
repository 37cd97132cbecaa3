#!/bin/bash
# Needs no machine outside the job: when a node dies, Slurm starts the whole job again.
#
#   sbatch examples/slurm/requeue.sbatch
#
# The fast saves help only if the job gets most of its old nodes back, and the cluster has not wiped their folder.
# Many wipe /dev/shm between jobs, so this one uses the node's disk. Otherwise it resumes from the durable save.
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# A rank that crashes on a healthy node is restarted by torchrun, within the job.
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29400" --rdzv-id "$SLURM_JOB_ID" \
    examples/elastic.py --local_dir "/var/tmp/$USER/elastic"
