#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2 --gpus-per-node=4 --cpus-per-task=8
#SBATCH --signal=TERM@120 --requeue --open-mode=append
#
# Trains on two nodes, with two workers on each and two cards a worker, through any number of time
# limits. Submit it where `python` has trainer, and pass the run's flags:
#
#   sbatch --time=4:00:00 examples/slurm.sh --config=cifar94 --data_dir=/data

# Some releases of Slurm do not pass the job's processors on to `srun`.
srun --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m trainer --strategy=multi_worker --towers=2 --run_dir="runs/slurm_$SLURM_JOB_ID" "$@"
code=$?

# Two minutes before the limit, the workers get SIGTERM, save, and exit with 143. Slurm takes that
# as the job's end, so ask for another turn. The job keeps its number, and so resumes its folder.
if ((code == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
