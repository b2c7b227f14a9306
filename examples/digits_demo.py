"""Train one network twice, in Flax with jaxgrad and in PyTorch with torch_ref, and compare every step.

The network reads scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI repository). It has a quantized
code with a learned step size that is bounded from below, and an adversary behind a gradient reversal that
tries to tell from the code whether an image was dimmed. Exits with 1 if the two runs are out of tolerance.
"""

import argparse
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from sklearn.datasets import load_digits

import jaxgrad
import torch_ref

# Float64, because in float32 one rounding can flip a quantization level, after which any two runs part ways.
jax.config.update("jax_enable_x64", True)
torch.set_default_dtype(torch.float64)

TOLERANCE = 1e-9  # Float64 rounding, amplified by some hundred steps of training.
ADAMW: dict[str, Any] = {"lr": 3e-3, "weight_decay": 0.05, "amsgrad": True}
LAYERS = {"hidden": (64, 64), "code": (64, 16), "digit": (16, 10), "adversary": (16, 2)}
SMALLEST_STEP, REVERSAL = 0.5, 0.1


class FlaxNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.layers = nnx.Dict(
            {k: nnx.Linear(*n, param_dtype=jnp.float64, rngs=rngs) for k, n in LAYERS.items()}
        )
        self.step_size = nnx.Param(jnp.linspace(0.3, 0.9, 16))

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        step = jaxgrad.lower_bound(self.step_size[...], SMALLEST_STEP)
        code = jaxgrad.quantize(self.layers["code"](jnp.tanh(self.layers["hidden"](x))) / step) * step
        return self.layers["digit"](code), self.layers["adversary"](jaxgrad.reverse_gradient(code, REVERSAL))


class TorchNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleDict({k: torch.nn.Linear(*n) for k, n in LAYERS.items()})
        self.step_size = torch.nn.Parameter(torch.empty(16))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        step = torch_ref.lower_bound(self.step_size, SMALLEST_STEP)
        code = torch_ref.quantize(self.layers["code"](torch.tanh(self.layers["hidden"](x))) / step) * step
        return self.layers["digit"](code), self.layers["adversary"](
            torch_ref.reverse_gradient(code, REVERSAL)
        )


def as_torch(tree: nnx.State) -> dict[str, torch.Tensor]:
    """A tree like the Flax parameters, under torch's names and in its layout."""
    flat = {".".join(path).replace("kernel", "weight"): v[...] for path, v in nnx.to_flat_state(tree)}
    return {name: torch.tensor(np.array(value).T) for name, value in flat.items()}


def largest_difference(tree: nnx.State, tensors: dict[str, torch.Tensor]) -> float:
    return torch.stack([(v - tensors[name]).abs().max() for name, v in as_torch(tree).items()]).max().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs

    rng = np.random.default_rng(0)
    images, digits = load_digits(return_X_y=True)
    dimmed = rng.integers(0, 2, len(images))
    images = images / 16 * np.where(dimmed, 0.6, 1.0)[:, None]
    train, test = np.split(rng.permutation(len(images)), [1408])

    graph, params = nnx.split(FlaxNet(nnx.Rngs(0)))
    tx = jaxgrad.optim.adamw(**ADAMW)
    state = tx.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def flax_step(params: Any, state: Any, x: jax.Array, *targets: jax.Array) -> tuple[Any, ...]:
        def loss_fn(params: Any) -> jax.Array:
            pairs = zip(nnx.merge(graph, params)(x), targets, strict=True)
            return sum(optax.softmax_cross_entropy_with_integer_labels(*pair).mean() for pair in pairs)

        loss, grads = jax.value_and_grad(loss_fn)(params)
        preview, state = jaxgrad.lookahead(tx).update(grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, preview

    twin = TorchNet()
    twin.load_state_dict(as_torch(params))
    optimizer = torch.optim.AdamW(twin.parameters(), **ADAMW)

    def torch_step(x: torch.Tensor, *targets: torch.Tensor) -> tuple[float, dict[str, torch.Tensor]]:
        optimizer.zero_grad()
        loss = sum(torch.nn.functional.cross_entropy(*pair) for pair in zip(twin(x), targets, strict=True))
        loss.backward()
        preview = torch_ref.calc_delta_theta(optimizer, use_sgd_change=False)
        optimizer.step()
        return loss.item(), dict(zip(dict(twin.named_parameters()), preview, strict=True))

    worst = np.zeros(3)
    print(f"{'epoch':>5} {'Flax loss':>16} {'PyTorch loss':>16}")
    for epoch in range(1, epochs + 1):
        for rows in rng.permutation(train).reshape(-1, 64):
            batch = images[rows], digits[rows], dimmed[rows]
            params, state, loss, preview = flax_step(params, state, *batch)
            twin_loss, twin_preview = torch_step(*map(torch.tensor, batch))
            apart = largest_difference(params, twin.state_dict()), largest_difference(preview, twin_preview)
            worst = np.maximum(worst, [abs(float(loss) - twin_loss), *apart])
        print(f"{epoch:5} {loss:16.12f} {twin_loss:16.12f}", flush=True)

    logits = {
        "Flax": nnx.merge(graph, params)(images[test])[0],
        "PyTorch": twin(torch.tensor(images[test]))[0].detach(),
    }
    print()
    for name, values in logits.items():
        accuracy = np.mean(np.asarray(values).argmax(1) == digits[test])
        print(f"{name} accuracy on {len(test)} held-out digits: {accuracy:.2%}")
    for name, difference in zip(("loss", "parameters", "previews"), worst, strict=True):
        print(f"largest difference in {name}: {difference:.1e}")
    ok = bool(np.all(worst <= TOLERANCE))
    print(f"{'OK: within' if ok else 'FAILED: out of'} the tolerance of {TOLERANCE:.0e}")
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
