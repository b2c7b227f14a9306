"""The fields of a recording, which are a stored format: see docs/formats.md.

Every name that gets into a file is written out here or in `_model/passes.py`, so that renaming a class or an
attribute elsewhere cannot break users' files.
"""

from typing import Any, NotRequired, TypedDict, get_args

import numpy as np

from jaxgrad._params import PyTree
from jaxgrad.parity._draws.draw import StoredDraw
from jaxgrad.parity._judge.measured import Key, Measured, Products
from jaxgrad.parity._judge.numbers import is_float_dtype
from jaxgrad.parity._trees import float_leaves

Arrays = dict[str, np.ndarray]
Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The `args` and `kwargs` of one call of a model."""

# Each stored field of the evidence, with the attribute of `Measured` that holds it, and its type.
_EVIDENCE: dict[str, tuple[str, type]] = {
    "exact": ("exact", np.ndarray),
    "noise": ("noise", np.ndarray),
    "doubt": ("constant_error", np.ndarray),
    "error": ("error", np.ndarray),
    "rough": ("fallback_reason", str),
    "coarsest": ("coarsest", str),
    "dtype": ("dtype", str),
    "unit": ("unit", float),
    "grain": ("weight_rounding", float),
    "formula_only": ("formula_only", bool),
    "allowed": ("allowed", float),
    "kept": ("kept", tuple),
    "rounded": ("rounded", tuple),
    "frozen": ("is_frozen", bool),
    "products": ("products", tuple),
}
# A field that has its default is left out of a file, so those defaults are a part of the format.
_DEFAULTS = vars(Measured(np.zeros(())))


def evidence_of(result: Measured) -> dict[str, Any]:
    """Return all that is stored of a result beside its value."""
    evidence = {}
    for name, (attribute, _) in _EVIDENCE.items():
        field = getattr(result, attribute)
        if isinstance(field, np.ndarray) or field != _DEFAULTS[attribute]:
            evidence[name] = field
    return evidence


def with_evidence(value: np.ndarray, evidence: dict[str, Any]) -> Measured:
    fields = {attribute: evidence[name] for name, (attribute, _) in _EVIDENCE.items() if name in evidence}
    return Measured(value, **fields)


def is_sound_evidence(value: np.ndarray, evidence: Any) -> bool:
    """Return whether what a file has beside `value` can be judged."""
    if not isinstance(evidence, dict) or not evidence.keys() <= _EVIDENCE.keys():
        return False
    for name, field in evidence.items():
        attribute, kind = _EVIDENCE[name]
        if field is None and _DEFAULTS[attribute] is None:
            continue
        if not isinstance(field, kind):
            return False
        if isinstance(field, np.ndarray) and field.shape != value.shape:
            return False
        if name in ("coarsest", "dtype") and not is_float_dtype(np.dtype(str(field))):
            return False
    if any(kind not in get_args(Products) for kind in evidence.get("products", ())):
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
    factors: dict[str, float]
    """What the cotangents are multiplied by, for each backward pass."""
    frozen: list[str]
    """The float inputs that torch cannot differentiate."""
    draws: list[StoredDraw]


def differentiable_inputs(case: Case) -> Arrays:
    floats = float_leaves(case["inputs"], "inputs")
    return {name: x for name, x in floats.items() if name not in case["frozen"]}


def value_key(case: Case, output: str) -> Key:
    return Key(output, f"value{case['label']}")


def gradient_key(case: Case, backward_pass: str, argument: str) -> Key:
    return Key(f"grad({argument})", backward_pass + case["label"])


def second_derivative_key(case: Case, argument: str) -> Key:
    return Key(f"grad2({argument})", f"second derivative{case['label']}")


def derivative_keys(cases: list[Case]) -> set[Key]:
    """Return the keys of a function's results that are no outputs."""
    keys = set()
    for case in cases:
        for argument in float_leaves(case["inputs"], "inputs"):
            keys.add(second_derivative_key(case, argument))
            keys.update(gradient_key(case, backward_pass, argument) for backward_pass in case["factors"])
    return keys


AVERAGE = "average"
"""Among the keys of a parameter's state in a watched step, that of its average."""
SCALER = "the loss scaler"


class Float64Step(TypedDict):
    """What the float64 run did in a watched step. Large tensors of state and of noise are `folded`."""

    after: Arrays
    """The weights and buffers, but for those that equal the real ones."""
    doubt: Arrays
    """How far a perturbed run, with all that is uncertain moved, has ended from those."""
    state: dict[str, Arrays]
    state_doubt: dict[str, Arrays]


class Float64Facts(TypedDict):
    """What holds for the float64 run of a whole loop. The fields are those of the evidence."""

    rough: str
    coarsest: str
    kept: list[float]
    rounded: list[tuple[float, str]]


Seen = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
"""A tensor of a loop: its real value, that of the float64 run, and the perturbed run's distance from that."""


class WatchedStep(TypedDict):
    """A stretch of a training loop that ends with a step. All dicts go by torch's names of the tensors."""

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
    optimizers: list[list[str]]
    """Each one that stepped, in order, as the names of its parameters."""
    draws: list[StoredDraw]
    losses: list[Seen]
    """The numbers that `backward` was called on."""
    clipped_from: list[Seen]
    """The total norms that `clip_grad_norm_` has computed."""
    gradients: NotRequired[dict[str, Seen]]
    """Before any clipping, and `folded`. Only `check_training` keeps them."""
    autocast: str | None
    twin: NotRequired[Float64Step]
    scale: NotRequired[float]
    """The loss scaler's after the step, if it was watched."""
