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

"$UV" venv --quiet --python "$PYTHON" venv
"$UV" build --quiet --wheel --python venv --out-dir wheels "$repository"
"$UV" pip install --quiet --python venv wheels/jaxgrad-*.whl
use
"$UV" pip uninstall --quiet --python venv jaxgrad
"$UV" pip install --quiet --python venv "git+file://$repository"
use
