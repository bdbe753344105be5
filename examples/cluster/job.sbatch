#!/usr/bin/env bash
# Runs a program under the preload on every node of a Slurm job.
#
#   sbatch --nodes 2 --ntasks-per-node 8 job.sbatch PREFIX PROGRAM [ARG...]
#
# PREFIX is where pinwatch is installed or unpacked, on a file system that the nodes share.
#SBATCH --job-name=pinwatch
set -euo pipefail
prefix=$1
shift

# Slurm would otherwise copy the login node's limit of locked memory, which is often small.
step=(srun --propagate=NONE)

# Compute nodes can have another kernel than the login node, so each is asked.
"${step[@]}" --label --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "$prefix/bin/pinwatch" doctor

# Only the ranks get the preload, and srun itself does not.
preload=$(echo "$prefix"/lib*/libpinwatch-preload.so)
"${step[@]}" --export="ALL,LD_PRELOAD=$preload" "$@"
