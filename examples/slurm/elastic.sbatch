#!/bin/bash
# Goes on with two nodes when one of three dies, and takes a new one when Slurm has found it.
#
#   STORE=login1:29400 sbatch examples/slurm/elastic.sbatch
#
# STORE is the rendezvous store, on a machine that does not train. docs/fast-recovery.md starts one.
# Each node is a job of its own, since Slurm ends a whole job when the node that runs its script dies.
#SBATCH --array=1-3
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append

# Without this, the nodes that are left keep asking for the first rank 0's machine.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

exec torchrun --nnodes 2:3 --nproc-per-node gpu --max-restarts 100 \
    --rdzv-backend c10d --rdzv-endpoint "${STORE:?}" --rdzv-id "$SLURM_ARRAY_JOB_ID" --rdzv-conf is_host=false \
    examples/elastic.py
