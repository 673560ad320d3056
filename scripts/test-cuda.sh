#!/usr/bin/env bash
# Runs every test that needs an NVIDIA GPU, and some of them under compute-sanitizer.
# usage: test-cuda.sh CPP_TESTS PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
tests=$1
python=$2
jobs=$(($(nproc) < 16 ? $(nproc) : 16))  # each process takes half a gigabyte of the GPU

"$python" -c 'import restride as rs, sys
print(rs.config()["cuda"])
sys.exit(rs.device_count("cuda") == 0)'

# Reads test filters, and runs a process for each. Its output shows only if it fails.
run_cpp() {
  # shellcheck disable=SC2016
  xargs -P "$jobs" -I{} bash -c \
    'out=$("$@" 2>&1) && echo "passed: $0" || { echo "$out" | tail -n 40; echo "FAILED: $0"; exit 1; }' \
    {} "$@" "$tests" --gtest_filter={}
}

status=0
echo "=== kernels against the reference executor"
"$tests" --gtest_list_tests --gtest_filter='*/cuda_*' | awk '/cuda_/ { print "*." $1 }' | run_cpp || status=1
echo 'RealDriver.*' | run_cpp || status=1

echo "=== Python, with all peer access"
"$python" -m pytest -q -n "$jobs" -m cuda --dist worksteal || status=1
for wiring in none ring; do
  echo "=== Python across devices, with peer access $wiring"
  RESTRIDE_CUDA_PEER_ACCESS=$wiring "$python" -m pytest -q -n "$jobs" -m cuda \
    tests/python/test_{cross_device,sharding,sparse_collections}.py || status=1
done

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
if ! command -v compute-sanitizer > /dev/null; then
  echo "=== skipped memcheck and racecheck: compute-sanitizer, of the CUDA toolkit, is not on the PATH"
  exit $status
fi
sanitize=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
for tool in memcheck racecheck; do
  echo "=== $tool"
  printf '*.%s/cuda_*\n' RandomViews BoxesSideBySide LargeOddBoxes SixteenDimensions LongFormulas \
    Formulas ReductionsOfEveryKind GivesTheSameBits 'BadDataStaysInBounds*' | run_cpp "${sanitize[@]}" --tool "$tool" || status=1
done
echo "=== memcheck past 2^32 elements"
"${sanitize[@]}" --kernel-name kns=restride "$python" -m pytest -q -k two_to_the_32 \
  tests/python/test_cuda.py || status=1
exit $status
