"""The PyTorch twins of `jaxgrad.nn`. Features are on dimension 1, as usual in torch."""

from torch_ref.nn._compression import GDN, LowerBound, NonNegative
from torch_ref.nn._gradient import GradientReversal, ScaledGradient, dann_ramp
from torch_ref.nn._statistics import FakeQuantize
from torch_ref.nn._unit_scaling import UnitScaledLinear

__all__ = [
    "GDN",
    "FakeQuantize",
    "GradientReversal",
    "LowerBound",
    "NonNegative",
    "ScaledGradient",
    "UnitScaledLinear",
    "dann_ramp",
]
