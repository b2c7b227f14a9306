"""Carrying a loop's average of the weights to JAX and back.

In JAX the average is an `optim.ema` or `optim.swa` that is chained after the optimizer, so the state is
`(optimizer, average)`. An optax transformation sees only parameters. If the loop also averages its buffers,
such as a batch norm's statistics, the state gets a third part for those, and `update` takes the model as
`variables=`. The buffers go through the same `optim.ema`, with the counts of the weights' average.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx, traverse_util
from jax.typing import ArrayLike, DTypeLike

from jaxgrad import optim
from jaxgrad._bridge.averages import EqualShares, TorchAverage, read_average
from jaxgrad._bridge.devices import on_host, placed, sharding_of
from jaxgrad._bridge.links import Link, by_leaf, host_leaf, read_on_host
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import PyTree, Role, Values, by_keys, replaced
from jaxgrad._bridge.snapshots import TensorState, all_or_nothing
from jaxgrad._bridge.tensors import dtype_of, named_tensors, require, to_numpy, to_tensor
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.options import ResumeOptions
from jaxgrad.port._optimizer.saved_loop import SavedLoop
from jaxgrad.port._optimizer.stepping import steps_so_far
from jaxgrad.port._optimizer.transformation import Transformation


class BufferAverageState(NamedTuple):
    """The average of the buffers, nested as in the JAX model. The weights' average has the counts."""

    buffers: dict[Any, Any]


class BufferAveragingOptimizer(nnx.Optimizer):
    """An `nnx.Optimizer` that also shows its transformation the model's buffers."""

    def update(self, model: nnx.Module, grads: PyTree, /, **kwargs: Any) -> PyTree:
        return super().update(model, grads, variables=nnx.state(model, nnx.Not(nnx.RngState)), **kwargs)


def _buffer_links(mapping: Mapping) -> list[Link]:
    own = named_tensors(mapping.torch_model)
    links = [link for link in mapping.links if mapping.flax.leaves[link.paths[0]].role is not Role.PARAMETER]
    return [link for link in links if own[link.name].is_floating_point()]


def _checked(mapping: Mapping, average: object, steps: int) -> TorchAverage:
    torch_average = read_average(average, mapping.torch_model, steps)
    own = named_tensors(mapping.torch_model)
    for link in mapping.parameter_links():
        if link.name in torch_average.tensors:
            is_right = torch_average.tensors[link.name].shape == own[link.name].shape
        else:  # In a plain pytree, torch's buffers are among the parameters.
            is_right = not isinstance(own[link.name], require().nn.Parameter)
        if not is_right:
            raise ValueError(
                f"average has no {link.name} of the model's shape: is it an average of this model?"
            )
    return torch_average


def _has_the_models_buffers(mapping: Mapping, torch_average: TorchAverage) -> bool:
    buffers = mapping.torch_model.named_buffers()
    return all(
        name in torch_average.tensors and x.equal(torch_average.tensors[name].to(x)) for name, x in buffers
    )


class Average:
    """The loop's average on its way to JAX. Making this does all that can fail.

    Attributes:
        count: The count for `optim.ema`, which is the loop's, shifted to the phase of the average.
        every: After how many steps it takes the weights.
        taken: How often it has taken them.
        buffer_links: The buffers that it averages too.
    """

    def __init__(self, mapping: Mapping, groups: Groups, count: int, options: ResumeOptions) -> None:
        self.mapping = mapping
        self.count = count
        self.torch_average = _checked(mapping, options["average"], count)
        every = options.get("average_every")
        if every is None and self.torch_average.taken is not None and self.torch_average.taken < count:
            raise ValueError(
                f"the average has taken in {self.torch_average.taken} of {count} steps: pass "
                "average_every= to say after how many steps it is updated from now on (1 for each)"
            )
        self.every = every or 1
        # `optim.ema` takes the weights when its count is a multiple of `every`.
        self.count += (self._steps_since_update(groups, options) - self.count) % self.every
        self.taken = count // self.every if self.torch_average.taken is None else self.torch_average.taken
        self.buffer_links = _buffer_links(mapping) if self._averages_buffers(options) else []
        self.averaging = self._transformation(options.get("average_decay"))

    def _steps_since_update(self, groups: Groups, options: ResumeOptions) -> int:
        told = options.get("steps_since_average")
        if told is not None or self.every == 1:
            return told or 0
        saved = SavedLoop.of(groups.optimizer).counts.steps_since_average
        if saved is not None and saved < self.every:
            return saved
        is_counted = self.count or steps_so_far(groups, options) is not None
        if not is_counted or self.torch_average.taken not in (None, self.count // self.every):
            raise ValueError(
                f"the counts do not show that the average is updated after the steps {self.every}, "
                f"{2 * self.every} and so on: pass steps_since_average=, the number of steps since its last "
                "update"
            )
        return self.count % self.every

    def _averages_buffers(self, options: ResumeOptions) -> bool:
        for known in (options.get("average_buffers"), self.torch_average.averages_buffers):
            if known is not None:
                return known
        has_statistics = any(leaf.role is Role.STATISTIC for leaf in self.mapping.flax.leaves.values())
        is_copied = _has_the_models_buffers(self.mapping, self.torch_average) and (
            self.count or not has_statistics
        )
        if _buffer_links(self.mapping) and not is_copied:
            raise ValueError(
                f"the model has buffers, such as {_buffer_links(self.mapping)[0].name}: pass "
                "average_buffers=True if the loop averages those too, and False if it does not"
            )
        return False

    def _state_dtype(self) -> DTypeLike | None:
        """An average is often kept in float32 beside weights in half precision."""
        own = named_tensors(self.mapping.torch_model)
        names = [
            link.name for link in self.mapping.parameter_links() if link.name in self.torch_average.tensors
        ]
        dtypes = [dtype_of(self.torch_average.tensors[name]) for name in names]
        if self.torch_average.rounds_at_random and jnp.bfloat16 in dtypes:
            return jnp.float32  # That is what the random rounding comes to on average.
        if dtypes == [dtype_of(own[name]) for name in names]:
            return None
        return jnp.result_type(*dtypes)

    def _transformation(self, told: float | Callable[[jax.Array], ArrayLike] | None) -> Transformation:
        shown = self.torch_average.decay
        decay = shown if told is None else told
        if decay is None:
            raise ValueError(
                "average does not show its decay: pass average_decay=, a number or a function of the number "
                "of weights that it has taken so far"
            )
        options: dict[str, Any] = {
            "every": self.every,
            "from_init": self.torch_average.from_init,
            "state_dtype": self._state_dtype(),
        }
        if isinstance(decay, EqualShares):
            return optim.swa(**options)
        if (
            told is None and callable(decay) and self.torch_average.taken is None
        ):  # timm counts the loop's steps.
            return optim.ema(lambda taken: decay((taken + 1) * self.every - 1), **options)
        return optim.ema(decay, **options)

    def _leaves(self, links: list[Link], tree: PyTree) -> PyTree:
        """Return the average of `tree`. A leaf that torch's average does not have starts as a copy."""
        own = by_keys(tree)
        like = by_keys(jax.eval_shape(self.averaging.init, tree).params)
        leaves: Values = {}
        for path, sharing in by_leaf(
            link for link in links if link.name in self.torch_average.tensors
        ).items():
            leaf = host_leaf(
                path, sharing, lambda link: to_numpy(self.torch_average.tensors[link.name]), like[path]
            )
            leaves[path] = placed(leaf, sharding_of(own[path], str(path)))
        copies = {path: jnp.array(x, like[path].dtype) for path, x in own.items() if path not in leaves}
        return replaced(tree, leaves | copies)

    def _buffers(self, values: Values) -> dict[Any, Any]:
        for path in by_leaf(self.buffer_links):
            if path not in values:
                raise ValueError(
                    f"the average takes in buffers such as {self.buffer_links[0].name}: pass the model "
                    "as it is after the forward pass, in update(grads, state, params, variables=...)"
                )
        return traverse_util.unflatten_dict({path: values[path] for path in by_leaf(self.buffer_links)})

    def after(
        self, tx: Transformation, state: optax.OptState, params: PyTree
    ) -> tuple[Transformation, optax.OptState]:
        """Chain the average after `tx`, and return that with its state."""
        chained = optax.chain(tx, self.averaging)
        average = jax.eval_shape(self.averaging.init, params)._replace(
            count=jnp.array(self.count, jnp.int32),
            n_averaged=jnp.array(self.taken, jnp.int32),
            params=self._leaves(self.mapping.parameter_links(), params),
        )
        if not self.buffer_links:
            return chained, (state, average)
        first = self._leaves(self.buffer_links, self._buffers(self.mapping.flax.values()))

        def init(params: PyTree) -> optax.OptState:
            return *chained.init(params), BufferAverageState(jax.tree.map(jnp.copy, first))

        def update(
            updates: PyTree,
            state: optax.OptState,
            params: PyTree = None,
            *,
            variables: PyTree = None,
            **extra: Any,
        ) -> tuple[PyTree, optax.OptState]:
            buffers = self._buffers(by_keys(variables))
            unchanged = jax.tree.map(jnp.zeros_like, buffers)
            _, averaged = self.averaging.update(
                unchanged, state[1]._replace(params=state[2].buffers), buffers
            )
            updates, pair = chained.update(updates, state[:2], params, **extra)
            return updates, (*pair, BufferAverageState(averaged.params))

        return Transformation(init, update), (
            state,
            average,
            BufferAverageState(jax.tree.map(jnp.copy, first)),
        )


class AverageWriter:
    """The average on its way back to torch. Making this does all that can fail."""

    def __init__(
        self, mapping: Mapping, average: object, state: optax.OptState, buffers: BufferAverageState | None
    ) -> None:
        self._mapping = mapping
        self._state = state
        self._buffers = buffers
        self._torch_average = _checked(mapping, average, int(on_host(state.count)))
        self._copied_buffers = self._buffers_to_copy()

    def _buffers_to_copy(self) -> set[str]:
        """Return the names of the buffers that torch's loop would have copied from the model."""
        torch_average = self._torch_average
        buffers = dict(self._mapping.torch_model.named_buffers())
        names = buffers.keys() & torch_average.tensors.keys()
        if self._buffers is not None:
            for link in _buffer_links(self._mapping):
                names -= set(link.names)
            return names
        if torch_average.averages_buffers:
            return {name for name in names if not buffers[name].is_floating_point()}
        # A plain copy whose buffers are not the model's has been left alone by its loop.
        if torch_average.averages_buffers is None and not _has_the_models_buffers(
            self._mapping, torch_average
        ):
            return set()
        return names

    def _write(self, links: list[Link], tree: PyTree) -> None:
        tensors = self._torch_average.tensors
        links = [link for link in links if link.name in tensors]
        for link, value in read_on_host(links, by_keys(tree), is_weight=True):
            tensors[link.name].copy_(to_tensor(value))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Write the average. The block writes the model, and if it fails the average is as it was."""
        tensors = self._torch_average.tensors
        with require().no_grad():
            with all_or_nothing(TensorState(tensors.values())):
                self._write(self._mapping.parameter_links(), self._state.params)
                if self._buffers is not None:
                    self._write(_buffer_links(self._mapping), self._buffers.buffers)
                yield
            self._torch_average.set_taken(int(on_host(self._state.n_averaged)))
            for name, buffer in self._mapping.torch_model.named_buffers():
                if name in self._copied_buffers:
                    tensors[name].copy_(buffer)
