#!/bin/bash
# Three trials that outlast the time limit and preemption: sbatch array.sbatch
# It expects syncd on PATH, and train.py in the directory that you submit from.
#SBATCH --job-name=line-fit
#SBATCH --array=0-2
#SBATCH --time=04:00:00
#SBATCH --cpus-per-task=2
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
#SBATCH --output=%x-%a.out
set -u

# By the job's name, not its id, so that a job that is submitted again goes on too.
export SYNCD_EXPERIMENT=$SLURM_JOB_NAME
export SYNCD_TO=${SYNCD_TO-s3://BUCKET/$SYNCD_EXPERIMENT}
export SYNCD_TRACK=${SYNCD_TRACK-mlflow://$SYNCD_EXPERIMENT}
export MLFLOW_TRACKING_URI=${MLFLOW_TRACKING_URI-http://MLFLOW_HOST:5000}

rate=1e-$SLURM_ARRAY_TASK_ID
trial=lr-$rate
# The node's own disk, unless RUNS names a shared one for relay.sh.
root=${RUNS:-${TMPDIR:-/tmp}/syncd-job-$SLURM_JOB_ID}/$trial

# In the background, since a shell runs no trap while it waits for a command in the foreground.
syncd run "$root" --trial "$trial" --grace 100s --latest-checkpoint -- \
    python train.py "$root" "$rate" 3000 &
syncd=$!

ending=""
trap 'ending=${ending:-time-limit}; kill -TERM "$syncd"' USR1
# Preemption or scancel. SLURM kills what is left of the job as soon as this shell has ended.
trap 'ending=by-slurm; kill -TERM "$syncd"' TERM

wait "$syncd"
code=$?
if [[ $ending ]]; then
    until wait; do :; done  # each signal cuts the wait short
fi
if [[ $ending == time-limit ]]; then
    # SLURM itself requeues only after preemption or a node's failure. The last task's
    # SLURM_JOB_ID is also that of the whole array, so the task is named by its index.
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit "$code"
