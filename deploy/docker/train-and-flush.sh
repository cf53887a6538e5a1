#!/bin/sh
# The trainer's container beside a syncd sidecar: train-and-flush.sh ROOT [ARGUMENT]...
#
# `train && syncd flush` is not enough. A shell passes no signal on, so the trainer would not hear
# that it has to save, and would be killed when no time is left to upload.
set -u
root=$1

# Without `syncd run` the trainer has to find its checkpoint. Adapt these two commands to yours.
SYNCD_RESUME_FROM=$(find "$root" -name .syncd-complete -printf '%h\n' | sort -V | tail -n 1)
SYNCD_RESUME_FROM=$SYNCD_RESUME_FROM python /app/train.py "$@" &
trainer=$!

interrupted=""
trap 'interrupted=yes; kill -TERM "$trainer" 2>/dev/null' TERM INT
wait "$trainer"
code=$?
if [ "$interrupted" ]; then
    until wait; do :; done  # each signal cuts the wait short
    code=143  # also if the trainer gave 0, or the job would count as done
fi

# Once this container has ended the sidecar has only its grace, which a large model outlasts.
if [ "$code" -eq 0 ]; then
    syncd flush "$root" --final || code=1  # its last save is whole, whatever its looks
else
    syncd flush "$root"
fi
exit "$code"
