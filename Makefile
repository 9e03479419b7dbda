PYTHON ?= python3
BIN := .venv/bin
EXAMPLE := hetrl/catalog/data/example-run

# Stamps, written only after an install has succeeded.
RUNTIME := .venv/.runtime-installed
TRAINING := .venv/.training-installed
DEVELOPMENT := .venv/.development-installed
VERL := .venv-verl/.installed

.PHONY: plan train test test-vllm test-verl test-slurm lint openapi

plan: $(RUNTIME)
	@$(BIN)/hetrl plan --example

train: $(TRAINING)
	@mkdir -p runs/example
	@$(BIN)/hetrl plan $(EXAMPLE)-cluster.yaml $(EXAMPLE)-workload.yaml -o runs/example/plan.json
	@$(BIN)/hetrl apply runs/example/plan.json --local -o runs/example

test: $(DEVELOPMENT) $(VERL)
	$(BIN)/pytest -q -n 2 --dist loadgroup

# vLLM apart from training, with each kind of model, and in a run that resumes and loses a node.
test-vllm: $(DEVELOPMENT) $(VERL)
	$(BIN)/pytest -q -m long tests/on_ray tests/launcher

# The long runs of verl's training: PPO, async, resuming, and an export by itself.
test-verl: $(DEVELOPMENT) $(VERL)
	$(BIN)/pytest -q -m long tests/verl

# Exported batch scripts under a private Slurm. It needs root, munge, slurmctld, slurmd and slurm-client.
test-slurm: $(DEVELOPMENT)
	$(BIN)/pytest -q -m long tests/schedulers

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

openapi: $(RUNTIME)
	$(BIN)/python -c "from hetrl.api.app import App; \
	from hetrl.spec.output import format_json, write_whole; \
	write_whole('api/openapi.json', format_json(App().openapi()) + '\n')"

$(RUNTIME): pyproject.toml constraints.txt | $(BIN)/pip
	$(call install,.)

$(TRAINING): pyproject.toml constraints.txt | $(BIN)/pip
	$(call install,.[run])
	@touch $(RUNTIME)

$(DEVELOPMENT): pyproject.toml constraints.txt | $(BIN)/pip
	$(call install,.[dev])
	@touch $(RUNTIME) $(TRAINING)

# verl has an environment of its own, as it does for users. It borrows PyTorch, Ray and HetRL from .venv.
$(VERL): requirements-verl.txt tests/verl/cpu/pyproject.toml | $(DEVELOPMENT)
	$(BIN)/python -m venv --clear --without-pip .venv-verl
	@$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
	> "$$(.venv-verl/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	.venv-verl/bin/python -m pip install --quiet --disable-pip-version-check --no-deps -r $< -e tests/verl/cpu
	@$(BIN)/python -c 'import ctypes; ctypes.CDLL("libnuma.so.1")' 2>/dev/null || \
	echo "vLLM needs Linux and libnuma (apt install libnuma1). Until then, verl's training tests are skipped." >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	echo "HetRL needs Python 3.11 or newer, and $(PYTHON) is not. Name one: make PYTHON=python3.12" >&2; \
	exit 1; }
	$(PYTHON) -m venv .venv

define install
@rm -f $@
$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '$(1)'
@$(BIN)/python -m compileall -q hetrl
@touch $@
endef
