#!/bin/bash
# Runs a program on 2 nodes of 8 ranks:  sbatch two-nodes.sbatch PROGRAM ARGS...
# Options on sbatch's command line, such as --nodes=4, override those below.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
set -euo pipefail

# A rank sizes its own thread pools, but too late for a shared BLAS library, and not for a script around it.
export RAYON_NUM_THREADS=$SLURM_CPUS_PER_TASK OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# A fresh secret, for nodes that share no home folder. It travels in the environment, so no argument list shows it.
DIST_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export DIST_SECRET

# The ranks find the master and its port from Slurm's variables. Some releases of srun do not inherit
# --cpus-per-task, and --export=ALL passes the variables above even after `sbatch --export=NONE`.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --kill-on-bad-exit=1 --label "${@:?name the program to run}"
