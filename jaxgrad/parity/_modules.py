"""The parts of a torch model, and which of its modules is running. This module imports torch."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle


class ModuleCall(NamedTuple):
    """One call of a module, which has this name in the model."""

    name: str
    module: torch.nn.Module
    args: tuple[object, ...]
    kwargs: dict[str, object]


def with_names(tensors: Mapping[str, torch.Tensor]) -> Iterable[tuple[torch.Tensor, list[str]]]:
    """Return each tensor once, with all its names. A tied one has several."""
    by_id: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in tensors.items():
        by_id.setdefault(id(tensor), (tensor, []))[1].append(name)
    return by_id.values()


def hookable_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the model's modules by their names, but for TorchScript's, which take no hooks."""
    modules = {}
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            modules[name] = module
    return modules


class ModuleTracker:
    """Keeps the stack of the modules that are running, from `attach` until `detach`.

    Args:
        on_enter: Is called before a module goes onto the stack.
        on_leave: Is called with its name after it has come off.
    """

    def __init__(
        self,
        on_enter: Callable[[ModuleCall], None] | None = None,
        on_leave: Callable[[str], None] | None = None,
    ) -> None:
        self.on_enter = on_enter
        self.on_leave = on_leave
        self._stack: list[str] = []
        self._names: dict[int, str] = {}
        self._handles: list[RemovableHandle] = []

    @property
    def current(self) -> str:
        """The name of the innermost module that is running. It is empty for the model, and outside it."""
        return self._stack[-1] if self._stack else ""

    @property
    def is_inside(self) -> bool:
        """Whether any module is running."""
        return bool(self._stack)

    def attach(self, modules: Mapping[str, torch.nn.Module], *, includes_hooks: bool) -> None:
        """Follow these modules. `includes_hooks` counts the user's own hooks as a part of their module."""
        for name, module in modules.items():
            self._names[id(module)] = name
            self._handles.append(
                module.register_forward_pre_hook(self.enter, with_kwargs=True, prepend=includes_hooks)
            )
            self._handles.append(
                module.register_forward_hook(self.leave, always_call=True, prepend=not includes_hooks)
            )

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def enter(self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if (
            torch.compiler.is_compiling()
        ):  # Traced code, such as a branch of `torch.cond`, may change nothing.
            return
        name = self._names.get(id(module), "")
        if self.on_enter is not None:
            self.on_enter(ModuleCall(name, module, args, kwargs))
        self._stack.append(name)

    def leave(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        name = self._stack.pop() if self._stack else ""
        if self.on_leave is not None:
            self.on_leave(name)

    def __deepcopy__(self, memo: dict[int, object]) -> "ModuleTracker":
        """A copy of a module takes its hooks along. It is no part of the model, so they lead nowhere."""
        return ModuleTracker()
