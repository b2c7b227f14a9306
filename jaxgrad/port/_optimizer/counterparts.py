"""Which function makes a torch optimizer's counterpart, and which of a group's options it gets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import optax

from jaxgrad import optim
from jaxgrad._bridge.tensors import require

if TYPE_CHECKING:
    import torch

Factory = Callable[..., optax.GradientTransformationExtraArgs]
_REGISTERED: dict[type, Factory] = {}
# Options that choose a kernel, or that torch's schedulers keep their own numbers in.
NO_EFFECT = frozenset(
    ["params", "param_names", "foreach", "fused", "capturable", "differentiable"]
) | frozenset(["initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"])


def register_optimizer(torch_class: type[torch.optim.Optimizer], factory: Factory) -> None:
    """Let `resume`, `hand_back`, `from_torch` and `to_torch` carry an optimizer from outside `torch.optim`.

    Nothing here verifies that the two take the same steps. `parity.check_optimizer` does.

    Args:
        torch_class: The optimizer. Subclasses that keep its `step` count too.
        factory: Takes the options of a parameter group as keywords, and returns the result of
            `optim.from_rule`. The rule's slots and scalars have the keys of torch's state.

    Returns:
        Nothing. The registration holds for the rest of the process, and replaces an earlier one.

    Raises:
        TypeError: If `torch_class` is no torch optimizer, or `factory` is not callable.
    """
    if not (isinstance(torch_class, type) and issubclass(torch_class, require().optim.Optimizer)):
        raise TypeError(f"torch_class must be a subclass of torch.optim.Optimizer, got {torch_class!r}")
    if not callable(factory):
        raise TypeError(f"factory must be a function, got {type(factory).__name__}")
    _REGISTERED[torch_class] = factory


def _namesake(cls: type) -> Factory | None:
    if (cls.__module__, cls.__name__) == ("transformers.optimization", "Adafactor"):
        return optim.transformers_adafactor
    if cls is not getattr(require().optim, cls.__name__, None):
        return None
    by_letters = {name.replace("_", ""): name for name in optim.__all__}
    return getattr(optim, by_letters.get(cls.__name__.lower(), ""), None)


def _known_class(optimizer: torch.optim.Optimizer) -> tuple[type, Factory]:
    """Return the class that has a counterpart, and that. A subclass counts if it has not changed `step`."""
    # Schedulers wrap the bound method, and torch's hooks the function inside it.
    method = inspect.unwrap(optimizer.step)
    own_step = inspect.unwrap(getattr(method, "__func__", method))
    for cls in type(optimizer).__mro__:
        if factory := _REGISTERED.get(cls) or _namesake(cls):
            if own_step is inspect.unwrap(inspect.getattr_static(cls, "step")):
                return cls, factory
            break
    raise NotImplementedError(
        f"{type(optimizer).__name__} has no counterpart in jaxgrad.optim, which has all of torch.optim but "
        "LBFGS, or its step() was replaced. Write its optim.Rule, and call port.register_optimizer"
    )


def plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.item() if hasattr(value, "item") else value


class Counterpart:
    """The factory for one torch optimizer, and the arguments that it gets.

    Attributes:
        torch_options: The keys of a group that torch's `step` may read.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        known_class, self.factory = _known_class(optimizer)
        self.torch_options = set(optimizer.defaults)
        if type(optimizer) is not known_class:
            # A subclass has the same `step`, which cannot read the options that the subclass has added.
            self.torch_options &= inspect.signature(known_class).parameters.keys()
        self._kind = type(optimizer).__name__
        arguments = inspect.signature(self.factory).parameters
        # torch has no `transposed`: such a rule gets torch's layout.
        self._names = arguments.keys() - {"transposed"}
        if any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
            self._names |= optimizer.defaults.keys() | {"foreach", "state_dtype", "axis_name"}

    def takes(self, option: str) -> bool:
        return option in self._names

    def options(self, group: Mapping[str, Any], **jax_options: Any) -> dict[str, Any]:
        jax_options = {name: value for name, value in jax_options.items() if value is not None}
        if unknown := jax_options.keys() - self._names:
            raise TypeError(f"the factory that is registered for {self._kind} takes no {min(unknown)}=")
        if group.get("relative_step"):  # `AdafactorSchedule` writes the rate there only to report it.
            jax_options["lr"] = None
        if group.get("fused") and self.takes("fused"):  # It decides where half precision is rounded.
            jax_options["fused"] = True
        from_torch = {name: plain(group[name]) for name in (group.keys() & self._names) - NO_EFFECT}
        return from_torch | jax_options

    def rule(self, group: Mapping[str, Any]) -> optim.Rule[Any]:
        rule = getattr(self.factory(**self.options(group)), "rule", None)
        if not isinstance(rule, optim.Rule):
            raise TypeError(f"the factory for {self._kind} must return the result of optim.from_rule")
        return rule
