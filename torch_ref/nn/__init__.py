"""The PyTorch versions of `jaxgrad.nn`. Features are on dimension 1, as usual in torch."""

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

# A pickle names a class by its module, and the private ones may move.
for _name in __all__:
    if isinstance(_member := globals()[_name], type) and _member.__module__.startswith(__name__):
        _member.__module__ = __name__
