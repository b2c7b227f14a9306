"""Flax NNX layers. `jaxgrad.nn.linen` has the same for Linen."""

from jaxgrad import _moved
from jaxgrad.nn import functional, init, linen, unit_scaled
from jaxgrad.nn._compression import GDN, LowerBound, NonNegative
from jaxgrad.nn._gradient import GradientReversal, ScaledGradient, Strength
from jaxgrad.nn._lookahead import lookahead
from jaxgrad.nn._recurrent import GRU, LSTM
from jaxgrad.nn._statistics import BatchNorm, FakeQuantize
from jaxgrad.nn._transposed import ConvTranspose
from jaxgrad.nn._unit_scaling import UnitScaledLinear
from jaxgrad.nn._unroll import unroll

__all__ = [
    "GDN",
    "GRU",
    "LSTM",
    "BatchNorm",
    "ConvTranspose",
    "FakeQuantize",
    "GradientReversal",
    "LowerBound",
    "NonNegative",
    "ScaledGradient",
    "Strength",
    "UnitScaledLinear",
    "functional",
    "init",
    "linen",
    "lookahead",
    "unit_scaled",
    "unroll",
]

_moved.publish_classes(__name__)
