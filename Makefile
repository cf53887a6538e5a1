# Needs only Python 3.11+ and make. Tools go to .tools, and the environment to .venv.
PYTHON ?= python3
MINUTES ?= 20
CONDA ?= micromamba
UV := .tools/uv/bin/uv
BIN := .venv/bin
SYNC := $(UV) sync --quiet --locked --inexact --compile-bytecode --python $(PYTHON)
AZURITE := .tools/azurite/node_modules/.bin/azurite-blob
FRAMEWORKS ?=
DO ?= kill
ENVIRONMENTS := $(CURDIR)/.tools/frameworks
KILL_TEST := tests/frameworks/test_kill.py::test_killed_in_a_save_it_resumes_on_an_empty_disk
MLFLOWS := $(CURDIR)/.tools/mlflow-servers

.PHONY: bench bench-wandb demo frameworks mlflow-servers test quick soak lint environment azurite

demo: $(UV)
	$(SYNC) --no-default-groups --group demo --extra mlflow
	$(BIN)/python examples/demo/demo.py demo-output

# Three workers fill two cores, since many tests wait for a server or a signal.
test: environment azurite
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

quick: environment
	$(BIN)/pytest --numprocesses 2 -m "not slow"

soak: environment
	$(BIN)/python -m tests.soak.soak --minutes $(MINUTES)

lint: environment
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: environment .tools/bench/bin/minio .tools/checkpoints
	$(BIN)/python -m benchmarks --save

bench-wandb: environment
	$(BIN)/python -m benchmarks.wandb_runs

.tools/bench/bin/minio:
	$(CONDA) create --yes --prefix $(CURDIR)/.tools/bench --channel conda-forge \
		minio-server s5cmd rclone restic

.tools/checkpoints: | $(ENVIRONMENTS)/torch/ready
	rm -rf $@.new
	HF_HUB_DISABLE_TELEMETRY=1 $(ENVIRONMENTS)/torch/bin/python benchmarks/train.py $@.new
	mv $@.new $@

# Real trainers, outside CI. DO is `kill`, `record` (which needs strace) or both.
frameworks: environment $(addprefix $(ENVIRONMENTS)/,torch/ready tensorflow/ready jax/ready)
ifneq ($(filter record,$(DO)),)
	$(BIN)/python -m tests.frameworks.record $(FRAMEWORKS)
endif
ifneq ($(filter kill,$(DO)),)
	SYNCD_TEST_ENVIRONMENTS=$(ENVIRONMENTS) $(BIN)/pytest --verbose \
		$(or $(FRAMEWORKS:%='$(KILL_TEST)[%]'),$(KILL_TEST))
endif

# pip installs torch, since it heeds a configured source of CPU builds and uv does not.
$(ENVIRONMENTS)/%/ready: tests/frameworks/requirements/%.txt | $(UV)
	$(PYTHON) -m venv $(@D)
	grep ^torch== $< | xargs --no-run-if-empty $(@D)/bin/pip install --quiet --no-compile
	$(UV) pip install --quiet --python $(@D)/bin/python --requirement $<
	touch $@

# Old and new MLflow servers on each kind of database, and SageMaker's plugin, outside CI.
mlflow-servers: environment $(addprefix $(MLFLOWS)/,2.7 3.4 newest sagemaker databases)
	$(BIN)/pytest --verbose tests/mlflow_servers/check_servers.py

$(MLFLOWS)/2.7: PACKAGES := mlflow==2.7.1 'setuptools<80' 'sqlalchemy<2.1'
$(MLFLOWS)/3.4: PACKAGES := mlflow==3.4.0
$(MLFLOWS)/newest: PACKAGES := mlflow psycopg2-binary pymysql
$(addprefix $(MLFLOWS)/,2.7 3.4 newest): | $(UV)
	$(UV) venv --quiet --python 3.11 $@
	$(UV) pip install --quiet --python $@/bin/python $(PACKAGES) || (rm -r $@; false)

$(MLFLOWS)/sagemaker: | $(UV)
	$(UV) pip install --quiet --no-deps --target $@ sagemaker-mlflow

$(MLFLOWS)/databases:
	$(CONDA) create --yes --prefix $@ --channel conda-forge postgresql mysql-server

environment: $(UV)
	$(SYNC) --all-extras
	$(BIN)/python -m compileall -q syncd plugins

azurite:
	@if [ -x $(AZURITE) ]; then :; \
	elif command -v npm >/dev/null; then npm install --silent --prefix .tools/azurite azurite@3; \
	else echo "Node is not installed, so the tests on Azurite will be skipped."; fi

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
