"""The optimizers of `torch.optim` as optax transformations, with torch's arguments and torch's steps.

Each number may be a float, a traced scalar, an optax schedule, an array that broadcasts to the parameters, or
a tree of those that is a prefix of the parameters. All take two more arguments: `state_dtype`, the precision
of the state, and `foreach=True`, which packs small leaves for speed. In `update`, a None in the gradients or
a false entry of `active=` skips a parameter, as torch skips one whose `grad` is None.
"""

from jaxgrad import _moved
from jaxgrad.optim._adadelta import adadelta
from jaxgrad.optim._adafactor import adafactor
from jaxgrad.optim._adagrad import adagrad
from jaxgrad.optim._adam import adam, adamw, legacy_adam, sparse_adam
from jaxgrad.optim._adamax import adamax
from jaxgrad.optim._asgd import asgd
from jaxgrad.optim._averaging import averaged_params, ema, swa
from jaxgrad.optim._clipping import clip_grad_norm, clip_grad_value, grad_norm
from jaxgrad.optim._core import from_rule
from jaxgrad.optim._half_weights import kahan_sum, round_stochastically
from jaxgrad.optim._muon import muon
from jaxgrad.optim._nadam import nadam
from jaxgrad.optim._named import named_state, with_named_state
from jaxgrad.optim._radam import radam
from jaxgrad.optim._rate import current_lr
from jaxgrad.optim._rmsprop import rmsprop
from jaxgrad.optim._rprop import rprop
from jaxgrad.optim._rule import Counters, Leaf, Rule, Slot
from jaxgrad.optim._scaler import GradScalerState, grad_scaler, loss_scale, share_loss_scale
from jaxgrad.optim._sgd import sgd
from jaxgrad.optim._state import OptimizerState
from jaxgrad.optim._transformers_adafactor import transformers_adafactor

__all__ = [
    "Counters",
    "GradScalerState",
    "Leaf",
    "OptimizerState",
    "Rule",
    "Slot",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "averaged_params",
    "clip_grad_norm",
    "clip_grad_value",
    "current_lr",
    "ema",
    "from_rule",
    "grad_norm",
    "grad_scaler",
    "kahan_sum",
    "legacy_adam",
    "loss_scale",
    "muon",
    "nadam",
    "named_state",
    "radam",
    "rmsprop",
    "round_stochastically",
    "rprop",
    "sgd",
    "share_loss_scale",
    "sparse_adam",
    "swa",
    "transformers_adafactor",
    "with_named_state",
]

_moved.publish_classes(__name__)
