"""How far bfloat16 weights drift from torch's, which depends on where each side rounds."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from benchmarks.timing import print_table
from jaxgrad import optim

STEPS, OPTIONS = 300, {"lr": 1e-2, "weight_decay": 0.1}
OPTIMIZERS = {"AdamW": (optim.adamw, {}), "NAdam": (optim.nadam, {"decoupled_weight_decay": True})}


def in_jax(tx: optax.GradientTransformation, start: np.ndarray, grads: np.ndarray) -> np.ndarray:
    @jax.jit
    def step(p: jax.Array, state: optax.OptState, grad: jax.Array) -> tuple[jax.Array, optax.OptState]:
        update, state = tx.update(grad, state, p)
        return optax.apply_updates(p, update), state

    p = jnp.asarray(start, jnp.bfloat16)
    state = tx.init(p)
    for grad in grads:
        p, state = step(p, state, jnp.asarray(grad, jnp.bfloat16))
    return np.asarray(p, np.float32)


def in_torch(name: str, dtype: torch.dtype, start: np.ndarray, grads: np.ndarray, **mode: bool) -> np.ndarray:
    p = torch.tensor(start).bfloat16().to(dtype).requires_grad_()
    optimizer = getattr(torch.optim, name)([p], **OPTIONS, **OPTIMIZERS[name][1], **mode)
    for grad in grads:
        p.grad = torch.tensor(grad).bfloat16().to(dtype)
        optimizer.step()
    return p.detach().float().numpy()


def main() -> None:
    numbers = np.random.default_rng(0).standard_normal((STEPS + 1, 4096), np.float32)
    start, grads, rows = numbers[0], numbers[1:], []
    for name, (factory, options) in OPTIMIZERS.items():
        ours = in_jax(factory(**OPTIONS, **options), start, grads)
        sides = {"jaxgrad": ours, "torch": in_torch(name, torch.bfloat16, start, grads)}
        if name == "AdamW":
            sides["torch, fused"] = in_torch(name, torch.bfloat16, start, grads, fused=True)
        sides["torch, float32"] = in_torch(name, torch.float32, start, grads)
        for side, p in sides.items():
            distance = "" if p is ours else f"{np.linalg.norm(ours - p) / np.linalg.norm(p):.1%}"
            rows.append([name, side, f"{np.sqrt(np.mean(p * p)):.3f}", distance])
    header = ["Optimizer", "Step", "RMS of the weights", "jaxgrad's distance from them"]
    print_table(f"bfloat16 weights after {STEPS} steps", header, rows)


if __name__ == "__main__":
    main()
