#!/usr/bin/env bash
# Run the tests that need no torch on the newest JAX, under the newest Python at hand.
set -euo pipefail
cd "$(dirname "$0")/.."

# A pyenv shim exists for every installed version but runs only for the selected one, so look behind them too.
python=python3
shopt -s nullglob
for minor in 12 13 14 15; do
  for candidate in "python3.$minor" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3."$minor".*/bin/python; do
    if "$candidate" -c 'import ensurepip' 2>/dev/null; then python=$candidate; fi
  done
done

"$python" -m venv --clear .venv-newest
.venv-newest/bin/pip install --quiet -e '.[plot]' equinox hypothesis orbax-checkpoint pytest pytest-xdist
.venv-newest/bin/python -c 'import jax, sys; print("jax", jax.__version__, "on Python", sys.version.split()[0])'
.venv-newest/bin/pytest -q -n 2 --without-torch
