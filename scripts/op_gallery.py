"""Write docs/gallery.md and draw its figure, both from the case table of the tests."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from parity_tests.ops.cases import CASES, A

DOCS = pathlib.Path(__file__).parents[1] / "docs"
INTRODUCTION = f"""# Op gallery

`make figures` generates this page from the table of test cases.

## Values and gradients

Each elementwise op, with its scale, bound or similar argument derived from {A}. The gradient is drawn for
cotangents of +2 and -2, and where the two are not mirror images, the rule is not linear or has a shift.

![The value and the gradient of each elementwise op](gallery.png)

## Transformations

Every op works under `jit`, `vmap`, `scan`, `remat` and `shard_map`, on sharded arrays, and with `jax.grad` of
`jax.grad`, in float64, float32, bfloat16 and float16. Where the table says no, the op raises an error.

| op | `jax.hessian` | `forward_mode=True` | complex |
|---|---|---|---|
"""


def page() -> str:
    def row(name: str, *flags: bool) -> str:
        return f"| {name} | " + " | ".join("yes" if flag else "no" for flag in flags) + " |\n"

    return INTRODUCTION + "".join(
        row(f"`{c.op}`" + f", {c.variant}" * bool(c.variant), c.linear, c.linear, c.complex) for c in CASES
    )


def draw() -> None:
    from matplotlib.figure import Figure

    cases, x = [case for case in CASES if case.elementwise], jnp.linspace(-2, 2, 801)
    figure = Figure(figsize=(13, 2 * -(-len(cases) // 6) + 0.4), layout="constrained")
    axes = figure.subplots(-(-len(cases) // 6), 6, sharex=True).ravel()
    for ax, case in zip(axes, cases, strict=False):
        y, pullback = jax.vjp(lambda x, case=case: case.call(jaxgrad, x, A), x)
        ax.plot(x, y, color="black", linewidth=1.5, label="value")
        for cotangent, colour in ((2, "tab:blue"), (-2, "tab:orange")):
            gradient = np.asarray(pullback(jnp.full_like(y, cotangent))[0])
            ax.plot(
                x, gradient, color=colour, linewidth=1, label=f"gradient for a cotangent of {cotangent:+}"
            )
        ax.set_title(case.op + f"\n{case.variant}" * bool(case.variant), fontsize=9)
        ax.set_ylim(-6.5, 6.5)
        ax.tick_params(labelsize=8)
    for ax in axes[len(cases) :]:
        ax.set_visible(False)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("x")
    figure.savefig(DOCS / "gallery.png", dpi=90)


if __name__ == "__main__":
    (DOCS / "gallery.md").write_text(page())
    draw()
