PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
JOBS ?= $(shell nproc)

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
export TPU_SKIP_MDS_QUERY := 1
# Tests start a hundred processes, and each would compile what it imports anew.
unexport PYTHONDONTWRITEBYTECODE

CXX_FILES := $(shell find csrc tests -name '*.cc' -o -name '*.h')
LIBTPU := $(shell grep -o 'libtpu==[0-9.]*' pyproject.toml)
# Its models import without the scorers that it depends on, which take a minute to install.
LM_EVAL := lm-eval==0.4.13
PYTEST := $(BIN)/python -m pytest -q -n $(JOBS) --dist loadfile --no-loadscope-reorder
# Where compiling is nearly all the cost, XLA generates plainer code, three times as fast.
QUICK_CODE := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false
# These test which programs are made, and what they mean. `make test` runs them in quick code, and
# `make test-slow` not. The longest come first.
ABOUT_RECORDING := $(addprefix tests/,platform/test_posing.py ops/test_conformance.py \
  $(patsubst %,ops/test_%.py,attention paged_attention random recurrent rare_ops_and_sizes) \
  $(patsubst %,ops/test_%.py,sparse jagged linalg errors_and_fallback errors_as_on_the_cpu) \
  models/test_mixtures_of_experts.py models/test_padding_free.py platform/test_tpu_text.py \
  runtime/test_deferred_errors.py compile patches shapes tensor quantized pallas graphs blocks \
  api diagnostics)
# torchvision does not import beside the torch of .venv, so `make test-newest` runs these.
VISION := tests/clients/test_vision.py

.PHONY: setup demo serve test test-slow test-newest test-pytorch test-transformers test-titan verify-gpu \
  conformance compat fuzz replay sanitize lint format bench bench-serving bench-quantized wheel test-packages clean

setup: build/installed .venv/libtpu

.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps $(LM_EVAL)
	touch $@

# libtpu is published for x86-64 alone, and some package indexes withhold it. All else works without
# it, so its absence is announced, here and at the end of the tests, and each setup asks again.
.venv/libtpu: .venv/ready
	@$(BIN)/pip install --quiet $(LIBTPU) && touch $@ || \
	  echo "WARNING: $(LIBTPU) could not be installed, so nothing will be compiled for a TPU." >&2

build/installed: .venv/ready pyproject.toml CMakeLists.txt $(CXX_FILES)
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  $(BIN)/pip install --quiet --no-build-isolation --no-deps -e . \
	  --config-settings build-dir=build --config-settings cmake.define.TORCH_TPU_TESTS=ON
	touch $@

demo: setup
	$(BIN)/python examples/generate.py

# A new environment that also sees the packages of the folders given.
define layered_environment
	$(BIN)/python -m venv --clear --without-pip $(@D)
	for folder in $(1); do echo "import site; site.addsitedir('$$(echo "$(CURDIR)"/$$folder/lib/*/site-packages)')"; \
	  done > $$(echo $(@D)/lib/*/site-packages)/layers.pth
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps -r $<
	touch $@
endef

build/serve/ready: requirements-serve.txt | .venv/ready
	$(call layered_environment,.venv)

# These are the user's text, so neither make nor the shell may expand them.
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PORT = 8000
unexport MODEL PORT ARGS
serve: export SERVE_MODEL := $(value MODEL)
serve: export SERVE_PORT := $(value PORT)
serve: export SERVE_ARGS := $(value ARGS)
serve: build/installed build/serve/ready
	@exec build/serve/bin/python tools/serve.py --model="$$SERVE_MODEL" --port="$$SERVE_PORT" --args="$$SERVE_ARGS"

test: setup build/serve/ready lint
	XLA_FLAGS='$(QUICK_CODE)' $(PYTEST) -m 'not slow' $(ABOUT_RECORDING)
	$(PYTEST) -m 'not slow and not titan' $(addprefix --ignore=,$(ABOUT_RECORDING) $(VISION))

build/ray/ready: requirements-ray.txt | .venv/ready
	$(call layered_environment,.venv)

test-slow: setup build/serve/ready build/ray/ready
	$(PYTEST) -m 'not titan' $(ABOUT_RECORDING)
	$(PYTEST) -m slow $(addprefix --ignore=,$(ABOUT_RECORDING) $(VISION))

# One wheel for the releases of torch that .venv does not have, each in an environment of its own.
NEWEST_TORCHES := 2.15.0 2.16.0
build/newest/installed: pyproject.toml CMakeLists.txt $(CXX_FILES) $(shell find src -name '*.py') | .venv/ready
	$(BIN)/python tools/check_package.py wheel --torch $(NEWEST_TORCHES) --keep $(@D)
	touch $@

# .venv comes last, and without its own installation of this package.
build/newest/tests-%/ready: requirements-newest.txt | build/newest/installed
	$(call layered_environment,build/newest/torch-$*)
	echo $(CURDIR)/.venv/lib/*/site-packages >> $$(echo $(@D)/lib/*/site-packages)/layers.pth

ON_EVERY_TORCH := $(addprefix tests/,api compile graphs/test_graphs.py tensor patches/test_torch.py \
  patches/test_table.py diagnostics cli/test_run.py ops/test_sparse.py ops/test_jagged.py) $(VISION)
test-newest: setup build/newest/installed $(NEWEST_TORCHES:%=build/newest/tests-%/ready)
	for torch in $(NEWEST_TORCHES); do XLA_FLAGS='$(QUICK_CODE)' \
	  $(subst $(BIN),build/newest/tests-$$torch/bin,$(PYTEST)) -m 'not slow' $(ON_EVERY_TORCH) || exit; done

test-titan: setup build/newest/installed build/newest/tests-2.15.0/ready
	$(BIN)/python -m pytest -q -m titan tests/collectives

# Results are kept until the next build, so an interrupted run goes on.
conformance: setup
	find build/conformance -name '*.jsonl' ! -newer build/installed -delete 2>/dev/null || true
	PYTHONPATH=tests $(BIN)/python -m conformance --jobs $(JOBS) \
	  $(if $(ONLY),--again all -- "$$ONLY",--page docs/coverage.md)

test-pytorch test-transformers: test-%: setup
	PYTHONPATH=tests $(BIN)/python -m upstream $* --jobs $(JOBS)

build/gpu/ready: requirements-gpu.txt | .venv/ready
	$(call layered_environment,.venv)

verify-gpu: setup build/gpu/ready
	find build/conformance -name '*.jsonl' ! -newer build/installed -delete 2>/dev/null || true
	PYTHONPATH=tests build/gpu/bin/python -m conformance --jobs $(JOBS) --passes gpu -- "$$ONLY"

# A few large models run too slowly in quick code, so those that fail get the usual code too.
compat fuzz: export XLA_FLAGS := $(QUICK_CODE)
compat fuzz: export TORCH_TPU_CACHE_DIR := off
compat fuzz: export OMP_NUM_THREADS := 1

compat: setup
	find build/compat -name '*.jsonl' ! -newer build/installed -delete 2>/dev/null || true
	$(BIN)/torch-tpu compat models --out build/compat --jobs $(JOBS) --timeout 100 || \
	  XLA_FLAGS= $(BIN)/torch-tpu compat models --out build/compat --jobs $(JOBS) --again failed

fuzz: setup
	PYTHONPATH=tests TORCH_TPU_FALLBACK=error $(BIN)/python -m fuzz --jobs $(JOBS)

replay: setup
	PYTHONPATH=tests $(BIN)/python -m replay --jobs $(JOBS) --only "$$ONLY" -- "$$BASE"

sanitize: setup
	$(BIN)/python tools/sanitize.py --jobs $(JOBS) build

# mypy uses one core, so it runs beside clang-tidy.
lint: setup
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check --quiet
	$(BIN)/ruff check --quiet
	$(BIN)/mypy & $(BIN)/python tools/tidy.py --jobs $(JOBS) build; tidy=$$?; wait $$! && exit $$tidy

format: .venv/ready
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format --quiet
	$(BIN)/ruff check --quiet --fix

build/peers/ready: benchmarks/requirements-peers.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet -r $<
	touch $@

bench: setup build/peers/ready
	$(BIN)/python benchmarks/peers.py --peer-python build/peers/bin/python --chart docs/speed.svg
	$(BIN)/python benchmarks/host.py
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/compiles.py
	$(BIN)/python benchmarks/repetition.py
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/large_ops.py
	$(BIN)/python benchmarks/attention_and_experts.py
	$(BIN)/python benchmarks/against_jax.py

build/serve-peer/ready: benchmarks/requirements-serving.txt build/serve/ready
	$(call layered_environment,build/serve)

bench-serving: setup build/serve-peer/ready
	build/serve-peer/bin/python benchmarks/serving.py --python build/serve/bin/python
	build/serve-peer/bin/python benchmarks/batching.py
	build/serve-peer/bin/python benchmarks/llama_cpp.py

bench-quantized: setup build/serve-peer/ready
	build/serve-peer/bin/python benchmarks/quantized.py

wheel: setup
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(BIN)/pip wheel --quiet --no-build-isolation --no-deps \
	  --wheel-dir dist --config-settings build-dir=build .

test-packages: setup test-newest
	$(BIN)/python tools/check_package.py wheel --torch 2.13.0 2.14.1
	$(BIN)/python tools/check_package.py wheel --torch 2.11.0 \
	  --beside numpy==1.26.4 transformers accelerate
	$(BIN)/python tools/check_package.py sdist --python $(NEWEST_PYTHON)
	$(BIN)/python tools/check_package.py git

clean:
	rm -rf build
