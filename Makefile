# Every target installs what it needs. docs/contributing.md describes them.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/release
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
JOBS := $(shell nproc)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# The tests' packages are installed uncompiled, and each process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

BUILD_PACKAGES := g++ cmake ninja-build ccache python3-dev python3-venv \
                  libhwy-dev libfmt-dev nlohmann-json3-dev libxbyak-dev
TEST_PACKAGES := git libgtest-dev libbenchmark-dev openmpi-bin libopenmpi-dev mpich libmpich-dev \
                 iproute2 strace
CLANG_PACKAGES := clang-19 libclang-rt-19-dev
# The C++ tests compile the GPU kernels with the NVRTC that restride[cuda] installs.
NVRTC = $$(echo $(CURDIR)/.venv/lib/*/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12)
WITH_NVRTC = RESTRIDE_NVRTC=$(NVRTC)
# Each build of the tests emulates the same kernels, so they share them.
SHARED_KERNELS := -DRESTRIDE_EMULATED_KERNELS=$(CURDIR)/$(BUILD)/tests/cpp/kernels
# Intel's compiler for the XPU module: one of your own, or else it comes from conda-forge.
ICPX ?= $(CURDIR)/.venv/sycl/bin/icpx
SYCL_COMPILER :=
INSTALL = $(PIP) --no-build-isolation -Cbuild-dir=$(BUILD) -Ccmake.define.RESTRIDE_SYCL_COMPILER=$(SYCL_COMPILER)
CPP_FILES = $(wildcard $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.h' '*.cuh'))
SYCL_FILES = $(wildcard src/backends/sycl/module/*.cpp tests/sycl/*.cpp)
FOR_CHECKPOINTS := .venv/deepspeed .venv/makers .venv/seaweedfs
CONDA = $$(command -v micromamba || command -v mamba || command -v conda)
SHIM := python/restride/torch/sim/shim

# C++ tests that `make test-long` runs and the other targets leave out, as regular expressions. Each
# kind of backend, and each SIMD target, keeps at least the configuration that shrinks its tiles.
LONG := ^Huge|/emulated_usual|/cpu_(SCALAR|EMU128|SSE4)_(usual|streaming)
LONG_SANITIZED := /emulated_usual|/cpu_(SCALAR|EMU128|SSE4|AVX2)_usual|/cpu_(SCALAR|EMU128|SSE4|AVX3)_streaming
GPU_KERNELS := ^Nvrtc|/emulated_
CTEST = ctest --parallel $(JOBS) --output-on-failure --no-tests=error
# One more than the cores, because tests of several processes spend much of their time waiting.
PYTEST = $(BIN)/python -m pytest -n $$(($(JOBS) + 1))
TIDY = xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet

.PHONY: example install install-xpu develop test run-cpp-tests test-simulated test-long test-long-cpp \
        test-long-python test-long-checker test-long-checkpoints test-long-sanitize test-long-arm lint-long \
        test-cuda test-xpu check-xpu lint-xpu \
        test-torch-suite test-sanitize test-threads test-package fuzz lint format wheel bench \
        figures clean

example: install
	$(BIN)/python examples/reshard_gpt2.py out/gpt2

install: .venv/.build
	@scripts/system-packages.sh $(BUILD_PACKAGES)
	$(INSTALL) -Ccmake.define.RESTRIDE_BUILD_TESTS=OFF -Ccmake.define.RESTRIDE_BUILD_BENCHMARKS=OFF .

install-xpu: $(ICPX)
	$(MAKE) install SYCL_COMPILER=$(ICPX)

# The installed package, and in $(BUILD) the C++ library, tests and benchmarks.
develop: .venv/.build
	@scripts/system-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)
	$(INSTALL) -Cbuild.targets=all \
	  -Ccmake.define.RESTRIDE_BUILD_TESTS=ON -Ccmake.define.RESTRIDE_BUILD_BENCHMARKS=ON .

# pip works on one core, so the C++ tests run meanwhile.
test: develop .venv/.nvrtc
	$(MAKE) --no-print-directory --jobs=2 run-cpp-tests .venv/.test
	$(PYTEST) --dist loadfile

run-cpp-tests:
	$(WITH_NVRTC) MAKEFLAGS= $(CTEST) --test-dir $(BUILD) --exclude-regex '$(LONG)|$(GPU_KERNELS)'

# What stands in for a GPU: its kernels on the host, and PyTorch on simulated devices.
test-simulated: develop .venv/.nvrtc .venv/.test
	$(WITH_NVRTC) $(CTEST) --test-dir $(BUILD) --tests-regex '$(GPU_KERNELS)' --exclude-regex '$(LONG)'
	$(PYTEST) --dist worksteal tests/torch_sim

# Soaks, full sweeps and other people's libraries. Each part also runs alone.
test-long: test-long-python test-long-cpp test-long-sanitize test-long-arm lint-long test-torch-suite
	$(MAKE) fuzz FUZZ_SECONDS=600
	$(MAKE) test-xpu XPU_TESTS=all

test-long-python: develop .venv/.test .venv/.loaders $(FOR_CHECKPOINTS)
	$(PYTEST) -m long
	$(MAKE) test-long-checker

# Every model type, real trainers' and quantizers' checkpoints, a real S3 server, and ranks that die.
test-long-checkpoints: develop .venv/.test .venv/.loaders $(FOR_CHECKPOINTS)
	$(PYTEST) -m long $(patsubst %,tests/python/test_%.py,models training_checkpoints stores \
	  reshard_together live_state bad_pickles weight_sync weight_sync_faults)
	$(PYTEST) -m long --dist loadfile $(patsubst %,tests/python/test_%.py,quantized consumers loaders)

# The checker on more ranks and faults, and on the trainers' libraries.
test-long-checker: develop .venv/.test .venv/.trainers
	$(PYTEST) -m long tests/torch_sim

test-long-cpp: develop .venv/.nvrtc
	$(CTEST) --test-dir $(BUILD) --tests-regex '$(LONG)'
	$(WITH_NVRTC) RESTRIDE_TEST_ONE_IN=1 $(CTEST) --test-dir $(BUILD) --tests-regex '^Nvrtc'
	RESTRIDE_TEST_NVRTC_TOO=$(NVRTC) RESTRIDE_TEST_ONE_IN=11 \
	  $(CTEST) --test-dir $(BUILD) --tests-regex /emulated_tiny

test-long-sanitize:
	$(MAKE) test-sanitize LONG_SANITIZED='^Huge' SANITIZED_CXX=g++

# The C++ tests, cross-compiled for 64-bit Arm and run under qemu-user.
test-long-arm:
	@scripts/system-packages.sh $(BUILD_PACKAGES) g++-aarch64-linux-gnu qemu-user
	scripts/test-arm.sh build/arm

# For a machine with an NVIDIA GPU.
test-cuda: develop .venv/.test
	$(WITH_NVRTC) scripts/test-cuda.sh $(BUILD)/tests/cpp/restride_tests $(BIN)/python

# On the OpenCL CPU device, so any machine will do.
XPU_TESTS ?= sample
test-xpu: $(ICPX) .venv/.test
	$(MAKE) develop SYCL_COMPILER=$(ICPX)
	RESTRIDE_XPU_TYPE=cpu scripts/test-xpu.sh $(BUILD) $(BIN)/python $(XPU_TESTS)

# For a machine with an Intel GPU: the same tests, and then the benchmarks.
check-xpu: $(ICPX) .venv/.test
	$(MAKE) develop SYCL_COMPILER=$(ICPX)
	RESTRIDE_XPU_TYPE=gpu scripts/test-xpu.sh $(BUILD) $(BIN)/python all
	$(BIN)/restride bench --device xpu

# PyTorch's own distributed tests, on the restride backend. It reports, and does not fail.
test-torch-suite: develop .venv/.test
	$(BIN)/python scripts/torch_suite.py restride gloo
	$(BIN)/python scripts/torch_suite.py restride mpi all_to_all

SANITIZED_CXX ?= clang++-19
SANITIZED = build/sanitize-$(SANITIZED_CXX)
test-sanitize:
	@scripts/system-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES) $(CLANG_PACKAGES)
	cmake -S . -B $(SANITIZED) -G Ninja -DRESTRIDE_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_COMPILER=$(SANITIZED_CXX) -DCMAKE_CXX_FLAGS="-O1 -g1" \
	  -DRESTRIDE_SANITIZE=address,undefined,float-cast-overflow $(SHARED_KERNELS)
	cmake --build $(SANITIZED) --target restride_tests
	$(CTEST) --test-dir $(SANITIZED) --exclude-regex '^Huge|^Nvrtc|^Xpu|/(cuda|xpu)_|$(LONG_SANITIZED)'

test-threads:
	@scripts/system-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES) $(CLANG_PACKAGES)
	cmake -S . -B build/threads -G Ninja -DRESTRIDE_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_COMPILER=clang++-19 -DRESTRIDE_SANITIZE=thread \
	  -DCMAKE_CXX_FLAGS="-O1 -g1" $(SHARED_KERNELS)
	cmake --build build/threads --target restride_tests
	TSAN_OPTIONS="halt_on_error=1 die_after_fork=0" $(CTEST) --test-dir build/threads \
	  --exclude-regex '^Huge|^Nvrtc|^Xpu|/(cpu|cuda|xpu|emulated)_'

test-package: wheel
	scripts/test-package.sh

FUZZ_SECONDS ?= 20
FUZZ_OPTIONS = -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 -print_funcs=0 \
               -artifact_prefix=build/fuzz/
fuzz:
	@scripts/system-packages.sh $(BUILD_PACKAGES) $(CLANG_PACKAGES)
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++-19 -DRESTRIDE_BUILD_FUZZER=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1" \
	  -DRESTRIDE_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --target header_fuzzer pickle_fuzzer
	mkdir -p build/fuzz/headers build/fuzz/pickles
	cp tests/data/dcp-1/.metadata build/fuzz/pickles/index
	build/fuzz/tests/fuzz/header_fuzzer $(FUZZ_OPTIONS) build/fuzz/headers tests/fuzz/seeds
	build/fuzz/tests/fuzz/pickle_fuzzer $(FUZZ_OPTIONS) build/fuzz/pickles

lint: develop .venv/.lint .venv/.test
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	cp $(BUILD)/python/binding/*.pyi python/restride
	$(BIN)/mypy
	@# By the build's units, most of which are whole folders.
	@sed -n 's/^ *"file": "\(.*\)",\?$$/\1/p' $(BUILD)/compile_commands.json | grep -v 'cmake_pch\|/.venv/' | \
	  sed '$$a examples/cpp/example.cpp' | $(TIDY) --checks=-bugprone-suspicious-include -p $(BUILD)
	@# As one unit, because PyTorch's headers take most of the time.
	@$(BIN)/clang-tidy --quiet --checks=-bugprone-suspicious-include $(SHIM)/shim.cpp -- \
	  -std=c++20 -isystem .venv/lib/*/site-packages/torch/include \
	  $(addprefix -include $(CURDIR)/,$(filter-out %/shim.cpp,$(wildcard $(SHIM)/*.cpp)))
	@printf '%s\n' tests/abi/*.cpp | xargs -P $(JOBS) -I{} $(BIN)/clang-tidy --quiet {} -- -std=c++20 \
	  -Iinclude -Isrc -Ipython -isystem tests/abi/stand_ins -isystem /usr/include/*/mpich \
	  $(addprefix -isystem ,$(wildcard .venv/lib/*/site-packages/torch/include \
	    $(addprefix .venv/lib/*/site-packages/nvidia/,cuda_runtime/include cuda_nvrtc/include nccl/include)))

# File by file, which shows a missing include, and has the checks that look only at a unit's own file.
lint-long: .venv/.build .venv/.lint
	cmake -S . -B build/files -G Ninja -DRESTRIDE_BUILD_BY_FOLDER=OFF -DRESTRIDE_BUILD_TESTS=ON \
	  -DRESTRIDE_BUILD_BENCHMARKS=ON -DRESTRIDE_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
	@printf '%s\n' $(filter-out $(SYCL_FILES) $(SHIM)/% tests/abi/%,$(filter %.cpp,$(CPP_FILES))) | \
	  $(TIDY) -p build/files

# The sources that need SYCL's headers.
lint-xpu: $(ICPX) .venv/.lint
	@printf '%s\n' $(SYCL_FILES) | xargs -P $(JOBS) -I{} $(BIN)/clang-tidy --quiet {} -- -std=c++20 -w \
	  -Iinclude -Isrc -Isrc/backends/sycl/module -isystem $(dir $(ICPX))../include

format: .venv/.lint
	@$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff format .

# auditwheel puts the installed Highway and fmt into the wheel, so that it runs without them.
wheel: install .venv/.wheel
	rm -rf build/wheel dist
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir=$(BUILD) -w build/wheel .
	PATH=$(BIN):$$PATH auditwheel repair --wheel-dir dist build/wheel/*.whl

bench: develop .venv/.test
	$(BUILD)/bench/restride_small_calls
	$(BIN)/restride bench

# The tables and the chart of the docs, from bench/results.
figures: .venv/.test
	$(BIN)/python scripts/figures.py

clean:
	rm -rf build dist out

.venv/.pip:
	@scripts/system-packages.sh $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@touch $@

# The CPU device gets Intel's own TBB, because conda-forge's needs a newer libstdc++ than Debian has.
$(CURDIR)/.venv/sycl/bin/icpx: | .venv/.tbb
	@conda=$(CONDA) || \
	  { echo "Install micromamba or conda, or name Intel's compiler: ICPX=/path/to/icpx"; exit 1; }; \
	  $$conda create --quiet --yes --prefix $(CURDIR)/.venv/sycl --override-channels --channel conda-forge \
	    'dpcpp_linux-64=2025.3' 'intel-opencl-rt=2025.3'
	ln -sf $(CURDIR)/.venv/lib/libtbb.so.12 $(CURDIR)/.venv/lib/libtbbmalloc.so.2 .venv/sycl/lib/intel-ocl-cpu/

.venv/seaweedfs: | .venv/.pip
	@conda=$(CONDA) || { echo "Install micromamba or conda"; exit 1; }; \
	  $$conda create --quiet --yes --prefix $(CURDIR)/$@ --override-channels --channel conda-forge seaweedfs

# In a folder of its own, because transformers and accelerate import it wherever they find it.
.venv/deepspeed: | .venv/.test
	$(PIP) --no-compile --no-deps --target $@ --group deepspeed
	$(PIP) --no-compile --group deepspeed-needs

# The libraries that make quantized and Megatron's checkpoints. They too stay out of the others' way.
.venv/makers: | .venv/.test
	$(PIP) --no-compile --no-deps --no-build-isolation --target $@ --group makers
	$(PIP) --no-compile --group makers-needs

# Compiling every module would take longer than all the rest, and the tests import few of them.
.venv/.test: pyproject.toml .venv/.pip
	$(PIP) --no-compile --group test
	$(PIP) --no-compile --no-deps --group torchrec
	@touch $@

# One of pyproject.toml's other dependency groups.
.venv/.%: pyproject.toml .venv/.pip
	$(PIP) --group $*
	@touch $@
