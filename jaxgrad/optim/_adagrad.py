"""Adagrad (Duchi et al. 2011)."""

from jax import Array
from jax.typing import DTypeLike

from jaxgrad._numerics import guarded_sqrt
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Scalar, checked_all, is_zero
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values


def _prepare(h: Numbers) -> Values:
    return {"rate": h.lr if is_zero(h.lr_decay) else h.lr / (1 + (h.step - 1) * h.lr_decay)}


def _step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
    total = leaf.stored(leaf.state["sum"] + leaf.grad * leaf.grad)
    return -h.rate * leaf.grad / (guarded_sqrt(total) + h.eps), {"sum": total}


_RULE = Rule(
    "adagrad", _step, {"sum": Slot(lambda h: h.initial_accumulator_value)}, prepare=_prepare, sparse="stored"
)


def adagrad(
    lr: Scalar = 1e-2,
    lr_decay: Scalar = 0,
    weight_decay: Scalar = 0,
    initial_accumulator_value: Scalar = 0,
    eps: Scalar = 1e-10,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Adagrad`. It takes `BCOO` gradients, if there is no weight decay.

    ```
    s += g**2
    p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
    ```

    Examples:
        >>> tx, p = optim.adagrad(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    hyper = checked_all(
        lr=lr,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
    )
    return build(_RULE, hyper, maximize=maximize, foreach=foreach, state_dtype=state_dtype)
