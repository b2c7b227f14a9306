"""The fields of a recording, which are a stored format: see docs/formats.md.

Every name that gets into a file is written out here or in `_model/stored.py`, so that renaming a class or an
attribute elsewhere cannot break users' files. Some are older than the names in the code: files say "twin" for
the float64 run, "rough" for `fallback_reason`, and "doubt" for `constant_error`.
"""

import dataclasses
from typing import Any, NamedTuple, TypedDict, get_args

import numpy as np

from jaxgrad._params import PyTree
from jaxgrad.parity._draws.draw import StoredDraw
from jaxgrad.parity._judge.keys import Key, Kind, gradient_key, second_derivative_key
from jaxgrad.parity._judge.measured import Measured, Products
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


def _is_sound_field(name: str, field: object, value: np.ndarray) -> bool:
    attribute, expected_type = _EVIDENCE[name]
    if field is None:
        return _DEFAULTS[attribute] is None
    if not isinstance(field, expected_type):
        return False
    if isinstance(field, np.ndarray):
        return field.shape == value.shape
    if isinstance(field, tuple):
        return all(_is_sound_element(name, element) for element in field)
    return name not in ("coarsest", "dtype") or is_float_dtype(np.dtype(str(field)))


def _is_sound_element(name: str, element: Any) -> bool:
    if name == "products":
        return element in get_args(Products)
    if name == "rounded":
        constant, dtype = element
        return isinstance(constant, float) and is_float_dtype(np.dtype(dtype))
    return isinstance(element, float)


def is_sound_evidence(value: np.ndarray, evidence: object) -> bool:
    """Return whether what a file has beside `value` can be judged."""
    if not isinstance(evidence, dict) or not evidence.keys() <= _EVIDENCE.keys():
        return False
    return all(_is_sound_field(name, field, value) for name, field in evidence.items())


# A file has no field for the kind of an entry. Its description begins with one of these.
_KINDS = {
    "value": Kind.OUTPUT,
    "output": Kind.OUTPUT,
    "statistic": Kind.STATISTIC,
    "gradient": Kind.GRADIENT,
    "input gradient": Kind.GRADIENT,
    "second derivative": Kind.SECOND_DERIVATIVE,
    "update": Kind.UPDATE,
}


def key_from(name: str, what: str, step: int | None) -> Key:
    """Return the key of a stored entry."""
    for beginning, kind in _KINDS.items():
        if what.startswith(beginning):
            return Key(name, what, step, kind)
    return Key(name, what, step)


# Functions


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


def derivative_keys(case: Case) -> set[Key]:
    """Return the keys of all derivatives that a case may have."""
    keys = set()
    for argument in float_leaves(case["inputs"], "inputs"):
        keys.add(second_derivative_key(case["label"], argument))
        for backward_pass in case["factors"]:
            keys.add(gradient_key(case["label"], backward_pass, argument))
    return keys


# Training loops. All dicts go by torch's names of the tensors.

AVERAGE = "average"
"""Among the keys of a parameter's state in a watched step, that of its average."""


class Seen(NamedTuple):
    """A tensor of a loop. Without a float64 run it has only its real value.

    Attributes:
        real: As the loop has computed it.
        exact: From the float64 run.
        error: The perturbed run's distance from that.
    """

    real: np.ndarray
    exact: np.ndarray | None = None
    error: np.ndarray | None = None


@dataclasses.dataclass
class Float64Step:
    """What the float64 run did in a watched step. Large tensors of state and of errors are `folded`.

    Attributes:
        after: The weights and buffers, but for those that equal the real ones.
        after_error: How far a perturbed run, with all that is uncertain moved, has ended from those.
        state: The optimizers' state.
        state_error: How far the perturbed run's is from that.
    """

    after: Arrays = dataclasses.field(default_factory=dict)
    after_error: Arrays = dataclasses.field(default_factory=dict)
    state: dict[str, Arrays] = dataclasses.field(default_factory=dict)
    state_error: dict[str, Arrays] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class WatchedStep:
    """A stretch of a training loop that ends with a step of an optimizer.

    Attributes:
        before: The weights and buffers at its start.
        after: The same at its end.
        calls: The arguments of each call of the model.
        grads: The gradients as the optimizer got them.
        norms: Of the gradients as the backward passes left them, before any clipping.
        state: The optimizers' state at its end.
        groups: The options of each parameter's group.
        skipped: A loss scaler has left the step out.
        optimizers: Each one that stepped, in order, as the names of its parameters.
        draws: Its random numbers, which may be on disk.
        losses: The numbers that `backward` was called on.
        clipped_from: The total norms that `clip_grad_norm_` has computed.
        autocast: The dtype of the autocast that the model ran under.
        gradients: Before any clipping, and `folded`. Only `check_training` keeps them.
        float64: What the float64 run did, if there was one.
        loss_scale: The loss scaler's after the step, if that was watched.
    """

    before: Arrays
    after: Arrays = dataclasses.field(default_factory=dict)
    calls: list[Call] = dataclasses.field(default_factory=list)
    grads: Arrays = dataclasses.field(default_factory=dict)
    norms: dict[str, float] = dataclasses.field(default_factory=dict)
    state: dict[str, Arrays] = dataclasses.field(default_factory=dict)
    groups: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    skipped: bool = False
    optimizers: list[list[str]] = dataclasses.field(default_factory=list)
    draws: list[StoredDraw] = dataclasses.field(default_factory=list)
    losses: list[Seen] = dataclasses.field(default_factory=list)
    clipped_from: list[Seen] = dataclasses.field(default_factory=list)
    autocast: str | None = None
    gradients: dict[str, Seen] | None = None
    float64: Float64Step | None = None
    loss_scale: float | None = None

    @property
    def exact_after(self) -> Arrays:
        """The weights and buffers of the float64 run at its end, or else the real ones."""
        if self.float64 is None:
            return self.after
        return self.after | self.float64.after


class Float64Facts(NamedTuple):
    """What holds for the float64 run of a whole loop. The fields are those of `Measured`."""

    fallback_reason: str
    coarsest: str
    kept: list[float]
    rounded: list[tuple[float, str]]


class NoFloat64(NamedTuple):
    """Why a loop has no float64 run."""

    reason: str


@dataclasses.dataclass
class WatchedLoop:
    """All that `watch` has seen, but for the traces.

    Attributes:
        phases: As `_loop/run.py` defines them.
        float64: What holds for its float64 run, or why it has none.
        products: How its float32 products were computed.
        unwatched: The parameters of the optimizers that first stepped after those phases.
        idle_clips: The limit and the norm of each `clip_grad_norm_` that has changed nothing.
    """

    phases: list[WatchedStep]
    float64: Float64Facts | NoFloat64
    products: tuple[Products, ...]
    unwatched: list[str]
    idle_clips: list[tuple[float, float]]


def stored_step(step: WatchedStep) -> dict[str, Any]:
    stored: dict[str, Any] = {
        "calls": step.calls,
        "before": step.before,
        "after": step.after,
        "grads": step.grads,
        "state": step.state,
        "groups": step.groups,
        "norms": step.norms,
        "skipped": step.skipped,
        "optimizers": step.optimizers,
        "draws": step.draws,
        "losses": list(map(tuple, step.losses)),
        "clipped_from": list(map(tuple, step.clipped_from)),
        "autocast": step.autocast,
    }
    if step.gradients is not None:
        stored["gradients"] = {name: tuple(seen) for name, seen in step.gradients.items()}
    if step.float64 is not None:
        stored["twin"] = {
            "after": step.float64.after,
            "doubt": step.float64.after_error,
            "state": step.float64.state,
            "state_doubt": step.float64.state_error,
        }
    if step.loss_scale is not None:
        stored["scale"] = step.loss_scale
    return stored


def step_from(stored: dict[str, Any]) -> WatchedStep:
    step = WatchedStep(
        before=stored["before"],
        after=stored["after"],
        calls=stored["calls"],
        grads=stored["grads"],
        norms=stored["norms"],
        state=stored["state"],
        groups=stored["groups"],
        skipped=stored["skipped"],
        optimizers=stored["optimizers"],
        draws=stored["draws"],
        losses=[Seen(*seen) for seen in stored["losses"]],
        clipped_from=[Seen(*seen) for seen in stored["clipped_from"]],
        autocast=stored["autocast"],
        loss_scale=stored.get("scale"),
    )
    if "gradients" in stored:
        step.gradients = {name: Seen(*seen) for name, seen in stored["gradients"].items()}
    if "twin" in stored:
        twin = stored["twin"]
        step.float64 = Float64Step(twin["after"], twin["doubt"], twin["state"], twin["state_doubt"])
    return step


def stored_loop(loop: WatchedLoop) -> dict[str, Any]:
    """Return the fields that a loop has in `Recording.given`."""
    twin: str | dict[str, Any]
    if isinstance(loop.float64, NoFloat64):
        twin = loop.float64.reason
    else:
        rough, coarsest, kept, rounded = loop.float64
        twin = {"rough": rough, "coarsest": coarsest, "kept": kept, "rounded": rounded}
    return {
        "steps": list(map(stored_step, loop.phases)),
        "twin": twin,
        "products": list(loop.products),
        "unwatched": loop.unwatched,
        "idle_clips": list(map(list, loop.idle_clips)),
    }


def phases_from(given: dict[str, Any]) -> list[WatchedStep]:
    return list(map(step_from, given["steps"]))


def loop_from(given: dict[str, Any]) -> WatchedLoop:
    twin = given["twin"]
    float64: Float64Facts | NoFloat64
    if isinstance(twin, str):
        float64 = NoFloat64(twin)
    else:
        float64 = Float64Facts(twin["rough"], twin["coarsest"], twin["kept"], twin["rounded"])
    idle_clips = [(limit, norm) for limit, norm in given.get("idle_clips", [])]
    return WatchedLoop(phases_from(given), float64, tuple(given["products"]), given["unwatched"], idle_clips)
