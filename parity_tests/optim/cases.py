"""The table of optimizers. Every public optimizer has a row, and every row goes through every test."""

import dataclasses
import itertools

import jax
import numpy as np
import optax

from jaxgrad import optim
from parity_tests.helpers import MUON, TRAJECTORY, normal

STEPS = 200


@dataclasses.dataclass(frozen=True)
class Case:
    """The first value of each option is torch's default. `full` is the configuration with most in use."""

    name: str
    torch_name: str | None
    options: dict
    complex: bool = True
    elementwise: bool = True
    extra: tuple = ()

    @property
    def grid(self):
        rows = [
            dict(zip(self.options, values, strict=True))
            for values in itertools.product(*self.options.values())
        ]
        valid = [
            row for row in rows if not row.get("nesterov") or (row["momentum"] and not row.get("dampening"))
        ]
        return valid + list(self.extra)

    @property
    def full(self):
        return {name: values[-1] for name, values in self.options.items()} | (
            {"nesterov": False} if self.name == "sgd" else {}
        )

    def make(self, **overrides):
        return getattr(optim, self.name)(**self.full | overrides)

    def tolerance(self, dtype="float64"):
        return MUON if self.name == "muon" else TRAJECTORY[dtype]

    def params(self, dtype="float64"):
        """Two leaves are alike, so that `foreach` packs them."""
        shapes = {"a": (3, 4), "b": (3, 4), "c": (5, 2) if self.name == "muon" else (5,)}
        if self.name == "adafactor":
            shapes |= {"d": (2, 3, 4), "e": (2, 1, 3, 2)}
        return {name: normal(i, shape, dtype) for i, (name, shape) in enumerate(shapes.items())}


BOTH = (False, True)
BETAS = ((0.9, 0.999), (0.7, 0.9))
SHARED = {"weight_decay": (0, 0.1), "maximize": BOTH}
EDGES = ({"betas": (0.0, 0.0)}, {"betas": (0.99, 0.9999), "eps": 1e-3})
CASES = [
    Case("sgd", "SGD", {"momentum": (0, 0.9), "dampening": (0, 0.3), "nesterov": BOTH, **SHARED}),
    Case(
        "adam",
        "Adam",
        {"betas": BETAS, "amsgrad": BOTH, "decoupled_weight_decay": BOTH, **SHARED},
        extra=EDGES,
    ),
    Case("adamw", "AdamW", {"betas": BETAS, "amsgrad": BOTH, "weight_decay": (0.01, 0.3), "maximize": BOTH}),
    Case(
        "rmsprop",
        "RMSprop",
        {"momentum": (0, 0.9), "centered": BOTH, **SHARED},
        extra=({"alpha": 0.8, "eps": 1e-2},),
    ),
    Case(
        "adagrad",
        "Adagrad",
        {"lr_decay": (0, 0.05), "initial_accumulator_value": (0, 0.2), **SHARED},
        extra=({"eps": 1e-2},),
    ),
    Case(
        "rprop",
        "Rprop",
        {"etas": ((0.5, 1.2), (0.3, 1.5)), "step_sizes": ((1e-6, 50), (1e-3, 0.03)), "maximize": BOTH},
    ),
    Case("adadelta", "Adadelta", {"rho": (0.9, 0.5), "eps": (1e-6, 1e-3), **SHARED}),
    Case("adamax", "Adamax", {"betas": BETAS, "eps": (1e-8, 1e-2), **SHARED}),
    Case(
        "nadam",
        "NAdam",
        {"momentum_decay": (4e-3, 0.1), "decoupled_weight_decay": BOTH, **SHARED},
        extra=EDGES,
    ),
    Case("radam", "RAdam", {"betas": BETAS, "decoupled_weight_decay": BOTH, **SHARED}, extra=EDGES),
    Case(
        "asgd",
        "ASGD",
        {"lambd": (1e-4, 0.1), "t0": (1e6, 2), **SHARED},
        extra=({"alpha": 0.3, "lambd": 0.5},),
    ),
    Case(
        "adafactor",
        "Adafactor",
        {"beta2_decay": (-0.8, -0.3), "d": (1.0, 1.2), **SHARED},
        complex=False,
        elementwise=False,
        extra=({"eps": (0.3, 2.0)}, {"lr": 0.2}),
    ),
    Case(
        "muon",
        "Muon",
        {
            "momentum": (0.95,),
            "nesterov": (True, False),
            "weight_decay": (0.1, 0.3),
            "adjust_lr_fn": (None, "match_rms_adamw"),
        },
        complex=False,
        elementwise=False,
        extra=({"momentum": 0.5, "ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5)},),
    ),
    Case("sparse_adam", "SparseAdam", {"betas": BETAS, "eps": (1e-8, 1e-2), "maximize": BOTH}, complex=False),
    Case("legacy_adam", None, {"betas": BETAS, "amsgrad": BOTH}),
]
IN_TORCH = [case for case in CASES if case.torch_name]
BY_NAME = {case.name: case for case in CASES}


def ids(value):
    if isinstance(value, dict):
        return ",".join(f"{name}={option}" for name, option in value.items()).replace(" ", "")
    return getattr(value, "name", None)


def gradients(params, steps=STEPS):
    """Noise around a drift, at scales from 1e-3 to 1 and with a second moment that rises and falls."""

    def sequence(seed, p):
        dtype = "complex128" if np.iscomplexobj(p) else "float64"
        size = np.logspace(-3, 0, p.size).reshape(p.shape)
        swell = (1.2 + np.cos(np.arange(steps) / 7)).reshape(-1, *[1] * p.ndim)
        return ((normal(100 + seed, (steps, *p.shape), dtype) + 0.5) * size * swell).astype(p.dtype)

    return {name: sequence(i, p) for i, (name, p) in enumerate(params.items())}


def take_steps(tx, params, grads, state=None, active=None):
    """One step per entry of `grads`, in a scan. Returns the parameters and the state."""

    def step(carry, inputs):
        grads, active = inputs
        updates, state = tx.update(
            grads, carry[1], carry[0], **({} if active is None else {"active": active})
        )
        with jax.numpy_dtype_promotion("standard"):  # A gradient may be wider than its weight.
            return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), (grads, active))[0]


def run(tx, params, grads, state=None, active=None):
    return jax.jit(lambda *args: take_steps(tx, *args))(params, grads, state, active)


def displacement(after, before):
    wide = {"f": float, "V": float, "c": complex}
    return {
        name: np.asarray(after[name], wide[p.dtype.kind]) - p.astype(wide[p.dtype.kind])
        for name, p in before.items()
    }
