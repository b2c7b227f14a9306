"""Observing any torch training loop through hooks, which change none of its numbers. This module imports
torch.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from jaxgrad._bridge.tensors import named_tensors, numpy_dtype, to_numpy
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._loop.run import Run


def _plain(value: Any) -> Any:
    """Tensors as arrays of their own, containers as plain ones, and None for what is neither, such as a
    cache.
    """
    if torch.is_tensor(value):
        return np.array(to_numpy(value))
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value if isinstance(value, int | float | str | np.ndarray) else None


@dataclasses.dataclass
class _Observer:
    model: torch.nn.Module
    run: Run
    limit: int
    current: WatchedStep | None = None
    """The step whose forward passes have begun."""
    had_backward: bool = False
    changes_later: bool = False
    """Whether the loop changes the weights between `optimizer.step()` and the next forward pass."""
    is_done: bool = False

    def _weights(self) -> dict[str, np.ndarray]:
        """A tensor that has not changed since the last step shares its array with that."""
        latest = self.run.steps[-1]["after"] if self.run.steps else {}
        found = {}
        seen = dict[int, np.ndarray]()
        for name, tensor in named_tensors(self.model).items():
            if id(tensor) not in seen:
                now = to_numpy(tensor)
                is_same = name in latest and latest[name].tobytes() == now.tobytes()
                seen[id(tensor)] = latest[name] if is_same else np.array(now)
            found[name] = seen[id(tensor)]
        return found

    def catch_up(self) -> dict[str, np.ndarray]:
        """What the loop did to the parameters after its step, such as clamping them, belongs to that step."""
        weights = self._weights()
        if self.run.steps:
            after = self.run.steps[-1]["after"]
            for name, _ in self.model.named_parameters(remove_duplicate=False):
                self.changes_later |= after[name] is not weights[name]
                after[name] = weights[name]
        return weights

    def _finish(self, skipped: bool) -> None:
        assert self.current is not None
        self.current["skipped"] = skipped
        self.current["after"] = self._weights()
        self.run.steps.append(self.current)
        self.current = None
        self.had_backward = False

    def on_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if self.is_done or not torch.is_grad_enabled():  # Evaluation is no part of a step.
            return
        if self.had_backward and not any(
            p.grad is not None and p.grad.to_dense().any() for p in self.model.parameters()
        ):
            self._finish(
                skipped=True
            )  # The gradients were thrown away, as a loss scaler does after an overflow.
        if self.current is None:
            before = self.catch_up()
            if len(self.run.steps) == self.limit:
                self.is_done = True
                return
            self.current = WatchedStep(
                calls=[],
                before=before,
                after={},
                grads={},
                state={},
                groups={},
                norms={},
                skipped=False,
                is_random=False,
                autocast=None,
            )
        device = next((p.device.type for p in module.parameters()), "cpu")
        if torch.is_autocast_enabled(device):
            self.current["autocast"] = numpy_dtype(torch.get_autocast_dtype(device)).name
        if module is self.model:
            self.current["calls"].append(_plain((args, kwargs)))

    def on_gradient(self, name: str, param: torch.Tensor) -> None:
        if self.current is not None and param.grad is not None:
            self.had_backward = True
            self.current["norms"][name] = float(
                param.grad.detach().to_dense().norm(dtype=torch.float32 if param.element_size() < 4 else None)
            )

    def on_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
        own = {n: p for n, p in self.model.named_parameters(remove_duplicate=False) if id(p) in groups}
        if self.is_done or not own or (self.current is None and not self.run.steps):
            return
        if self.current is None:  # A second optimizer of the same step.
            self.current = self.run.steps.pop()
        for name, param in own.items():
            options = {
                key: x for key, x in groups[id(param)].items() if key in ("lr", "betas", "weight_decay")
            }
            self.current["groups"][name] = _plain(options)
            self.current["state"][name] = {
                k: _plain(x)
                for k, x in optimizer.state.get(param, {}).items()
                if torch.is_tensor(x) and x.shape == param.shape and k != "step"
            }
            if param.grad is not None:
                self.current["grads"][name] = _plain(param.grad)
        # A fused optimizer is called even after an overflow, and told so.
        self._finish(skipped=bool(getattr(optimizer, "found_inf", False)))


def _random_state(module: torch.nn.Module) -> torch.Tensor:
    device = next((p.device for p in module.parameters()), torch.device("cpu"))
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextlib.contextmanager
def observing(model: torch.nn.Module, run: Run, steps: int) -> Iterator[None]:
    observer = _Observer(model, run, steps)
    states = []

    def enter(module: torch.nn.Module, args: Any) -> None:
        states.append(_random_state(module))

    def leave(module: torch.nn.Module, args: Any, output: Any) -> None:
        if not states.pop().equal(_random_state(module)) and observer.current is not None:
            observer.current["is_random"] |= torch.is_grad_enabled()

    with contextlib.ExitStack() as stack:
        stack.enter_context(register_optimizer_step_post_hook(observer.on_step))
        # The children too: a Lightning module's training_step may never call the module itself.
        for module in (
            model,
            *(m for m in model.modules() if m is not model and not isinstance(m, torch.jit.ScriptModule)),
        ):
            stack.enter_context(
                module.register_forward_pre_hook(observer.on_forward, with_kwargs=True, prepend=True)
            )
        for module in (model, *model.children()):
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        for name, param in model.named_parameters():
            if param.requires_grad:
                hook = lambda param, name=name: observer.on_gradient(name, param)  # noqa: E731
                stack.enter_context(param.register_post_accumulate_grad_hook(hook))
        yield
    if not observer.is_done and observer.current is None and observer.changes_later:
        observer.catch_up()
