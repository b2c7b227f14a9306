"""Layers that keep statistics of their input. The counterpart of `jaxgrad.nn.BatchNorm` is torch's own."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torch_ref import ops
from torch_ref.ops._core import wide


class FakeQuantize(nn.Module):
    """Learned step size quantization, with a step set from the first batch. See `jaxgrad.nn.FakeQuantize`.

    Args:
        quant_min: The lowest level.
        quant_max: The highest level.
        num_channels: The number of channels, each with a step of its own. None is one step for all.
        axis: The axis of the channels.
    """

    initial_step: Tensor

    def __init__(
        self, quant_min: int = -128, quant_max: int = 127, *, num_channels: int | None = None, axis: int = 1
    ) -> None:
        super().__init__()
        if quant_min > 0 or quant_max <= 0:
            raise ValueError(f"the levels need quant_min <= 0 < quant_max, got {quant_min} and {quant_max}")
        self.quant_min, self.quant_max = quant_min, quant_max
        self.axis = None if num_channels is None else axis
        self.step_change = nn.Parameter(torch.zeros(() if num_channels is None else num_channels))
        self.register_buffer("initial_step", torch.full_like(self.step_change, -0.0))

    @property
    def step(self) -> Tensor:
        """The step size.

        Returns:
            A scalar, or one number for each channel, in float32 or wider. It is 0 until a batch has set it.
        """
        return self._step_from(self.initial_step)

    def _step_from(self, initial: Tensor) -> Tensor:
        """The sign of `initial` tells the stored formats apart. In the first, the change is added."""
        change = self.step_change.detach()
        size = wide(initial).abs()
        growth = (wide(change) / size.clamp(min=0.1)).clamp(-30, 30).exp()
        step = torch.where(initial.signbit(), size * growth, wide(initial + change))
        return ops.straight_through(step, self.step_change)

    def _in_present_format(self, initial: Tensor, guess: Tensor) -> Tensor:
        """Migrate the small and the untrained step sizes of the first format. Collapsed ones get `guess`."""
        change = self.step_change.detach()
        total = wide(initial + change)
        size = torch.where(total > 0, total, guess) / (10 * wide(change)).exp()
        possible = (change == 0) | ((size <= 0.1) & (change.abs() <= 3))
        return torch.where(possible & ~initial.signbit(), -size, initial)

    def forward(self, x: Tensor) -> Tensor:
        """Quantize `x`. In training, this also sets a step size that is not set yet.

        Returns:
            Multiples of the step size, shaped like `x`. `x` gets the gradient that arrives where it is within
                the levels, and 0 elsewhere. `step_change` gets the step size's gradient, divided by the root
                of `quant_max` times the number of elements that share the step size.
        """
        rows = (
            x.detach().flatten()
            if self.axis is None
            else x.detach().movedim(self.axis, 0).reshape(x.shape[self.axis], -1)
        )
        guess = rows.abs().mean(-1).nan_to_num(0, 0) * 2 / self.quant_max**0.5
        unset = self.initial_step == 0
        initial = torch.where(
            unset, guess.to(self.initial_step).copysign(self.initial_step), self.initial_step
        )
        if self.training:
            self.initial_step.copy_(self._in_present_format(initial, guess))
        return ops.fake_quantize(
            x,
            ops.lower_bound(self._step_from(initial), 1e-12),
            0,
            self.quant_min,
            self.quant_max,
            axis=self.axis,
            learnable=True,
            grad_factor=1 / (max(rows.shape[-1], 1) * self.quant_max) ** 0.5,
        )
