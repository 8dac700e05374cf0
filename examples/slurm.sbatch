#!/usr/bin/env bash
# Runs a study in an allocation that you describe yourself, with avsweep's environment active:
#
#   sbatch slurm.sbatch study.yaml [KEY=VALUE ...]
#
# Three minutes before the time limit, the study saves and exits. Submit it again to continue.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=32
#SBATCH --time=24:00:00 --signal=B:TERM@180 --requeue --open-mode=append
exec avsweep run "$@" --address slurm
