#!/usr/bin/env bash
# Installs the wheel in dist/, and then the last commit from git, each in a fresh environment, and
# runs the example there, outside the checkout.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$root/examples/reshard_gpt2.py" "$work"
cd "$work"

for package in "$root"/dist/*.whl "git+file://$root"; do
  echo "== pip install $package"
  rm -rf venv out
  "$root/.venv/bin/python" -m venv venv
  # With the Makefile's build folder, ccache already has the library.
  venv/bin/python -m pip install --quiet --disable-pip-version-check -Cbuild-dir=build/release "$package"
  venv/bin/restride info
  ls venv/lib/*/site-packages/restride/torch/sim/shim/shim.{h,cpp} >/dev/null
  venv/bin/python reshard_gpt2.py out
  venv/bin/restride reshard out merged --to full --verify --force
  venv/bin/restride bench moves --quick >/dev/null # without PyTorch
done
