"""Count the torch.optim configurations that jaxgrad matches, and that optax's namesake does.

optax gets every documented flag that brings it closer, a sign flip for `maximize`, `add_decayed_weights` for
either kind of weight decay, and a schedule for `lr_decay`. Of several plausible settings, the best counts.
"""

import inspect
import sys
from typing import Any

import jax
import optax

from benchmarks.timing import print_table
from jaxgrad import optim
from parity_tests.helpers import relative_error
from parity_tests.optim.cases import IN_TORCH, displacement, gradients, run
from parity_tests.optim.live import run_torch


def namesakes(name: str, o: dict[str, Any]) -> list[optax.GradientTransformation]:
    """`o` holds all of torch's arguments. Weight decay and `maximize` are added by the caller."""
    lr = o["lr"]
    adam = (lr, *o["betas"], o["eps"]) if "betas" in o else ()
    if name in ("adam", "adamw"):
        return (
            [optax.amsgrad(*adam), optax.amsgrad(*adam, bias_correction_nu=False)]
            if o["amsgrad"]
            else [optax.adam(*adam)]
        )
    if name in ("adamax", "nadam", "radam"):
        return [getattr(optax, name)(*adam)]
    if name == "sgd":
        return [optax.sgd(lr, o["momentum"] or None, o["nesterov"])]
    if name == "rmsprop":
        return [
            optax.rmsprop(
                lr,
                o["alpha"],
                o["eps"],
                eps_in_sqrt=False,
                centered=o["centered"],
                momentum=o["momentum"] or None,
            )
        ]
    if name == "adagrad":

        def rate(t: jax.Array) -> jax.Array:
            return lr / (1 + t.astype(float) * o["lr_decay"])

        return [optax.adagrad(rate, o["initial_accumulator_value"], eps) for eps in (o["eps"], o["eps"] ** 2)]
    if name == "rprop":
        return [optax.rprop(lr, *o["etas"], *o["step_sizes"])]
    if name == "adadelta":
        return [optax.adadelta(lr, o["rho"], o["eps"])]
    if name == "adafactor":
        return [
            optax.adafactor(
                lambda t: jax.numpy.minimum(lr, (t.astype(float) + 1) ** -0.5),
                1,
                -o["beta2_decay"],
                clipping_threshold=o["d"],
            )
        ]
    if name == "muon":
        return [
            optax.contrib.muon(
                lr,
                o["ns_coefficients"],
                o["ns_steps"],
                o["momentum"],
                o["eps"],
                nesterov=o["nesterov"],
                muon_weight_dimension_numbers=lambda tree: jax.tree.map(
                    lambda _: optax.contrib.MuonDimensionNumbers(1, 0), tree
                ),
                consistent_rms=0.2 if o["adjust_lr_fn"] else None,
            )
        ]
    return []


def at_its_best(name: str, options: dict[str, Any]) -> list[optax.GradientTransformation]:
    o = {k: p.default for k, p in inspect.signature(getattr(optim, name)).parameters.items()} | options
    decoupled = o.get("decoupled_weight_decay") or name in ("adamw", "adafactor", "muon")
    decay = o.get("weight_decay", 0)
    before = [
        optax.scale(-1 if o.get("maximize") else 1),
        optax.add_decayed_weights(0 if decoupled else decay),
    ]
    return [
        optax.chain(*before, tx, optax.add_decayed_weights(-o["lr"] * decay if decoupled else 0))
        for tx in namesakes(name, o)
    ]


def errors(case: Any, options: dict[str, Any]) -> tuple[float, float | None]:
    params = case.params()
    grads = gradients(params)
    expected = displacement(run_torch(case, options, params, grads)[0], params)

    def error(tx: optax.GradientTransformation) -> float:
        moved = displacement(run(tx, params, grads)[0], params)
        return max(relative_error(moved[name], expected[name]) for name in params)

    return error(getattr(optim, case.name)(**options)), min(
        map(error, at_its_best(case.name, options)), default=None
    )


def main() -> int:
    jax.config.update("jax_enable_x64", True)
    rows, totals = [], [0, 0, 0]
    for case in IN_TORCH:
        print(f"{case.torch_name}...", file=sys.stderr)
        ours, theirs = zip(*(errors(case, options) for options in case.grid), strict=True)
        # optax is held to a bound a thousand times as loose, so that no miss of its own is mere rounding.
        counts = [
            len(ours),
            sum(e <= case.tolerance() for e in ours),
            sum(e is not None and e <= max(case.tolerance(), 1e-9) for e in theirs),
        ]
        optax_cells = ["none", ""] if theirs[0] is None else [str(counts[2]), f"{max(theirs):.0e}"]
        rows.append([case.torch_name, str(counts[0]), str(counts[1]), f"{max(ours):.0e}", *optax_cells])
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
        jax.clear_caches()
    rows.append(["all", str(totals[0]), str(totals[1]), "", str(totals[2]), ""])
    header = [
        "torch.optim",
        "configurations",
        "jaxgrad matches",
        "worst error",
        "optax matches",
        "worst error",
    ]
    print_table("Displacement after 200 float64 steps, against live torch.optim", header, rows)
    return int(totals[0] != totals[1])


if __name__ == "__main__":
    sys.exit(main())
