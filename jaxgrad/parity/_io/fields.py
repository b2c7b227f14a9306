"""The fields of a recording, which are a stored format: see docs/formats.md.

Every name that gets into a file is written out here or in `_model/stored.py`, so that renaming a class or an
attribute elsewhere cannot break users' files.
"""

from typing import Any, NotRequired, TypedDict

import numpy as np

from jaxgrad._params import PyTree
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import is_float_dtype
from jaxgrad.parity._trees import float_leaves

Arrays = dict[str, np.ndarray]
Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The `args` and `kwargs` of one call of a model."""

# Each field of the evidence, with the value that it has where it is left out, and its type.
_EVIDENCE: dict[str, tuple[Any, type]] = {
    "exact": (None, np.ndarray),
    "noise": (None, np.ndarray),
    "doubt": (None, np.ndarray),
    "error": (None, np.ndarray),
    "rough": ("", str),
    "coarsest": ("float64", str),
    "dtype": (None, str),
    "unit": (1.0, float),
    "grain": (0.0, float),
    "formula_only": (False, bool),
    "allowed": (0.0, float),
    "kept": ((), tuple),
    "rounded": ((), tuple),
}


def evidence_of(found: Measured) -> dict[str, Any]:
    """All but the value itself."""
    fields = {
        "exact": found.exact,
        "noise": found.noise,
        "doubt": found.doubt,
        "error": found.error,
        "rough": found.rough,
        "coarsest": found.coarsest,
        "dtype": found.dtype,
        "unit": found.unit,
        "grain": found.grain,
        "formula_only": found.formula_only,
        "allowed": found.allowed,
        "kept": found.kept,
        "rounded": found.rounded,
    }
    return {name: x for name, x in fields.items() if isinstance(x, np.ndarray) or x != _EVIDENCE[name][0]}


def with_evidence(value: np.ndarray, evidence: dict[str, Any]) -> Measured:
    fields = {name: evidence.get(name, default) for name, (default, _) in _EVIDENCE.items()}
    return Measured(
        value,
        exact=fields["exact"],
        noise=fields["noise"],
        doubt=fields["doubt"],
        error=fields["error"],
        rough=fields["rough"],
        coarsest=fields["coarsest"],
        dtype=fields["dtype"],
        unit=fields["unit"],
        grain=fields["grain"],
        formula_only=fields["formula_only"],
        allowed=fields["allowed"],
        kept=fields["kept"],
        rounded=fields["rounded"],
    )


def is_sound_evidence(value: np.ndarray, evidence: Any) -> bool:
    """Whether what a file has beside `value` can be judged."""
    if not isinstance(evidence, dict) or not evidence.keys() <= _EVIDENCE.keys():
        return False
    for name, field in evidence.items():
        default, kind = _EVIDENCE[name]
        if field is None and default is None:
            continue
        if not isinstance(field, kind):
            return False
        if isinstance(field, np.ndarray) and field.shape != value.shape:
            return False
        if name in ("coarsest", "dtype") and not is_float_dtype(np.dtype(str(field))):
            return False
    is_sound_number = [isinstance(number, float) for number in evidence.get("kept", ())]
    for number, dtype in evidence.get("rounded", ()):
        is_sound_number.append(isinstance(number, float) and is_float_dtype(np.dtype(dtype)))
    return all(is_sound_number)


class Case(TypedDict):
    """One set of a function's inputs. Arrays go by their output's or input's name."""

    label: str
    inputs: PyTree
    cotangents: Arrays
    curvatures: Arrays
    directions: Arrays
    factors: NotRequired[dict[str, float]]
    """What the cotangents are multiplied by, for each backward pass."""
    frozen: NotRequired[list[str]]
    """The float inputs that torch cannot differentiate."""


def differentiable_inputs(case: Case) -> Arrays:
    floats = float_leaves(case["inputs"], "inputs")
    return {name: x for name, x in floats.items() if name not in case.get("frozen", ())}


def factors_of(case: Case) -> dict[str, float]:
    """Version 1 does not store them, and always has these two."""
    return case.get("factors", {"gradient": 1.0, "gradient for the negated cotangent": -1.0})


def value_key(case: Case, output: str) -> Key:
    return Key(output, f"value{case['label']}")


def gradient_key(case: Case, backward_pass: str, argument: str) -> Key:
    return Key(f"grad({argument})", backward_pass + case["label"])


def second_derivative_key(case: Case, argument: str) -> Key:
    return Key(f"grad2({argument})", f"second derivative{case['label']}")


def derivative_keys(cases: list[Case]) -> set[Key]:
    """Those of a function's results that are no outputs."""
    keys = set()
    for case in cases:
        for argument in float_leaves(case["inputs"], "inputs"):
            keys.add(second_derivative_key(case, argument))
            keys.update(gradient_key(case, backward_pass, argument) for backward_pass in factors_of(case))
    return keys


AVERAGE = "average"
"""Among the keys of a parameter's state in a watched step, that of its average."""
SCALER = "the loss scaler"


class TwinStep(TypedDict):
    """What the float64 twin did in a watched step. Large tensors of state and of doubt are `folded`."""

    after: Arrays
    """The weights and buffers, but for those that equal the real ones."""
    doubt: Arrays
    """How far a second twin, with all that is uncertain moved, has ended from those."""
    state: dict[str, Arrays]
    state_doubt: dict[str, Arrays]


class RunTwin(TypedDict):
    """What holds for the twin of a whole run. The fields are those of `Measured`."""

    rough: str
    coarsest: str
    kept: list[float]
    rounded: list[tuple[float, str]]


class WatchedStep(TypedDict):
    """One iteration of a training loop. All dicts go by torch's names of the tensors."""

    calls: list[Call]
    before: Arrays
    after: Arrays
    grads: Arrays
    """As the optimizer got them."""
    norms: dict[str, float]
    """Of the gradients as the backward passes left them, before any clipping."""
    state: dict[str, Arrays]
    groups: dict[str, dict[str, Any]]
    skipped: bool
    is_random: bool
    autocast: str | None
    twin: NotRequired[TwinStep]
    scale: NotRequired[float]
    """The loss scaler's after the step, if it was watched."""
