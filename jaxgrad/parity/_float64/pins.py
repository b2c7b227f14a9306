"""Pinning the random draws of torch code. This module imports torch."""

from typing import Any

import torch

from jaxgrad._bridge.torch_internals import named_arguments, written_names
from jaxgrad.parity._float64.draws import PINNED, Distribution, Draw
from jaxgrad.parity._float64.operators import Operator, OperatorMode
from jaxgrad.parity._float64.settings import RandomState

_aten = torch.ops.aten

_KINDS: dict[Any, Distribution] = {
    _aten.bernoulli: "bernoulli",
    _aten.bernoulli_: "bernoulli",
    _aten.rand: "uniform",
    _aten.rand_like: "uniform",
    _aten.randn: "normal",
    _aten.randn_like: "normal",
}


def _distribution(func: Any, args: Any) -> Distribution | None:
    has_default_range = len(args) == 1
    if func.overloadpacket is _aten.uniform_ and has_default_range:
        return "uniform"
    if func.overloadpacket is _aten.normal_ and has_default_range:
        return "normal"
    return _KINDS.get(func.overloadpacket)


def _result_of(func: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """The tensor that the draw would fill."""
    if written_names(func):
        return args[0]
    options = {key: kwargs[key] for key in ("dtype", "device") if key in kwargs}
    if torch.is_tensor(args[0]):
        return torch.empty_like(args[0], **options)
    return torch.empty(args[0], **options)


def _probability(func: Any, args: Any, kwargs: Any) -> float | None:
    """Of a Bernoulli draw, unless it is a tensor."""
    if func is _aten.bernoulli.default:
        return None
    probability = named_arguments(func, args, kwargs).get("p", 0.5)
    return probability if isinstance(probability, float) else None


class Pins(OperatorMode):
    """While it is active, random draws are listed and get fixed values."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Draw] = []
        self.layers = [""]
        """The stack of modules that are running."""

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        func = operator.func
        if not operator.may_draw:
            return func(*args, **kwargs)
        if func.overloadpacket is _aten.native_dropout and args[2]:  # What dropout calls on a GPU.
            x, rate, _ = args
            self.draws.append(Draw("bernoulli", tuple(x.shape), 1 - rate, self.layers[-1]))
            return x / (1 - rate), torch.ones_like(x, dtype=torch.bool)
        kind = _distribution(func, args)
        if kind is None:
            # Attention may draw too, and does only if it has dropout.
            random_state = RandomState(kwargs.get("generator"))
            result = func(*args, **kwargs)
            if random_state.has_moved():
                self.draws.append(Draw("other", (), layer=self.layers[-1]))
            return result
        result = _result_of(func, args, kwargs)
        keep = _probability(func, args, kwargs) if kind == "bernoulli" else None
        self.draws.append(Draw(kind, tuple(result.shape), keep, self.layers[-1]))
        return result.fill_(PINNED[kind])
