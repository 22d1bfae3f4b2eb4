#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, for the rest of a window and one save.
#SBATCH --signal=TERM@120

srun python examples/preemptible.py "runs/digits$SLURM_ARRAY_TASK_ID"
status=$?
# 143 means that the run was stopped, and has saved.
if [ "$status" -eq 143 ]; then
    # In a job array, one task's SLURM_JOB_ID is also the ID of the whole array.
    if [ -n "$SLURM_ARRAY_JOB_ID" ]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
