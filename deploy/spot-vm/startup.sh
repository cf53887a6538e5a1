#!/bin/bash
# The start-up script of a spot VM: its user data on AWS, `startup-script` on GCP, custom data on
# Azure. Have a group of size one replace the VM, and each new one goes on where the last stopped.
# It expects syncd and python on PATH, and train.py in the working directory; the image has them.
set -eu

export SYNCD_EXPERIMENT=${SYNCD_EXPERIMENT-line-fit}
export SYNCD_TO=${SYNCD_TO-s3://BUCKET/$SYNCD_EXPERIMENT}
export SYNCD_TRACK=${SYNCD_TRACK-mlflow://$SYNCD_EXPERIMENT}
export MLFLOW_TRACKING_URI=${MLFLOW_TRACKING_URI-http://MLFLOW_HOST:5000}
# No signal announces the end of a spot VM, so syncd polls for the notice: aws, gcp or azure.
export SYNCD_SPOT=${SYNCD_SPOT-aws}

root=${RUNS:-/var/tmp/runs}/$SYNCD_EXPERIMENT
exec syncd run "$root" --trial main --latest-checkpoint --resume strict --max-restarts 3 -- \
    python train.py "$root" 0.01 3000
