"""The two sides of a training run, as `check_training` drives them."""

import copy
import warnings
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxgrad._bridge.models import Path, keys
from jaxgrad._bridge.tensors import named_tensors, require
from jaxgrad.parity import _noise
from jaxgrad.parity._arrays import as_numpy, for_jax
from jaxgrad.parity._flax_run import FlaxRun
from jaxgrad.parity._torch_run import Trial, turn_off_dropout, variant
from jaxgrad.port import Mapping

Results = dict[tuple[str, str], np.ndarray]
Values = dict[Path, Any]


class TorchSide:
    """A copy of the torch side of the run."""

    def __init__(
        self, mapping: Mapping, optimizer: Any, scheduler: Any, loss_fn: Any, before_step: Any
    ) -> None:
        self.model, self.optimizer, self.scheduler = copy.deepcopy(
            (mapping.torch_model, optimizer, scheduler)
        )
        self.links, self.loss_fn, self.before_step = mapping.links, loss_fn, before_step
        turn_off_dropout(self.model)

    def weights(self) -> dict[str, np.ndarray]:
        tensors = named_tensors(self.model)
        return {link.name: as_numpy(tensors[link.name]) for link in self.links}

    def backward(self, model: Any, batch: Any) -> Results:
        """The loss, the buffers after the forward pass and the gradients that exist, as they arise."""
        model.zero_grad()
        with require().enable_grad():
            loss = self.loss_fn(model, batch)
            loss.backward()
        tensors, parameters = named_tensors(model), dict(model.named_parameters(remove_duplicate=False))
        results = {("loss", "value"): as_numpy(loss)}
        results |= {
            (k.name, "statistic"): as_numpy(tensors[k.name]) for k in self.links if k.name not in parameters
        }
        with_grad = [k.name for k in reversed(self.links) if tensors[k.name].grad is not None]
        return results | {(name, "gradient"): as_numpy(tensors[name].grad) for name in with_grad}

    def rerun(self, model: Any, batch: Any, trial: Trial = None, strength: float = 1) -> Results:
        return self.backward(*variant(model, batch, trial, strength))

    def is_random(self, batch: Any) -> bool:
        def forward_only(results: Results) -> Results:
            return {key: value for key, value in results.items() if key[1] != "gradient"}

        return _noise.repeatable(lambda: self.rerun(self.model, batch), forward_only) is None

    def step(self) -> None:
        if self.before_step is not None:
            self.before_step(self.model)
        self.optimizer.step()
        if self.scheduler is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # A copy does not notice its optimizer's steps.
                self.scheduler.step()


class FlaxSide:
    """The Flax side of the run, as pure functions of its leaves."""

    def __init__(self, mapping: Mapping, optimizer: Any, loss_fn: Any, active: Any) -> None:
        is_nnx = isinstance(optimizer, nnx.Optimizer)
        if not is_nnx and not (type(optimizer) in (tuple, list) and len(optimizer) == 2):
            raise TypeError(
                f"optimizer must be an nnx.Optimizer or (tx, state), got {type(optimizer).__name__}"
            )
        tx, self.initial_state = (optimizer.tx, nnx.as_pure(optimizer.opt_state)) if is_nnx else optimizer
        self.mapping, self.run, self.active = mapping, FlaxRun(mapping, loss_fn), active
        like = nnx.as_pure(nnx.state(mapping.flax_model, optimizer.wrt)) if is_nnx else mapping.flax.params()
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(like)
        self.paths = [
            keys(path) if isinstance(mapping.flax.model, nnx.Module) else ("params", *keys(path))
            for path, _ in pairs
        ]
        update = optax.with_extra_args_support(tx).update

        @jax.jit
        def apply(params: Any, grads: Any, state: Any, extra: Any) -> tuple[Any, Any]:
            updates, state = update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

        self._apply = apply

    def backward(self, values: Values, batch: Any) -> tuple[Any, Values, Values]:
        def loss_fn(params: Values) -> tuple[Any, Values]:
            loss, after = self.run(values | params, (for_jax(batch),))
            return loss, {path: after[path] for path in values if path not in params}

        (loss, rest), grads = jax.value_and_grad(loss_fn, has_aux=True)(
            {path: values[path] for path in self.paths}
        )
        return loss, values | rest, grads

    def step(self, values: Values, grads: Values, state: Any, batch: Any) -> tuple[Values, Any]:
        extra = {} if self.active is None else {"active": self.mapping.active(self.active(batch))}
        params, state = self._apply(
            *(self.treedef.unflatten(v[p] for p in self.paths) for v in (values, grads)), state, extra
        )
        return values | dict(zip(self.paths, jax.tree.leaves(params), strict=True)), state

    def from_torch(self, arrays: dict[str, np.ndarray], like: Values) -> Values:
        links = (link for link in self.mapping.links if link.name in arrays)
        pairs = (
            pair for link in links for pair in zip(link.paths, link.to_flax(arrays[link.name]), strict=True)
        )
        return like | {path: jax.numpy.asarray(x, like[path].dtype) for path, x in pairs if path in like}
