"""What a result is, and what it is called.

Code decides by a result's `Kind`. Its label is for the user, and the functions below make the labels of all
results. Those of a function and of an optimizer also name the entries of a recording, so they are a stored
format.
"""

import dataclasses
import enum


class Kind(enum.StrEnum):
    """What sort of thing a result or a finding is about."""

    # The results of a pass.
    OUTPUT = enum.auto()
    STATISTIC = enum.auto()
    """A buffer that a pass may change, such as a running mean."""
    GRADIENT = enum.auto()
    SECOND_DERIVATIVE = enum.auto()

    # The results of a training step.
    LOSS = enum.auto()
    GRADIENT_NORM = enum.auto()
    UPDATE = enum.auto()
    """The change of a parameter."""
    STATE = enum.auto()
    """A tensor of an optimizer's state."""
    RATE = enum.auto()
    AVERAGE = enum.auto()
    """The running average of a parameter."""
    LOSS_SCALE = enum.auto()
    INTERMEDIATE = enum.auto()
    """A number inside the JAX step, which may be its loss or the norm of its gradients."""

    # Findings that compare no result.
    WEIGHT = enum.auto()
    SETTING = enum.auto()
    DRAW = enum.auto()
    RANDOMNESS = enum.auto()
    """Random numbers that the two sides cannot be made to share."""
    FURTHER_FAULT = enum.auto()
    """A fault that shows once an earlier one, on the way to the same result, has been repaired."""
    OTHER = enum.auto()

    @property
    def is_derivative(self) -> bool:
        return self in (Kind.GRADIENT, Kind.SECOND_DERIVATIVE)


@dataclasses.dataclass(frozen=True)
class Key:
    """Which result this is. Two keys are equal if they have the same label.

    Attributes:
        name: The tensor or the layer.
        what: Which of its values this is, in words.
        step: The training step, from 1.
        kind: What sort of result it is.
        slot: For an optimizer's state, torch's key of it, such as "exp_avg".
    """

    name: str
    what: str
    step: int | None = None
    kind: Kind = dataclasses.field(default=Kind.OTHER, compare=False)
    slot: str = dataclasses.field(default="", compare=False)

    def at_any_step(self) -> "Key":
        return dataclasses.replace(self, step=None)

    def stored(self) -> tuple[str, str, int | None]:
        """Return the form that the key has in a recording."""
        return self.name, self.what, self.step


WHOLE_MODEL = "the model"
"""The name of a finding that belongs to no single layer."""


# Functions. `case` is the label of one set of inputs, which is empty for the user's own.


def output_key(case: str, output: str) -> Key:
    return Key(output, f"value{case}", kind=Kind.OUTPUT)


def gradient_key(case: str, backward_pass: str, argument: str) -> Key:
    return Key(f"grad({argument})", backward_pass + case, kind=Kind.GRADIENT)


def second_derivative_key(case: str, argument: str) -> Key:
    return Key(f"grad2({argument})", f"second derivative{case}", kind=Kind.SECOND_DERIVATIVE)


# Models


def model_key(kind: Kind, layer: str, tensor: str, conditions: str) -> Key:
    """`conditions` name the pass, such as "in eval mode"."""
    if kind is Kind.GRADIENT:
        return Key(layer, f"the gradient of {tensor} {conditions}", kind=kind)
    return Key(layer, f"{tensor} {conditions}", kind=kind)


# Training steps

_IN_A_STEP = {
    Kind.LOSS: "value",
    Kind.GRADIENT: "gradient",
    Kind.STATISTIC: "statistic",
    Kind.UPDATE: "update",
    Kind.RATE: "lr",
    Kind.AVERAGE: "average",
    Kind.LOSS_SCALE: "scale",
}


def step_key(kind: Kind, tensor: str, step: int) -> Key:
    return Key(tensor, _IN_A_STEP[kind], step, kind)


def state_key(parameter: str, slot: str, step: int) -> Key:
    return Key(parameter, slot, step, Kind.STATE, slot)


def loss_key(step: int) -> Key:
    return step_key(Kind.LOSS, "loss", step)


def loss_scale_key(step: int) -> Key:
    return step_key(Kind.LOSS_SCALE, "the loss scaler", step)
