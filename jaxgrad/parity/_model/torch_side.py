"""One pass of a torch model, in place. This module imports torch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
import torch

from jaxgrad._bridge.models import call_model
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._bridge.snapshots import ModelState
from jaxgrad._bridge.tensors import dtype_of, named_tensors
from jaxgrad.parity._cause.torch_side import torch_trace
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.torch_side import DrawRecorder, Forced, drawing
from jaxgrad.parity._float64.reference import Lens, Measurement, is_unrepeatable, not_differentiable
from jaxgrad.parity._float64.settings import grad_mode, plain_kernels
from jaxgrad.parity._judge.numbers import UNFOLDED, folded, is_float, wide
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._model.passes import Part, Parts, Pass, input_name
from jaxgrad.parity._pipeline import undone_by
from jaxgrad.parity._placement import Placement
from jaxgrad.parity._trees import (
    call_without_keys,
    float_leaves,
    named_leaves,
    own_generator,
    random_like,
    with_leaves,
)

Found = dict[Part, np.ndarray]


_WEIGHTS = "the weights"


def _is_float(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def _outputs(results: Found) -> Found:
    return {part: x for part, x in results.items() if part.role == "output"}


def _folded_gradient(x: torch.Tensor, lens: Lens) -> np.ndarray:
    return folded(lens.read(torch.zeros_like(x) if x.grad is None else x.grad, copy=False))


@contextlib.contextmanager
def _hooks(model: torch.nn.Module, recorder: DrawRecorder) -> Iterator[None]:
    def enter(name: str, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # A branch of `torch.cond` is traced, and may change nothing.
            recorder.layers.append(name)

    def leave(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            recorder.layers.pop()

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
        yield


@dataclasses.dataclass
class TorchPass:
    """The `Reference` of a live model, which is called as `fn(model, *args, **kwargs)`.

    It fills in what `given` lacks: the cotangents and the draws. Each run starts from the state that
    `snapshot` takes, and the model ends in it.

    Attributes:
        unchecked: It adds what torch cannot differentiate.
        frozen: The inputs, by name, that get no gradient. `_WEIGHTS` stands for all the weights.
    """

    model: torch.nn.Module
    snapshot: Callable[[], ModelState]
    pairing: Pairing
    fn: Callable[..., Any]
    given: Pass
    placement: Placement
    mode: str
    order: int
    seed: int
    unchecked: list[str]
    forced: Forced | None = None
    frozen: Collection[str] = ()

    def __post_init__(self) -> None:
        self._rng = own_generator(self.seed)
        self._real: dict[int, Found] = {}
        self._traces: dict[int, Trace] = {}

    def _run(self, order: int, lens: Lens) -> Found:
        model = self.model
        given = self.given
        results = Found()
        tensors = named_tensors(model)
        model.train(self.mode.endswith("train"))
        for tensor in model.parameters():
            tensor.grad = None
            if _is_float(tensor):
                # Also for order 0, since torch's layers take other paths if nothing needs a gradient.
                tensor.requires_grad_(_WEIGHTS not in self.frozen)
        for link in self.pairing.links:
            lens.weight(tensors[link.name])
        floats = float_leaves(given.inputs, "")
        xs = {path: lens.tensor(x, self.placement.device_at(path)) for path, x in floats.items()}
        for name, x in xs.items():
            x.requires_grad_(input_name(name) not in self.frozen)
        copies = {name: x.clone() for name, x in xs.items()}  # The model may change them in place.
        inputs = jax.tree.map(
            lambda x: lens.tensor(x) if isinstance(x, np.ndarray) else x,
            with_leaves(given.inputs, "", copies),
        )
        with lens.aside():
            args, kwargs = self.placement.moved(inputs)
        call = model if self.fn is call_model else functools.partial(self.fn, model)
        with (
            drawing(self.seed, lens.aside, self.forced) as recorder,
            _hooks(model, recorder),
            plain_kernels(),
            self._folding(lens) as sums,
        ):
            outputs = named_leaves(call_without_keys(call, *args, **kwargs), "output")
            self._backward(
                {name: y for name, y in outputs.items() if torch.is_tensor(y)}, order, lens, results
            )
        if not lens.is_exact:
            given.draws = recorder.take()
            given.left_out = [name for name, y in outputs.items() if not torch.is_tensor(y)]
        tensors = named_tensors(model)
        for link in self.pairing.links:
            if link.name not in self.pairing.parameters:
                results[Part("statistic", link.name)] = lens.read(tensors[link.name])
        wrt = {Part("input gradient", input_name(name)): x for name, x in xs.items()}
        wrt |= {Part("gradient", name): tensors[name] for name in reversed(self.pairing.parameters)}
        for part, x in wrt.items():
            if order and x.requires_grad and given.cotangents:
                results[part] = sums[id(x)] if id(x) in sums else _folded_gradient(x, lens)
        return results

    @contextlib.contextmanager
    def _folding(self, lens: Lens) -> Iterator[dict[int, np.ndarray]]:
        """Fold each large gradient as it arrives, and free it. Yield those, by the `id` of their weights."""
        sums: dict[int, np.ndarray] = {}

        def fold(weight: torch.Tensor) -> None:
            new = _folded_gradient(weight, lens)
            is_again = id(weight) in sums and is_float(new)  # Reentrant checkpointing has several passes.
            sums[id(weight)] = sums[id(weight)] + new if is_again else new
            weight.grad = None

        with contextlib.ExitStack() as stack:
            for weight in self.model.parameters():
                if weight.requires_grad and weight.numel() > UNFOLDED:
                    stack.enter_context(undone_by(weight.register_post_accumulate_grad_hook(fold).remove))
            yield sums

    def _backward(self, outputs: dict[str, torch.Tensor], order: int, lens: Lens, results: Found) -> None:
        given = self.given
        for name, y in outputs.items():
            value = results[Part("output", name)] = given.masked(lens.read(y))
            if is_float(value) and name not in given.cotangents:
                given.cotangents[name] = given.masked(random_like(value, self._rng))
        ys = {name: y for name, y in outputs.items() if y.requires_grad}
        if ys and order:
            # Not `autograd.grad`, which reentrant checkpointing refuses, and which skips hooks on the
            # weights.
            cotangents = [lens.tensor(given.cotangents[name], y.device, order=1) for name, y in ys.items()]
            torch.autograd.backward(list(ys.values()), cotangents)

    @functools.cached_property
    def _state(self) -> ModelState:
        return self.snapshot()

    def _from_the_start(self, order: int, lens: Lens) -> Found:
        with lens.aside():
            state = self._state

        def restore() -> None:
            with lens.aside():
                state.restore()

        with undone_by(restore), grad_mode(True):
            return self._run(order, lens)

    def real(self, order: int) -> Found:
        if order in self._real:
            return self._real[order]

        def run(frozen: Collection[str]) -> None:
            self.frozen = frozen
            self._real[order] = self._from_the_start(order, Lens())

        inputs = [input_name(name) for name in float_leaves(self.given.inputs, "")]
        if refused := not_differentiable([_WEIGHTS, *inputs], run):
            run(refused.keys())
            self.unchecked += refused.values() if self.order else ()
        return self._real[order]

    def is_unrepeatable(self) -> bool:
        return is_unrepeatable(lambda: _outputs(self._from_the_start(0, Lens())), _outputs(self.real(0)))

    @property
    def _room(self) -> int:
        return Sizes.of(self.model.parameters()).working_room

    def trace(self, order: int) -> Trace:
        if order not in self._traces:
            paired = {name for name, layer in self.pairing.layers.items() if layer.is_isolated}
            run = functools.partial(self._from_the_start, order)
            masked = None if self.given.mask is None else self.given.masked_inside
            self._traces[order] = torch_trace(run, wide, self.model, paired, masked, self._room)
        return self._traces[order]

    def measured(self, order: int) -> tuple[Parts, Callable[[], object]]:
        real = self.real(order)
        measurement = Measurement(functools.partial(self._from_the_start, order), wide, self._room, real)
        if order and measurement.has_rounded_constants:
            # Such gradients nearly always need their noise. Later, XLA's memory would add to this peak.
            measurement.add_noise()
        results = measurement.results
        tensors = named_tensors(self.model)
        dtypes = {Part("gradient", name): dtype_of(x) for name, x in tensors.items()}
        for name, x in float_leaves(self.given.inputs, "").items():
            dtypes[Part("input gradient", input_name(name))] = x.dtype
        for part in dtypes.keys() & results.keys():
            # The pass takes the gradients of frozen weights too, since a port may well train them.
            is_frozen = part.role == "gradient" and not tensors[part.name].requires_grad
            # A folded gradient no longer shows its dtype.
            results[part] = dataclasses.replace(results[part], dtype=dtypes[part].name, is_frozen=is_frozen)
        return results, measurement.add_noise
