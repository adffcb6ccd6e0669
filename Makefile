# Every target sets up what it needs, inside this folder.

UV := .tools/uv/bin/uv
MAMBA := $(shell command -v micromamba)
# Without stored bytecode, each process would compile TensorFlow again.
unexport PYTHONDONTWRITEBYTECODE
PAX := .venv-pax/bin
CORE := .venv-core/bin
MAIN := .venv-main/bin
TPU := .venv-tpu/bin
GPU := .venv-gpu/bin
HAS_PAX := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
TRAINERS := .venv-trainers/bin
EXPERTS := .venv-experts/bin
CUDA := .venv-cuda/bin
BENCH := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(CUDA),$(CORE))
FORTUNES := .tools/debian/usr/share/games/fortunes
DEMO_DIR ?= runs/demo
OFFLINE := unshare $(if $(filter 0,$(shell id -u)),,-r) -n
# The Learner's tests run the core on Pax's old JAX. So do these, which depend most on JAX's version.
ON_OLD_JAX := $(addprefix tests/optimizers/,base norms split/test_rules.py \
	split/test_sub_batched.py test_pickles.py $(addprefix split/test_,counting.py derivatives.py \
	flags.py kernels.py randomness.py row_wise.py) \
	api/test_calls.py split/test_tiles.py window/test_in_step.py)
# These run a second time, with the branches and sums that a GPU gets.
AS_GPU := $(addprefix tests/optimizers/,api/test_accumulate.py api/test_apply_gradients.py \
	norms/test_norms.py window/test_late_verdict.py)
# XLA compiles faster with this allocator.
FAST = LD_PRELOAD="$$(find "$$PWD/.tools" -maxdepth 3 -name libtcmalloc_minimal.so -print -quit)"
CASES := some
PYTEST = -m pytest -q -n 2 --dist worksteal --cases $(CASES) $(PYTEST_ARGS)

.DELETE_ON_ERROR:
.PHONY: demo test test-all quick test-core test-pax test-trainers test-experts lint bazel bench \
	bench-stability gpu-check tpu-check zoo api test-pax-main

demo: $(PAX)/.synced
	$(PAX)/paxclip train --skip-spikes --log-dir "$(DEMO_DIR)"
	$(PAX)/paxclip report "$(DEMO_DIR)"

test: test-core test-pax

test-all:
	$(MAKE) test CASES=all ON_OLD_JAX=tests/optimizers

quick:
	$(MAKE) test CASES=one PYTEST_ARGS='-m "not slow"' AS_GPU= ON_OLD_JAX=

test-core: $(CORE)/.synced
	$(FAST) $(CORE)/python $(PYTEST)
	$(if $(AS_GPU),$(FAST) $(CORE)/python $(PYTEST) --as-gpu $(AS_GPU))

ifdef HAS_PAX
test-pax: $(PAX)/.synced
	$(FAST) $(PAX)/python $(PYTEST) --require-pax tests/cli/*_pax.py tests/configs tests/learners \
		tests/test_docs.py $(ON_OLD_JAX)
else
test-pax:
	@echo "The Pax half of the tests did NOT run: Pax installs on Linux x86-64 alone."
endif

# PAXML and PRAXIS are checkouts of Pax's main branch, which this never fetches.
test-pax-main: $(MAIN)/.synced
	$(if $(and $(PAXML),$(PRAXIS)),,$(error Name the two checkouts: PAXML=... PRAXIS=...))
	PYTHONPATH="$(abspath $(PAXML)):$(abspath $(PRAXIS))" $(FAST) $(MAIN)/python $(PYTEST) \
		--require-pax tests/cli/*_pax.py tests/configs tests/learners tests/test_docs.py \
		tests/optimizers/norms

test-trainers: $(TRAINERS)/.synced
	$(FAST) $(TRAINERS)/python $(PYTEST) -n 0 tests/trainers/test_trainers.py

# MaxText knows of cloud services. Without a network, nothing can reach for them.
test-experts: $(EXPERTS)/.synced
	$(OFFLINE) env DECOUPLE_GCLOUD=TRUE $(FAST) \
		$(EXPERTS)/python $(PYTEST) -n 0 tests/trainers/test_experts.py

lint: $(CORE)/.synced $(if $(HAS_PAX),$(PAX)/.synced)
	$(CORE)/ruff check .
	$(CORE)/ruff format --check .
	$(CORE)/lint-imports --no-cache
	$(if $(HAS_PAX),$(PAX)/mypy,@echo "mypy did NOT run: it needs Pax.")

api: $(CORE)/.synced
	$(CORE)/python docs/make_api.py

bazel: $(CORE)/.synced
	.ci/bazel "$(CURDIR)/$(CORE)/python"

bench: $(BENCH)/.synced $(PAX)/.synced
	$(BENCH)/python benchmarks/core_speed.py
	$(BENCH)/python benchmarks/split_losses.py
	$(CORE)/python benchmarks/replicas.py
	$(BENCH)/python benchmarks/tiles.py
	$(BENCH)/python benchmarks/finetune.py
	$(PAX)/python benchmarks/pax_speed.py
	$(PAX)/python benchmarks/pax_replicas.py
	$(PAX)/python benchmarks/long_runs.py

bench-stability: $(PAX)/.synced $(FORTUNES)
	$(PAX)/python benchmarks/stability.py $(FORTUNES)
	$(PAX)/python benchmarks/stability.py $(FORTUNES) replicas
	$(PAX)/python benchmarks/accumulation.py $(FORTUNES)

# Debian's quotations in English and Russian. They are unpacked here, and not installed.
$(FORTUNES):
	mkdir -p .tools/debian
	cd .tools/debian && apt-get download fortunes fortunes-ru
	for package in .tools/debian/*.deb; do dpkg-deb --extract "$$package" .tools/debian; done

# Some of Pax's experiments name cloud storage. Without a network, nothing can reach for it.
zoo: $(PAX)/.synced
	$(OFFLINE) $(PAX)/python tests/support/zoo.py

gpu-check: $(GPU)/.synced $(PAX)/.synced
	$(if $(filter learner,$(or $(SECTIONS),learner)), \
		JAX_PLATFORMS=cpu $(PAX)/python benchmarks/export_learner.py .tools/lowered)
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 $(FAST) timeout 30m \
		$(GPU)/python benchmarks/gpu_check.py .tools/lowered $(SECTIONS)

# libtpu asks a cloud metadata server unless told not to, so it runs with no network at all.
tpu-check: $(TPU)/.synced
	$(OFFLINE) env TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu \
		TPU_WORKER_HOSTNAMES=localhost TPU_ACCELERATOR_TYPE=v5litepod-256 TPU_WORKER_ID=0 \
		$(TPU)/python benchmarks/tpu_check.py

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet "uv>=0.8"

# conda-forge's Python runs the tests faster than one that pyenv has built. Without micromamba, uv
# finds a Python.
.tools/python%:
	$(if $(MAMBA),$(MAMBA) create --quiet --yes --prefix "$(CURDIR)/$@" -c conda-forge \
		python=$* gperftools,mkdir -p $@)

python = --python $(if $(MAMBA),.tools/python$(1)/bin/python,$(1))
sync = UV_PROJECT_ENVIRONMENT=$(dir $(@D)) $(UV) sync --quiet --frozen $(call python,$(1)) $(2)

$(CORE)/.synced: uv.lock pyproject.toml | $(UV) .tools/python3.12
	$(call sync,3.12,--extra report --group test --group models --group lint)
	touch $@

$(PAX)/.synced: uv.lock pyproject.toml | $(UV) .tools/python3.10
	$(if $(HAS_PAX),,$(error This needs Pax, which installs on Linux x86-64 alone))
	$(call sync,3.10,--extra pax --group test --group lint)
	touch $@

$(MAIN)/.synced: pyproject.toml $(wildcard tests/pax_main/*) | $(UV) .tools/python3.11
	$(UV) venv --quiet --clear $(call python,3.11) $(dir $(@D))
	$(UV) pip install --quiet --compile-bytecode --python $(MAIN)/python -e . \
		-r tests/pax_main/requirements.txt
	$(UV) pip install --quiet --python $(MAIN)/python --no-deps "protobuf==7.36.*"
	tests/pax_main/use_newer_glibc $(dir $(@D))
	touch $@

$(TPU)/.synced: uv.lock pyproject.toml benchmarks/tpu-compiler.txt | $(UV) .tools/python3.12
	$(call sync,3.12)
	$(UV) pip install --quiet --python $(TPU)/python -r benchmarks/tpu-compiler.txt
	touch $@

$(GPU)/.synced: uv.lock pyproject.toml benchmarks/gpu-compiler.txt | $(UV) .tools/python3.12
	$(call sync,3.12)
	$(UV) pip install --quiet --python $(GPU)/python -r benchmarks/gpu-compiler.txt
	touch $@

$(TRAINERS)/.synced: tests/trainers/requirements.txt
$(EXPERTS)/.synced: tests/trainers/experts.txt
$(TRAINERS)/.synced $(EXPERTS)/.synced: pyproject.toml | $(UV) .tools/python3.12
	$(UV) venv --quiet --clear $(call python,3.12) $(dir $(@D))
	$(UV) pip install --quiet --python $(@D)/python -e . -r $(filter %.txt,$^)
	touch $@

$(CUDA)/.synced: uv.lock pyproject.toml | $(UV) .tools/python3.12
	$(call sync,3.12,--group models --group test)
	$(UV) pip install --quiet --python $(CUDA)/python \
		"jax[cuda12]==$$($(CUDA)/python -c 'import jax; print(jax.__version__)')"
	touch $@
