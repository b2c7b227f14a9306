"""The schedulers of `torch.optim.lr_scheduler` as optax schedules: the base rate, then torch's arguments."""

from jaxgrad import _moved
from jaxgrad.schedules._combine import chained_scheduler, per_epoch, sequential_lr
from jaxgrad.schedules._core import Schedule
from jaxgrad.schedules._cosine import cosine_annealing_lr, cosine_annealing_warm_restarts
from jaxgrad.schedules._custom import dann_ramp, lambda_lr, multiplicative_lr
from jaxgrad.schedules._cyclic import cyclic_lr, one_cycle_lr
from jaxgrad.schedules._decay import (
    constant_lr,
    exponential_lr,
    linear_lr,
    multi_step_lr,
    polynomial_lr,
    step_lr,
)
from jaxgrad.schedules._plateau import PlateauState, reduce_lr_on_plateau
from jaxgrad.schedules._swa import swa_lr

__all__ = [
    "PlateauState",
    "Schedule",
    "chained_scheduler",
    "constant_lr",
    "cosine_annealing_lr",
    "cosine_annealing_warm_restarts",
    "cyclic_lr",
    "dann_ramp",
    "exponential_lr",
    "lambda_lr",
    "linear_lr",
    "multi_step_lr",
    "multiplicative_lr",
    "one_cycle_lr",
    "per_epoch",
    "polynomial_lr",
    "reduce_lr_on_plateau",
    "sequential_lr",
    "step_lr",
    "swa_lr",
]

_moved.publish_classes(__name__)
