"""Write the last section of docs/translating.md from the table behind `finding.fix`."""

import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import jaxgrad
from jaxgrad.parity._cause import fixes
from jaxgrad.parity._cause.torch_run import TracedRun
from jaxgrad.parity._judge.numbers import wide

_rng = np.random.default_rng(0)
X = _rng.standard_normal((2, 4, 6, 8), np.float32)
X[0, 0, 0, :3] = 0, -1, 0.5  # The kinks.
_SHAPES = {"weight": (8,), "bias": (8,), "key": (2, 2, 6, 8), "value": (2, 2, 6, 8)}
_SHAPES |= {f"kernel{count}d": (4, 4, *[3] * count) for count in (1, 2, 3)}
OTHERS = {name: _rng.standard_normal(shape, np.float32) for name, shape in _SHAPES.items()}
OTHERS |= {
    "ids": np.array([0, 2, 2]),
    "target": _rng.integers(0, 4, (2, 6, 8)),
    "mask": np.tri(6, k=1, dtype=bool),
    "grid": _rng.uniform(-1.2, 1.2, (2, 3, 5, 2)).astype(np.float32),
}

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "translating.md"
HEADING = "## Calls that differ from their obvious translation\n"
_HEAD = f"""{HEADING}
When a check fails at one of these calls, it tries the code in the second column, with your own arguments. If
that removes the difference, the report shows it, and `finding.fix` has it. Here `x` has the shape
(2, 4, 6, 8). An asterisk means that JAX has the channels last.

| torch | The same in JAX | What goes wrong with the obvious translation |
|---|---|---|
"""
_FOOT = f"""
Autocast narrows only some operations, such as products, and leaves a residual stream in float32. Flax's
`dtype=` narrows the result of every layer. Where torch has a wider dtype, the fix is
`{fixes.cast("float32")}`.
"""


def _parts_of(x: Any) -> dict[str, Any]:
    """Return the operands that need other shapes. They are cut from `x`, so that they get gradients."""
    return {"table": x[0, 0], "theta": x[:, 0, :2, :3]}


def torch_function(example: str) -> Callable[[torch.Tensor], Any]:
    names = {"torch": torch, "F": torch.nn.functional} | {name: torch.tensor(x) for name, x in OTHERS.items()}
    return lambda x: eval(example, names | _parts_of(x) | {"x": x})


def fix_of(example: str) -> str:
    def run(lens: Any) -> dict[str, np.ndarray]:
        torch_function(example)(lens.tensor(X))
        return {}

    return fixes.fix_for(TracedRun(run, wide).trace().calls[-1])


def jax_function(example: str, fix: str) -> Callable[[jax.Array], Any]:
    """The fix, in torch's layout, with torch's kernel if it makes a layer."""
    operand = next((text for text in ("x[..., 0]", "x[..., None]") if text in example), "x")
    names = {"jax": jax, "jnp": jnp, "nnx": nnx, "jaxgrad": jaxgrad} | jax.tree.map(jnp.asarray, OTHERS)
    code, is_channels_last, _ = fix.partition("  #")
    if "rngs=rngs" in code:
        names["layer"] = layer = eval(code.removesuffix("(x)"), names | {"rngs": nnx.Rngs(0)})
        code = "layer(x)"
        if hasattr(layer, "kernel"):
            count = layer.kernel.ndim - 2
            twin = getattr(torch.nn, f"Conv{'Transpose' * ('transpose' in example)}{count}d")(
                4, 4, 3, bias=False
            )
            jaxgrad.port.match(twin, layer).copy_weights({"weight": torch.tensor(OTHERS[f"kernel{count}d"])})

    def ported(x: jax.Array) -> Any:
        parts = _parts_of(x)
        x = eval(operand, {"x": x})
        y = eval(code, names | parts | {"x": jnp.moveaxis(x, 1, -1) if is_channels_last else x})
        return jnp.moveaxis(y, -1, 1) if is_channels_last and y.ndim else y

    return ported


def section() -> str:
    rows = []
    for name, trap in fixes.TRAPS.items():
        if not trap.usual or name.endswith(("1d", "3d")):
            continue
        for example in trap.examples:
            code, star, _ = fix_of(example).partition("  #")
            rows.append(f"| `{example}` | `{code}`{' *' * bool(star)} | {trap.usual} |\n")
    return _HEAD + "".join(rows) + _FOOT


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section())
