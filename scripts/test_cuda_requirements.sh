#!/usr/bin/env bash
# Resolve the CUDA builds of JAX and torch together for Linux, as the Makefile and the README ask for them.
set -euo pipefail
cd "$(dirname "$0")/.."

resolve() {
  local resolved package
  resolved=$("$UV" pip compile --quiet --no-header --python "$PYTHON" --python-platform x86_64-manylinux_2_28 "$1")
  for package in jax-cuda13-plugin nvidia-cudnn-cu13 torch; do
    grep "^$package==" <<<"$resolved" || { echo "$package is missing" >&2; exit 1; }
  done
  # A torch for the CPU, or for another CUDA, would resolve beside JAX's libraries without a conflict.
  sed -n '/^nvidia-cudnn-cu13==/,/^[a-z]/p' <<<"$resolved" | grep -E '^ +#.* torch$' >/dev/null ||
    { echo "torch is not its build for CUDA 13" >&2; exit 1; }
}

resolve requirements/cuda.txt
printf '.[torch]\njax[cuda13]\n' | resolve -
