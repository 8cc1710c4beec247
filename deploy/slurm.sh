#!/usr/bin/env bash
# Runs a program as one rank for each task:  sbatch deploy/slurm.sh ./train --epochs 3
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
set -euo pipefail

# The port depends on the job, as jobs may share a node.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export UNISONO_RENDEZVOUS=${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))
# srun passes the environment on, so the nodes need no shared home for a secret.
UNISONO_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export UNISONO_SECRET

srun --export=ALL --kill-on-bad-exit "$@"
