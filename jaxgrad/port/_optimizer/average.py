"""Carrying a loop's average of the weights to JAX and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx, traverse_util

from jaxgrad import optim
from jaxgrad._bridge.averages import TorchAverage, read_average
from jaxgrad._bridge.devices import on_host, placed, sharding_of
from jaxgrad._bridge.links import Link, by_leaf, host_leaf, read_on_host
from jaxgrad._bridge.loops import Loop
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

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        return super().update(model, grads, variables=nnx.state(model, nnx.Not(nnx.RngState)), **kwargs)


def _buffer_links(mapping: Mapping) -> list[Link]:
    own = named_tensors(mapping.torch_model)
    links = [link for link in mapping.links if mapping.flax.leaves[link.paths[0]].role is not Role.PARAMETER]
    return [link for link in links if own[link.name].is_floating_point()]


def _checked(mapping: Mapping, average: Any, steps: int) -> TorchAverage:
    theirs = read_average(average, mapping.torch_model, steps)
    own = named_tensors(mapping.torch_model)
    for link in mapping.parameter_links():
        if link.name in theirs.tensors:
            is_right = theirs.tensors[link.name].shape == own[link.name].shape
        else:  # In a plain pytree, torch's buffers are among the parameters.
            is_right = not isinstance(own[link.name], require().nn.Parameter)
        if not is_right:
            raise ValueError(
                f"average has no {link.name} of the model's shape: is it an average of this model?"
            )
    return theirs


def _has_the_models_buffers(mapping: Mapping, theirs: TorchAverage) -> bool:
    buffers = mapping.torch_model.named_buffers()
    return all(name in theirs.tensors and x.equal(theirs.tensors[name].to(x)) for name, x in buffers)


class Average:
    """The loop's average on its way to JAX. Making it does all that can fail."""

    def __init__(self, mapping: Mapping, groups: Groups, loop: Loop, options: ResumeOptions) -> None:
        self.mapping = mapping
        self.count = loop.count
        self.theirs = _checked(mapping, options["average"], loop.count)
        every = options.get("average_every")
        if every is None and self.theirs.taken is not None and self.theirs.taken < loop.count:
            raise ValueError(
                f"the average has taken in {self.theirs.taken} of {loop.count} steps: pass average_every= to "
                "say after how many steps it is updated from now on (1 for each)"
            )
        self.every = loop.average_every = every or 1
        # `optim.ema` takes the weights when its count is a multiple of `every`.
        self.count += (self._steps_since_update(groups, options) - self.count) % self.every
        self.taken = loop.count // self.every if self.theirs.taken is None else self.theirs.taken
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
        if not is_counted or self.theirs.taken not in (None, self.count // self.every):
            raise ValueError(
                f"the counts do not show that the average is updated after the steps {self.every}, "
                f"{2 * self.every} and so on: pass steps_since_average=, the number of steps since its last "
                "update"
            )
        return self.count % self.every

    def _averages_buffers(self, options: ResumeOptions) -> bool:
        for known in (options.get("average_buffers"), self.theirs.averages_buffers):
            if known is not None:
                return known
        has_statistics = any(leaf.role is Role.STATISTIC for leaf in self.mapping.flax.leaves.values())
        is_copied = _has_the_models_buffers(self.mapping, self.theirs) and (self.count or not has_statistics)
        if _buffer_links(self.mapping) and not is_copied:
            raise ValueError(
                f"the model has buffers, such as {_buffer_links(self.mapping)[0].name}: pass "
                "average_buffers=True if the loop averages those too, and False if it does not"
            )
        return False

    def _state_dtype(self) -> Any:
        """An average is often kept in float32 beside weights in half precision."""
        own = named_tensors(self.mapping.torch_model)
        names = [link.name for link in self.mapping.parameter_links() if link.name in self.theirs.tensors]
        dtypes = [dtype_of(self.theirs.tensors[name]) for name in names]
        if self.theirs.rounds_at_random and jnp.bfloat16 in dtypes:
            return jnp.float32  # That is what the random rounding comes to on average.
        if dtypes == [dtype_of(own[name]) for name in names]:
            return None
        return jnp.result_type(*dtypes)

    def _transformation(self, told: Any) -> Transformation:
        decay = self.theirs.decay if told is None else told
        if decay is None:
            raise ValueError(
                "average does not show its decay: pass average_decay=, a number or a function of the number "
                "of weights that it has taken so far"
            )
        options = {
            "every": self.every,
            "from_init": self.theirs.from_init,
            "state_dtype": self._state_dtype(),
        }
        if isinstance(decay, str) and told is None:
            return optim.swa(**options)
        if told is None and callable(decay) and self.theirs.taken is None:  # timm counts the loop's steps.
            return optim.ema(lambda taken: decay((taken + 1) * self.every - 1), **options)
        return optim.ema(decay, **options)

    def _leaves(self, links: list[Link], tree: PyTree) -> PyTree:
        """Return the average of `tree`. A leaf that torch's average does not have starts as a copy."""
        own = by_keys(tree)
        like = by_keys(jax.eval_shape(self.averaging.init, tree).params)
        leaves: Values = {}
        for path, sharing in by_leaf(link for link in links if link.name in self.theirs.tensors).items():
            leaf = host_leaf(path, sharing, lambda link: to_numpy(self.theirs.tensors[link.name]), like[path])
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

    def after(self, tx: Transformation, state: optax.OptState, params: PyTree) -> tuple[Transformation, Any]:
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
            updates: PyTree, state: Any, params: PyTree = None, *, variables: PyTree = None, **extra: Any
        ) -> tuple[PyTree, Any]:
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


def average_writer(
    mapping: Mapping, average: Any, state: Any, buffers: BufferAverageState | None
) -> Callable[[Callable[[], object]], None]:
    """Do all that can fail. The result writes the average into torch, given what writes all else."""
    theirs = _checked(mapping, average, int(on_host(state.count)))
    sources = [(mapping.parameter_links(), by_keys(state.params))]
    averaged = set()
    if buffers is not None:
        sources.append((_buffer_links(mapping), by_keys(buffers.buffers)))
        averaged = {name for link in _buffer_links(mapping) for name in link.names}
    elif theirs.averages_buffers:
        averaged = {name for name, x in mapping.torch_model.named_buffers() if x.is_floating_point()}
    # A plain copy whose buffers are not the model's has been left alone by its loop.
    copies_buffers = (
        theirs.averages_buffers is not None or buffers is not None or _has_the_models_buffers(mapping, theirs)
    )

    def write(write_the_rest: Callable[[], object]) -> None:
        with require().no_grad():
            with all_or_nothing(TensorState(theirs.tensors.values())):
                for links, leaves in sources:
                    links = [link for link in links if link.name in theirs.tensors]
                    for link, value in read_on_host(links, leaves, is_weight=True):
                        theirs.tensors[link.name].copy_(to_tensor(value))
                write_the_rest()
            theirs.set_taken(int(on_host(state.n_averaged)))
            for name, buffer in mapping.torch_model.named_buffers():
                if copies_buffers and name in theirs.tensors and name not in averaged:
                    theirs.tensors[name].copy_(buffer)

    return write
