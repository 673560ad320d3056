#!/usr/bin/env bash
# Cross-compiles the C++ tests for 64-bit Arm, and runs them under qemu-user. It needs Debian.
# usage: test-arm.sh BUILD_FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p "$1/apt/lists/partial"
build=$(realpath "$1")
root=$build/root

# Debian's libraries for Arm, unpacked here so that the system's own packages stay as they are.
if [[ ! -d $root ]]; then
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null
       -o "Dir::State::lists=$build/apt/lists" -o "Dir::Cache=$build/apt" -o APT::Sandbox::User=root)
  "${apt[@]}" update
  (cd "$build/apt" && "${apt[@]}" download libhwy-dev '^libhwy1' libfmt-dev '^libfmt[0-9]+$' \
     libgtest-dev nlohmann-json3-dev)
  for package in "$build"/apt/*.deb; do dpkg --extract "$package" "$root.partial"; done
  mv "$root.partial" "$root"
fi

cmake -S . -B "$build" -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_FIND_ROOT_PATH="$root" \
  -DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY -DRESTRIDE_BUILD_TESTS=ON \
  -DRESTRIDE_EMULATION_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-L;/usr/aarch64-linux-gnu;-cpu;neoverse-n1"
cmake --build "$build" --target restride_tests
# Left out are the tests that need a GPU or take hours in the emulator, and one that starts threads
# in a forked child, at which qemu aborts.
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error \
  --exclude-regex '^Huge|^Nvrtc|^Xpu|^RealDriver|/(cuda|xpu|emulated)_|AForkedChildGetsWorkers'
