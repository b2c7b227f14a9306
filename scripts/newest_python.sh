#!/usr/bin/env bash
# Print a Python at hand that is new enough for the newest JAX.
set -euo pipefail

# A pyenv shim exists for every installed version but runs only for the selected one, so look behind them too.
shopt -s nullglob
for minor in 13 12 14; do
  for candidate in "python3.$minor" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3."$minor".*/bin/python; do
    if "$candidate" -c 'import ensurepip' 2>/dev/null; then
      echo "$candidate"
      exit
    fi
  done
done
echo "The newest JAX needs Python 3.12, 3.13 or 3.14, and none was found." >&2
exit 1
