#!/usr/bin/env bash
# Install the committed code from a wheel and from a git URL into a venv without torch, and use it there.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

use() {
  venv/bin/python - <<'PYTHON'
import importlib.resources
import jax, jax.numpy as jnp, jaxgrad

assert "site-packages" in jaxgrad.__file__ and importlib.resources.files("jaxgrad").joinpath("py.typed").is_file()
assert jax.grad(jaxgrad.reverse_gradient)(1.0) == -1
tx = jaxgrad.optim.sgd(0.5)
assert tx.update(1.0, tx.init(1.0))[0] == -0.5
assert jaxgrad.nn.GDN(2)(jnp.ones(2)).shape == (2,)
for needs_torch in (lambda: __import__("torch_ref"), lambda: jaxgrad.port.match(None, None)):
    try:
        needs_torch()
    except ModuleNotFoundError as error:
        assert "[torch]" in str(error), error
    else:
        raise AssertionError("this venv should have no torch")
PYTHON
  recording=$repository/parity_tests/stored/recording-v1-optimizer.zip
  venv/bin/jaxgrad diff "$recording" "$recording"
}

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$repository"
venv/bin/pip install --quiet wheels/jaxgrad-*.whl
use
venv/bin/pip uninstall --quiet --yes jaxgrad
venv/bin/pip install --quiet "git+file://$repository"
use
