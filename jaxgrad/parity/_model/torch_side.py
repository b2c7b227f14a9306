"""One pass of a torch model, in place. This module imports torch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
import torch

from jaxgrad._bridge.snapshots import ModelState
from jaxgrad._bridge.tensors import dtype_of, named_tensors
from jaxgrad.parity._float64.pins import Pins
from jaxgrad.parity._float64.reference import Lens, measure, not_differentiable
from jaxgrad.parity._float64.settings import differentiable_rnns, grad_mode, portable_kernels
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import folded, is_float, wide
from jaxgrad.parity._model.pairing import Pairing
from jaxgrad.parity._model.passes import Activation, Part, Pass, input_name
from jaxgrad.parity._model.taps import OUTPUT
from jaxgrad.parity._process import undone_by
from jaxgrad.parity._trees import float_leaves, named_leaves, random_like, with_leaves

Found = dict[Part | Activation, np.ndarray]


_WEIGHTS = "the weights"


def _is_float(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


class _Watcher:
    """Keeps what enters and leaves the layers, and the gradients there."""

    def __init__(self, lens: Lens, found: Found) -> None:
        self.lens = lens
        self.found = found
        self.calls: list[str] = []
        self.is_forward = True  # `torch.utils.checkpoint` calls the layers again in the backward pass.
        self._open: list[int] = []

    def _watched(self, key: Activation, x: torch.Tensor) -> torch.Tensor:
        def keep(grad: torch.Tensor | None) -> None:
            if grad is not None:
                self.found[key._replace(is_gradient=True)] = self.lens.read(grad)

        self.found[key] = self.lens.read(x)
        # The model goes on with a copy, so that this gradient is the layer's alone.
        x = x.clone()
        if x.requires_grad:
            x.register_hook(keep)
        return x

    def enter(self, name: str, module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if torch.compiler.is_compiling() or not self.is_forward:
            return args
        self._open.append(len(self.calls))
        self.calls.append(name)
        if getattr(module, "inplace", False):  # The caller may count on its own tensor being changed.
            return args
        copies: dict[int, torch.Tensor] = {}
        for i, x in enumerate(args):
            if _is_float(x) and id(x) not in copies:
                copies[id(x)] = self._watched(Activation(self._open[-1], i), x)
        return tuple(copies.get(id(x), x) for x in args)

    def leave(self, module: torch.nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or not self.is_forward:
            return output
        key = Activation(self._open.pop(), OUTPUT)
        if getattr(module, "inplace", False):
            return output
        if type(output) is tuple and output and _is_float(output[0]):
            return self._watched(key, output[0]), *output[1:]
        return self._watched(key, output) if _is_float(output) else output


@contextlib.contextmanager
def _hooks(model: torch.nn.Module, pins: Pins, watcher: _Watcher, watched: Collection[str]) -> Iterator[None]:
    def enter(name: str, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # A branch of `torch.cond` is traced, and may change nothing.
            pins.layers.append(name)

    def leave(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            pins.layers.pop()

    handles: list[torch.utils.hooks.RemovableHandle] = []

    def remove() -> None:
        for handle in handles:
            handle.remove()

    with undone_by(remove):
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            handles.append(module.register_forward_pre_hook(functools.partial(enter, name)))
            handles.append(module.register_forward_hook(leave))
            if name in watched:
                # Last before and first after, so that the user's own hooks belong to the gaps.
                handles.append(module.register_forward_pre_hook(functools.partial(watcher.enter, name)))
                handles.append(module.register_forward_hook(watcher.leave, prepend=True))
        yield


@dataclasses.dataclass
class TorchPass:
    """`fn(model, *args, **kwargs)`. A `train` of None keeps the model's mode, and which tensors are frozen.

    It fills in what `given` lacks: the cotangents, which `rng` draws or else are 1, the draws and the calls.
    """

    model: torch.nn.Module
    pairing: Pairing
    fn: Callable[..., Any]
    given: Pass
    train: bool | None = None
    rng: np.random.Generator | None = None
    frozen: Collection[str] = ()
    """The inputs, by name, that get no gradient. `_WEIGHTS` stands for all the weights."""

    def run(self, lens: Lens, watched: Collection[str] = ()) -> Found:
        """The model keeps its gradients and its new statistics."""
        model = self.model
        given = self.given
        found = Found()
        pins = Pins()
        tensors = named_tensors(model)
        watcher = _Watcher(lens, found)
        device = next((x.device for x in tensors.values()), torch.device("cpu"))
        if self.train is not None:
            model.train(self.train)
        for tensor in model.parameters():
            tensor.grad = None
            if self.train is not None and _is_float(tensor):
                tensor.requires_grad_(_WEIGHTS not in self.frozen)
        for link in self.pairing.links:
            lens.weight(tensors[link.name])
        xs = {name: lens.tensor(x, device) for name, x in float_leaves(given.inputs, "").items()}
        for name, x in xs.items():
            x.requires_grad_(self.train is not None and input_name(name) not in self.frozen)
        copies = {name: x.clone() for name, x in xs.items()}  # The model may change them in place.
        args, kwargs = jax.tree.map(
            lambda x: lens.tensor(x, device) if isinstance(x, np.ndarray) else x,
            with_leaves(given.inputs, "", copies),
        )
        # A GPU's fused kernels draw their dropout inside, where it cannot be pinned.
        kernels = portable_kernels() if device.type != "cpu" and model.training else contextlib.nullcontext()
        with _hooks(model, pins, watcher, watched), pins.active(), kernels, differentiable_rnns():
            outputs = named_leaves(self.fn(model, *args, **kwargs), "output")
            watcher.is_forward = False
            if not lens.is_exact:
                given.draws = list(pins.draws)
                given.calls = watcher.calls
                given.left_out = [name for name, y in outputs.items() if not torch.is_tensor(y)]
            self._backward({name: y for name, y in outputs.items() if torch.is_tensor(y)}, lens, found)
        tensors = named_tensors(model)
        for link in self.pairing.links:
            if link.name not in self.pairing.parameters:
                found[Part("statistic", link.name)] = lens.read(tensors[link.name])
        wrt = {Part("input gradient", input_name(name)): x for name, x in xs.items()}
        wrt |= {Part("gradient", name): tensors[name] for name in reversed(self.pairing.parameters)}
        for part, x in wrt.items():
            if x.requires_grad and given.cotangents:
                grad = torch.zeros_like(x) if x.grad is None else x.grad
                found[part] = folded(lens.read(grad, copy=False))
        return found

    def _backward(self, outputs: dict[str, torch.Tensor], lens: Lens, found: Found) -> None:
        given = self.given
        for name, y in outputs.items():
            value = found[Part("output", name)] = given.masked(lens.read(y))
            if is_float(value) and name not in given.cotangents:
                drawn = random_like(value, self.rng) if self.rng else np.ones_like(value)
                given.cotangents[name] = given.masked(drawn)
        ys = {name: y for name, y in outputs.items() if y.requires_grad}
        if ys:
            # Not `autograd.grad`, which reentrant checkpointing refuses, and which skips hooks on the
            # weights.
            cotangents = [lens.tensor(given.cotangents[name], y.device) for name, y in ys.items()]
            torch.autograd.backward(list(ys.values()), cotangents)

    def _run_from(self, state: ModelState, watched: Collection[str], lens: Lens) -> Found:
        def restore() -> None:
            with lens.aside():
                state.restore()

        with undone_by(restore), grad_mode(True):
            return self.run(lens, watched)

    def leave_out_what_torch_refuses(self, state: ModelState) -> list[str]:
        """Freeze whatever torch cannot differentiate, and return that for the report."""

        def run(frozen: Collection[str]) -> None:
            self.frozen = frozen
            self._run_from(state, (), Lens())

        inputs = [input_name(name) for name in float_leaves(self.given.inputs, "")]
        refused = not_differentiable([_WEIGHTS, *inputs], run)
        self.frozen = refused.keys()
        return list(refused.values())

    def measure(self, state: ModelState, watched: Collection[str] = ()) -> dict[Any, Measured]:
        """Each run starts from `state`, and the model ends in it."""
        results = measure(functools.partial(self._run_from, state, watched), wide)
        dtypes = {Part("gradient", name): dtype_of(x) for name, x in named_tensors(self.model).items()}
        for name, x in float_leaves(self.given.inputs, "").items():
            dtypes[Part("input gradient", input_name(name))] = x.dtype
        for part, dtype in dtypes.items():
            if part in results:  # A folded gradient no longer shows its dtype.
                results[part] = dataclasses.replace(results[part], dtype=dtype.name)
        return results
