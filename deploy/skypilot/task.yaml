# A managed job on spot instances. From this checkout: sky jobs launch deploy/skypilot/task.yaml
# Fill in BUCKET and MLFLOW_HOST. SkyPilot finds a new instance after a preemption, and syncd resumes.
name: line-fit

resources:
  infra: aws  # one cloud, since SYNCD_SPOT has to name it
  cpus: 2+
  use_spot: true

workdir: .

envs:
  SYNCD_EXPERIMENT: line-fit
  SYNCD_TO: s3://BUCKET/line-fit
  SYNCD_TRACK: mlflow://line-fit
  SYNCD_SPOT: aws
  MLFLOW_TRACKING_URI: http://MLFLOW_HOST:5000

setup: |
  uv venv --python 3.12 ~/venv
  uv pip install --python ~/venv '.[s3,mlflow]'
  cp examples/quickstart.py train.py

run: |
  PATH=~/venv/bin:$PATH
  syncd run ~/out --trial main --latest-checkpoint --resume strict -- python train.py ~/out 0.01 3000
  code=$?
  # 143 follows a spot notice. SkyPilot would take an exit for the job's end, and not recover it,
  # so wait for the instance to go.
  if [ "$code" = 143 ]; then sleep 600; fi
  exit "$code"
