"""What the backward passes of a watched loop show: its losses and its gradients' norms. It imports torch."""

import functools

import torch
from torch.utils.hooks import RemovableHandle

from jaxgrad.parity._io.fields import Seen
from jaxgrad.parity._loop.clipping import ClippingWatcher, norm_of
from jaxgrad.parity._loop.copies import Copier
from jaxgrad.parity._loop.phases import Phases, State


class BackwardWatcher:
    """Writes into the phase that is under way. Between phases it ignores what it is told."""

    def __init__(self, model: torch.nn.Module, phases: Phases, copier: Copier) -> None:
        self.model = model
        self.phases = phases
        self.copier = copier
        self.clipping = ClippingWatcher(copier)
        self._hooks: list[RemovableHandle] = []
        self._has_gradients = False
        """Whether a backward pass of this phase has reached a weight."""
        self._losses: list[Seen] = []
        """Those of the backward pass which has begun. They count once it reaches a weight of the model."""

    def attach(self) -> None:
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                hook = functools.partial(self._on_gradient, name)
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def end_phase(self) -> None:
        self._has_gradients = False

    def on_loss(self, loss: torch.Tensor, is_further: bool) -> None:
        """`is_further` says that the same backward pass starts from the previous one too."""
        if self.phases.state is not State.IN_PHASE:
            return
        if not is_further:
            self._losses = []
        self._losses.append(self.copier.seen(loss))

    def _on_gradient(self, name: str, param: torch.Tensor) -> None:
        if self.phases.state is State.DONE or param.grad is None:
            return
        self.clipping.on_gradient(name, param)
        if self.phases.state is not State.IN_PHASE:
            return
        phase = self.phases.current
        self._has_gradients = True
        phase.losses += self._losses
        self._losses = []
        with self.copier.aside():
            phase.norms[name] = norm_of(param.grad)

    def keep_gradients(self) -> None:
        """Keep those of all trained weights as they are now."""
        gradients = {}
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if weight.requires_grad:
                with self.copier.aside():
                    grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                gradients[name] = self.copier.seen(grad)
        self.phases.current.gradients = gradients

    def are_gradients_thrown_away(self) -> bool:
        """Return whether the loop has dropped its gradients, as a loss scaler does after an overflow."""
        if not self._has_gradients:
            return False
        grads = [param.grad for param in self.model.parameters() if param.grad is not None]
        return not any(grad.to_dense().any() for grad in grads)
