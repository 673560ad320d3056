#!/usr/bin/env bash
# Runs every test that needs a SYCL device. RESTRIDE_XPU_TYPE says which kind.
# usage: test-xpu.sh BUILD_FOLDER PYTHON all|sample
set -euo pipefail
cd "$(dirname "$0")/.."
build=$1
python=$2
jobs=$(($(nproc) < 8 ? $(nproc) : 8))
# A device takes seconds to compile a kernel, and each C++ test is a process.
export SYCL_CACHE_PERSISTENT=1 SYCL_CACHE_DIR=$PWD/$build/sycl-cache

"$python" -c 'import restride as rs, sys
print(rs.config()["xpu"])
sys.exit(rs.device_count("xpu") == 0)'

# The sample keeps each form of the kernels in its tiny configuration, and two element sizes.
long=
[[ $3 == all ]] || long='|^All/BackendTest.*/xpu_usual$'
[[ $3 == all ]] || export RESTRIDE_TEST_ONE_IN=3

status=0
echo "=== kernels against the reference executor"
ctest=(ctest --test-dir "$build" --parallel "$jobs" --output-on-failure --no-tests=error)
"${ctest[@]}" -R '^Xpu|/xpu_' -E "/xpu_groups\$$long" || status=1
# Beside xpu_groups_tiny, these would compile each of its kernels a second time.
[[ $3 == sample ]] || "${ctest[@]}" -R '/xpu_groups$' || status=1

echo "=== Python, with all peer access"
"$python" -m pytest -q -n "$jobs" -m xpu --dist worksteal || status=1
echo "=== Python across devices, with none"
RESTRIDE_XPU_PEER_ACCESS=none "$python" -m pytest -q -n "$jobs" -m xpu --dist worksteal \
  tests/python/test_{cross_device,sharding,sparse_collections}.py || status=1
exit $status
