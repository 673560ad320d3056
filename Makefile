# Every target installs what it needs. docs/contributing.md describes them.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/release
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
JOBS := $(shell nproc)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

BUILD_PACKAGES := g++ cmake ninja-build ccache python3-dev python3-venv \
                  libhwy-dev libfmt-dev nlohmann-json3-dev
TEST_PACKAGES := git libgtest-dev libbenchmark-dev openmpi-bin libopenmpi-dev mpich libmpich-dev \
                 iproute2 strace
CLANG_PACKAGES := clang-19 libclang-rt-19-dev
# The C++ tests compile the GPU kernels with the NVRTC that restride[cuda] installs.
WITH_NVRTC = RESTRIDE_NVRTC=$$(echo $(CURDIR)/.venv/lib/*/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12)
# Each build of the tests emulates the same kernels, so they share them.
SHARED_KERNELS := -DRESTRIDE_EMULATED_KERNELS=$(CURDIR)/$(BUILD)/tests/cpp/kernels
# Intel's compiler for the XPU module: one of your own, or else it comes from conda-forge.
ICPX ?= $(CURDIR)/.venv/sycl/bin/icpx
SYCL_COMPILER :=
INSTALL = $(PIP) --no-build-isolation -Cbuild-dir=$(BUILD) -Ccmake.define.RESTRIDE_SYCL_COMPILER=$(SYCL_COMPILER)
CPP_FILES = $(wildcard $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.h' '*.cuh'))
SYCL_FILES = $(wildcard src/backends/sycl/module/*.cpp tests/sycl/*.cpp)
SHIM := python/restride/torch/shim

.PHONY: example install install-xpu develop test run-cpp-tests test-cuda test-xpu check-xpu lint-xpu test-torch-suite test-sanitize test-threads test-package fuzz lint format wheel bench clean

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

# pip takes minutes on one core for the Python peers, so the C++ tests run meanwhile.
test: develop .venv/.nvrtc
	$(MAKE) --no-print-directory --jobs=2 run-cpp-tests .venv/.test
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal tests/torch_sim

run-cpp-tests:
	$(WITH_NVRTC) MAKEFLAGS= ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error

# For a machine with an NVIDIA GPU.
test-cuda: develop .venv/.test
	$(WITH_NVRTC) scripts/test-cuda.sh $(BUILD)/tests/cpp/restride_tests $(BIN)/python

# On the OpenCL CPU device, so any machine will do.
test-xpu: $(ICPX) .venv/.test
	$(MAKE) develop SYCL_COMPILER=$(ICPX)
	RESTRIDE_XPU_TYPE=cpu scripts/test-xpu.sh $(BUILD) $(BIN)/python

# For a machine with an Intel GPU: the same tests, and then the benchmarks.
check-xpu: $(ICPX) .venv/.test
	$(MAKE) develop SYCL_COMPILER=$(ICPX)
	RESTRIDE_XPU_TYPE=gpu scripts/test-xpu.sh $(BUILD) $(BIN)/python
	$(BIN)/restride bench --device xpu

# PyTorch's own distributed tests, on the restride backend. It reports, and does not fail.
test-torch-suite: develop .venv/.test
	$(BIN)/python scripts/torch_suite.py restride gloo
	$(BIN)/python scripts/torch_suite.py restride mpi all_to_all

test-sanitize:
	@scripts/system-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)
	cmake -S . -B build/sanitize -G Ninja -DRESTRIDE_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O1 -g1" -DRESTRIDE_SANITIZE=address,undefined,float-cast-overflow $(SHARED_KERNELS)
	cmake --build build/sanitize --target restride_tests
	ctest --test-dir build/sanitize --parallel $(JOBS) --output-on-failure --no-tests=error \
	  --exclude-regex '^Huge|^Nvrtc|^Xpu|/(cuda|xpu)_'

test-threads:
	@scripts/system-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES) $(CLANG_PACKAGES)
	cmake -S . -B build/threads -G Ninja -DRESTRIDE_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_CXX_FLAGS="-O1 -g1" -DRESTRIDE_SANITIZE=thread \
	  $(SHARED_KERNELS)
	cmake --build build/threads --target restride_tests
	TSAN_OPTIONS="halt_on_error=1 die_after_fork=0" ctest --test-dir build/threads --parallel $(JOBS) \
	  --output-on-failure --no-tests=error --exclude-regex '^Huge|^Nvrtc|^Xpu|/(cpu|cuda|xpu|emulated)_'

test-package: wheel
	scripts/test-package.sh

FUZZ_SECONDS ?= 30
fuzz:
	@scripts/system-packages.sh $(BUILD_PACKAGES) $(CLANG_PACKAGES)
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++-19 -DRESTRIDE_BUILD_FUZZER=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1" \
	  -DRESTRIDE_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --target header_fuzzer
	mkdir -p build/fuzz/corpus
	build/fuzz/tests/fuzz/header_fuzzer -max_total_time=$(FUZZ_SECONDS) -verbosity=0 \
	  -print_final_stats=1 -print_funcs=0 -artifact_prefix=build/fuzz/ \
	  build/fuzz/corpus tests/fuzz/seeds

lint: develop .venv/.lint .venv/.test
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	@printf '%s\n' $(filter-out $(SYCL_FILES) $(SHIM)/%,$(filter %.cpp,$(CPP_FILES))) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)
	@# As one unit, because PyTorch's headers take most of the time.
	@$(BIN)/clang-tidy --quiet --checks=-bugprone-suspicious-include $(SHIM)/shim.cpp -- \
	  -std=c++20 -isystem .venv/lib/*/site-packages/torch/include \
	  $(addprefix -include $(CURDIR)/,$(filter-out %/shim.cpp,$(wildcard $(SHIM)/*.cpp)))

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

clean:
	rm -rf build dist out

.venv/.pip:
	@scripts/system-packages.sh $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@touch $@

# The CPU device gets Intel's own TBB, because conda-forge's needs a newer libstdc++ than Debian has.
$(CURDIR)/.venv/sycl/bin/icpx: | .venv/.tbb
	@conda=$$(command -v micromamba || command -v mamba || command -v conda) || \
	  { echo "Install micromamba or conda, or name Intel's compiler: ICPX=/path/to/icpx"; exit 1; }; \
	  $$conda create --quiet --yes --prefix $(CURDIR)/.venv/sycl --override-channels --channel conda-forge \
	    'dpcpp_linux-64=2025.3' 'intel-opencl-rt=2025.3'
	ln -sf $(CURDIR)/.venv/lib/libtbb.so.12 $(CURDIR)/.venv/lib/libtbbmalloc.so.2 .venv/sycl/lib/intel-ocl-cpu/

.venv/.test: pyproject.toml .venv/.pip
	$(PIP) --group test
	$(PIP) --no-deps --group torchrec
	@touch $@

# One of pyproject.toml's other dependency groups.
.venv/.%: pyproject.toml .venv/.pip
	$(PIP) --group $*
	@touch $@
