"""One pass of a torch model, in place. This module imports torch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator

import jax
import numpy as np
import torch

from jaxgrad._bridge.models import call_model
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._bridge.snapshots import ModelState
from jaxgrad._bridge.tensors import dtype_of, named_tensors
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.torch_run import TracedRun
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._draws.outcomes import Forced
from jaxgrad.parity._draws.torch_side import drawing, seeded_origins
from jaxgrad.parity._float64.reference import Measurement, TensorIO, is_unrepeatable, not_differentiable
from jaxgrad.parity._float64.settings import grad_mode, plain_kernels
from jaxgrad.parity._float64.shadows import Shadows
from jaxgrad.parity._judge.numbers import UNFOLDED, folded, is_float, wide
from jaxgrad.parity._memory import Sizes, raise_if_fatal
from jaxgrad.parity._model.passes import (
    Mode,
    Part,
    Parts,
    PassInputs,
    adapt_to_large_cotangents,
    are_linear,
    input_name,
    outputs_among,
)
from jaxgrad.parity._modules import hookable_modules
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


def _is_float(x: object) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def _folded_gradient(x: torch.Tensor, io: TensorIO) -> np.ndarray:
    return folded(io.read(torch.zeros_like(x) if x.grad is None else x.grad, copy=False))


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
    fn: Callable[..., PyTree]
    given: PassInputs
    placement: Placement
    mode: Mode
    order: int
    seed: int
    unchecked: list[str]
    forced: Forced | None = None
    frozen: Collection[str] = ()

    def __post_init__(self) -> None:
        self._rng = own_generator(self.seed)
        self._real: dict[int, Found] = {}
        self._traced_runs: dict[int, TracedRun] = {}

    def _prepare_model(self, io: TensorIO) -> None:
        tensors = named_tensors(self.model)
        self.model.train(self.mode.is_train)
        for tensor in self.model.parameters():
            tensor.grad = None
            if _is_float(tensor):
                # Also for order 0, since torch's layers take other paths if nothing needs a gradient.
                tensor.requires_grad_(_WEIGHTS not in self.frozen)
        for link in self.pairing.links:
            io.weight(tensors[link.name])

    def _inputs(self, io: TensorIO) -> tuple[dict[Part, torch.Tensor], PyTree]:
        """Return the float inputs, by the gradient that each is to get, and the model's `(args, kwargs)`."""
        floats = {}
        for path, x in float_leaves(self.given.inputs, "").items():
            floats[path] = io.tensor(x, self.placement.device_at(path))
            floats[path].requires_grad_(input_name(path) not in self.frozen)
        copies = {path: x.clone() for path, x in floats.items()}  # The model may change them in place.
        inputs = jax.tree.map(
            lambda x: io.tensor(x) if isinstance(x, np.ndarray) else x,
            with_leaves(self.given.inputs, "", copies),
        )
        with io.aside():
            inputs = self.placement.moved(inputs)
        return {Part("input gradient", input_name(path)): x for path, x in floats.items()}, inputs

    def _call(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        call = self.model if self.fn is call_model else functools.partial(self.fn, self.model)
        return call_without_keys(call, *args, **kwargs)

    def _run(self, order: int, io: TensorIO) -> Found:
        self._prepare_model(io)
        float_inputs, (args, kwargs) = self._inputs(io)
        with (
            drawing(self.seed, io.aside, self.forced) as recorder,
            undone_by(recorder.modules.detach),
            plain_kernels(),
            self._folding(io) as folded_gradients,
        ):
            recorder.modules.attach(hookable_modules(self.model), includes_hooks=True)
            outputs = named_leaves(self._call(args, kwargs), "output")
            tensors = {name: y for name, y in outputs.items() if torch.is_tensor(y)}
            results = self._read_outputs(tensors, io)
            if order:
                self._backward(tensors, io)
        if not io.is_exact:
            self.given.draws = recorder.take()
            self.given.left_out = [name for name in outputs if name not in tensors]
        results |= self._statistics(io)
        if order and self.given.cotangents:
            results |= self._gradients(float_inputs, folded_gradients, io)
        return results

    def _statistics(self, io: TensorIO) -> Found:
        tensors = named_tensors(self.model)
        buffers = [link.name for link in self.pairing.links if link.name not in self.pairing.parameters]
        return {Part("statistic", name): io.read(tensors[name]) for name in buffers}

    def _gradients(
        self, float_inputs: dict[Part, torch.Tensor], already_folded: dict[int, np.ndarray], io: TensorIO
    ) -> Found:
        """Return those of the inputs, and then those of the weights, in the order of the backward pass."""
        tensors = named_tensors(self.model)
        weights = {Part("gradient", name): tensors[name] for name in reversed(self.pairing.parameters)}
        gradients = {}
        for part, x in (float_inputs | weights).items():
            if x.requires_grad:
                gradients[part] = (
                    already_folded[id(x)] if id(x) in already_folded else _folded_gradient(x, io)
                )
        return gradients

    @contextlib.contextmanager
    def _folding(self, io: TensorIO) -> Iterator[dict[int, np.ndarray]]:
        """Fold each large gradient as it arrives, and free it. Yield those, by the `id` of their weights."""
        sums: dict[int, np.ndarray] = {}

        def fold(weight: torch.Tensor) -> None:
            new = _folded_gradient(weight, io)
            is_again = id(weight) in sums and is_float(new)  # Reentrant checkpointing has several passes.
            sums[id(weight)] = sums[id(weight)] + new if is_again else new
            weight.grad = None

        with contextlib.ExitStack() as stack:
            for weight in self.model.parameters():
                if weight.requires_grad and weight.numel() > UNFOLDED:
                    stack.enter_context(undone_by(weight.register_post_accumulate_grad_hook(fold).remove))
            yield sums

    def _read_outputs(self, outputs: dict[str, torch.Tensor], io: TensorIO) -> Found:
        """The first run also draws a cotangent for each float output."""
        given = self.given
        results = {}
        for name, y in outputs.items():
            value = given.masked(io.read(y))
            results[Part("output", name)] = value
            if is_float(value) and name not in given.cotangents:
                given.cotangents[name] = given.masked(random_like(value, self._rng))
        return results

    def _backward(self, outputs: dict[str, torch.Tensor], io: TensorIO) -> None:
        ys = {name: y for name, y in outputs.items() if y.requires_grad}
        if not ys:
            return
        cotangents = [io.tensor(self.given.cotangents[name], y.device, order=1) for name, y in ys.items()]
        # Not `autograd.grad`, which reentrant checkpointing refuses, and which skips hooks on the weights.
        torch.autograd.backward(list(ys.values()), cotangents)

    @functools.cached_property
    def _state(self) -> ModelState:
        return self.snapshot()

    def _from_the_start(self, order: int, io: TensorIO) -> Found:
        with io.aside():
            state = self._state

        def restore() -> None:
            with io.aside():
                state.restore()

        with undone_by(restore), grad_mode(True):
            return self._run(order, io)

    def real(self, order: int) -> Found:
        if order in self._real:
            return self._real[order]

        def run(frozen: Collection[str]) -> None:
            self.frozen = frozen
            self._real[order] = self._from_the_start(order, TensorIO())

        inputs = [input_name(name) for name in float_leaves(self.given.inputs, "")]
        if refused := not_differentiable([_WEIGHTS, *inputs], run):
            run(refused.keys())
            self.unchecked += refused.values() if self.order else ()
        return self._real[order]

    def is_unrepeatable(self) -> bool:
        return is_unrepeatable(
            lambda: outputs_among(self._from_the_start(0, TensorIO())), outputs_among(self.real(0))
        )

    def note_seeded_draws(self, draws: list[Draw]) -> None:
        def call() -> None:
            _, (args, kwargs) = self._inputs(TensorIO())
            self._call(args, kwargs)

        with undone_by(self._state.restore), grad_mode(True), plain_kernels():
            self._prepare_model(TensorIO())
            seeded = seeded_origins(self.seed, call)
        for draw in draws:
            draw.is_seeded = draw.origin in seeded

    def with_large_cotangents(self) -> "TorchPass":
        mode = self.mode._replace(has_large_cotangents=True)
        # The plain pass has already said what torch cannot differentiate.
        return dataclasses.replace(self, given=self.given.with_large_cotangents(), mode=mode, unchecked=[])

    @functools.cached_property
    def _is_linear(self) -> bool | None:
        plain = self.real(1)
        if not any(part.is_gradient for part in plain):
            return None
        try:
            large = self.with_large_cotangents()._from_the_start(1, TensorIO())
        except Exception as error:  # The model may refuse gradients that overflow, as anomaly detection does.
            raise_if_fatal(error)
            self.unchecked.append("the gradients for a large cotangent, which torch refuses")
            return None
        return are_linear(plain, large)

    def is_linear(self) -> bool | None:
        return self._is_linear

    @property
    def _room(self) -> int:
        return Sizes.of(self.model.parameters()).working_room

    def _traced_run(self, order: int) -> TracedRun:
        if order not in self._traced_runs:
            paired = {name for name, layer in self.pairing.layers.items() if layer.is_isolated}
            run = functools.partial(self._from_the_start, order)
            masked = None if self.given.mask is None else self.given.masked_inside
            self._traced_runs[order] = TracedRun(run, wide, self.model, paired, masked, self._room)
        return self._traced_runs[order]

    def trace(self, order: int) -> Trace:
        return self._traced_run(order).trace()

    def _exact_with_trace(self, shadows: Shadows) -> Found:
        exact = self._traced_run(0).with_values(shadows)
        return {part: self.given.masked(x) if part.role == "output" else x for part, x in exact.items()}

    def _measurement(self, order: int, is_far_off: bool) -> Measurement[Part]:
        arguments = functools.partial(self._from_the_start, order), wide, self._room, self.real(order)
        if is_far_off and not order:
            measurement = Measurement(*arguments, first_run=self._exact_with_trace)
            if self._traced_run(0).latest is not None:  # An error in tracing must not cost the verdict.
                return measurement
        return Measurement(*arguments)

    def measured(self, order: int, is_far_off: bool = False) -> tuple[Parts, Callable[[], object]]:
        measurement = self._measurement(order, is_far_off)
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
        if self.mode.has_large_cotangents:
            adapt_to_large_cotangents(results)
        return results, measurement.add_noise
