"""A linear layer with unit scaling."""

from __future__ import annotations

from torch import Tensor, nn

from torch_ref import ops


class UnitScaledLinear(nn.Linear):
    """A `Linear` whose weights, outputs and gradients all start near unit variance.

    Args:
        in_features: The number of input features.
        out_features: The number of output features.
        bias: Whether the layer has biases.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        constraint: str | None = "to_output_scale",
    ) -> None:
        super().__init__(in_features, out_features, bias)
        forward, backward = in_features**-0.5, out_features**-0.5
        choices = {
            "to_output_scale": (forward,) * 2,
            "to_grad_input_scale": (backward,) * 2,
            "gmean": ((forward * backward) ** 0.5,) * 2,
            "hmean": (2 / (1 / forward + 1 / backward),) * 2,
            "amean": ((forward + backward) / 2,) * 2,
            None: (forward, backward),
        }
        if constraint not in choices:
            raise ValueError(f"constraint must be one of {list(choices)}, got {constraint!r}")
        self.output_scale, self.input_grad_scale = choices[constraint]

    def reset_parameters(self) -> None:
        """Draw the weights from a standard normal distribution, and set the bias to zero, in place."""
        nn.init.normal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to the last axis of `input`.

        Returns:
            The scaled product, shaped like `input` with the output features last. The parameters' gradients
                are divided by the root of the number of rows.
        """
        per_row = max(input.numel() // self.in_features, 1) ** -0.5
        bias = None if self.bias is None else ops.scale_bwd(self.bias, per_row)
        y = nn.functional.linear(
            ops.scale_bwd(input, self.input_grad_scale), ops.scale_bwd(self.weight, per_row), bias
        )
        return ops.scale_fwd(y, self.output_scale)
