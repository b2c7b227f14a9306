"""Write the last section of docs/ops.md and draw its figure, both from the case table of the tests."""

import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from parity_tests.ops.cases import CASES, A

DOCS = pathlib.Path(__file__).parents[1] / "docs"
PAGE = DOCS / "ops.md"
HEADING = "## Gallery\n"


def _listed(has_it: Callable[[Any], bool]) -> str:
    """Name the ops that lack a property. One that lacks it only in a variant has that in brackets."""
    names = []
    for op in dict.fromkeys(case.op for case in CASES):
        own = [case for case in CASES if case.op == op]
        if lacking := [case.variant for case in own if not has_it(case)]:
            names.append(f"`{op}`" + f" ({', '.join(lacking)})" * (len(lacking) < len(own)))
    return ", ".join(names)


def section() -> str:
    return f"""{HEADING}
Every op works under `jit`, `vmap`, `scan`, `remat` and `shard_map`, on sharded arrays,
and in all four float dtypes.

These have a rule that is not linear, and so no forward mode. Where an option is in parentheses, that
holds only with this option: {_listed(lambda case: case.linear)}.

These refuse complex inputs: {_listed(lambda case: case.complex)}.

![Each elementwise op's value and gradient](gallery.png)
"""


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
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section())
    draw()
