"""The JAX code that equals a torch call, where the obvious translation does not.

Each row is a function with torch's own arguments, in which a tensor stands as its shape, in a list. It
returns the code, or nothing where there is no trap. The manual's page and the tests are made from the
examples.

For `F.gelu(x)` on a tensor of shape (2, 8), the row `_gelu` is called as `_gelu([2, 8])`. It returns
"jax.nn.gelu(x, approximate=False)", which the report shows under the two lines.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from jaxgrad.parity._cause.trace import TorchCall
from jaxgrad.parity._float64.jax_settings import in_float64_mode

Writer = Callable[..., str]
Shape = list[int]
"""A tensor, as a row gets it."""
_F = "jaxgrad.nn.functional"
_MISFITS = (TypeError, ValueError, IndexError)  # A fix raises these for arrays that are not its operands.


class Trap(NamedTuple):
    """`examples` are torch calls on an `x` of shape (2, 4, 6, 8), and on tensors that the tests name."""

    write: Writer
    usual: str
    """A sentence on how the obvious translation differs. Empty if that is right, and only often mistyped."""
    examples: tuple[str, ...]
    channels_last: bool = False
    names_axes: bool = False
    """The code counts axes from the front, and so holds only in torch's layout."""


TRAPS: dict[str, Trap] = {}


def _trap(
    usual: str, *examples: str, channels_last: bool = False, names_axes: bool = False
) -> Callable[[Writer], Writer]:
    def add(write: Writer) -> Writer:
        TRAPS[write.__name__.lstrip("_")] = Trap(write, usual, examples, channels_last, names_axes)
        return write

    return add


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, list)


def _code(function: str, *operands: str, **options: Any) -> str:
    """Options that are None are left out, and a tensor goes by its option's name."""
    given = [f"{key}={key if _is_tensor(x) else repr(x)}" for key, x in options.items() if x is not None]
    return f"{function}({', '.join([*operands, *given])})"


def _namesake(name: str, parameters: str, usual: str, example: str) -> None:
    """Add the fix for a function that `jaxgrad.nn.functional` has too, with the channels last."""
    names = parameters.split()

    def write(input: Shape, *args: Any, **kwargs: Any) -> str:
        given = dict(zip(names, args, strict=False)) | kwargs
        changed = {key: x for key, x in given.items() if x is not False or key == "count_include_pad"}
        return _code(f"{_F}.{name}", "x", **changed)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(key, kind, default=None) for key in ("input", *names)])
    vars(write)["__signature__"] = signature
    TRAPS[name] = Trap(write, usual, (example,), channels_last=True)


# Activations


@_trap("`jax.nn.gelu` approximates by default.", "F.gelu(x)")
def _gelu(input: Shape, approximate: str = "none") -> str:
    return _code("jax.nn.gelu", "x", approximate=approximate == "tanh")


@_trap(
    "The slope of `jax.nn.leaky_relu` at 0 is 1, and torch's is the negative slope.", "F.leaky_relu(x, 0.2)"
)
def _leaky_relu(input: Shape, negative_slope: float = 0.01, inplace: bool = False) -> str:
    return f"jnp.where(x > 0, x, {negative_slope} * x)"


@_trap("`jnp.maximum(x, 0)` has the slope 0.5 at 0, where torch has 0.", "F.relu(x)")
def _relu(input: Shape, inplace: bool = False) -> str:
    return "jax.nn.relu(x)"


@_trap("", "F.silu(x)")
def _silu(input: Shape, inplace: bool = False) -> str:
    return "jax.nn.silu(x)"


@_trap("`jax.nn.softplus` has no `beta`, and no threshold.", "F.softplus(x, 2, 3)")
def _softplus(input: Shape, beta: float = 1, threshold: float = 20) -> str:
    return f"jnp.where({beta} * x > {threshold}, x, jax.nn.softplus({beta} * x) / {beta})"


@_trap("The slope of `jax.nn.hard_tanh` at the two limits is 1, and torch's is 0.", "F.hardtanh(x, -1, 0.5)")
def _hardtanh(input: Shape, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> str:
    return f"jnp.where(x <= {min_val}, {min_val}, jnp.where(x >= {max_val}, {max_val}, x))"


@_trap("The slope of `jnp.abs` at 0 is 1, and torch's is 0.", "torch.abs(x)")
def _abs(input: Shape) -> str:
    return "jnp.sign(x) * x"


# Norms and statistics


def _affine(code: str, weight: Shape | None, bias: Shape | None = None) -> str:
    return code + " * weight" * _is_tensor(weight) + " + bias" * _is_tensor(bias)


def _last_axes(shape: Any) -> tuple[int, ...]:
    return tuple(range(-len(shape) if isinstance(shape, tuple) else -1, 0))


@_trap(
    "The `epsilon` of `nnx.LayerNorm` is 1e-6. Give it `epsilon=1e-5`.", "F.layer_norm(x, (8,), weight, bias)"
)
def _layer_norm(
    input: Shape,
    normalized_shape: Any,
    weight: Shape | None = None,
    bias: Shape | None = None,
    eps: float = 1e-5,
) -> str:
    axes = _last_axes(normalized_shape)
    return _affine(
        f"(x - x.mean({axes}, keepdims=True)) / jnp.sqrt(x.var({axes}, keepdims=True) + {eps})", weight, bias
    )


@_trap(
    "The `epsilon` of `nnx.RMSNorm` is 1e-6, and torch's follows the dtype.", "F.rms_norm(x, (8,), weight)"
)
def _rms_norm(
    input: Shape, normalized_shape: Any, weight: Shape | None = None, eps: float | None = None
) -> str:
    epsilon = "jnp.finfo(jnp.promote_types(x.dtype, 'float32')).eps" if eps is None else eps
    return _affine(
        f"x / jnp.sqrt(jnp.mean(x**2, {_last_axes(normalized_shape)}, keepdims=True) + {epsilon})", weight
    )


@_trap(
    "`nnx.GroupNorm` has 32 groups and an `epsilon` of 1e-6 by default.",
    "F.group_norm(x, 2)",
    channels_last=True,
)
def _group_norm(
    input: Shape, num_groups: int, weight: Shape | None = None, bias: Shape | None = None, eps: float = 1e-5
) -> str:
    options = {"use_scale": _is_tensor(weight), "use_bias": _is_tensor(bias), "use_fast_variance": False}
    return _code("nnx.GroupNorm", str(input[1]), str(num_groups), "rngs=rngs", epsilon=eps, **options) + "(x)"


@_trap(
    "The momentum of `nnx.BatchNorm` weighs the old value, and its running variance is biased.",
    "F.batch_norm(x, None, None, training=True)",
    channels_last=True,
)
def _batch_norm(
    input: Shape,
    running_mean: Shape | None,
    running_var: Shape | None,
    weight: Shape | None = None,
    bias: Shape | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> str:
    options = {"eps": eps, "momentum": momentum, "affine": _is_tensor(weight)}
    return _code("jaxgrad.nn.BatchNorm", str(input[1]), **options) + "(x)"


@_trap(
    "Ports often add the epsilon to the norm. torch takes the larger of the two.",
    "F.normalize(x, dim=-1, eps=2.5)",
)
def _normalize(input: Shape, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: Shape | None = None) -> str:
    return f"x / jnp.maximum(jnp.linalg.vector_norm(x, ord={p}, axis={dim}, keepdims=True), {eps})"


def _spread(name: str) -> None:
    def write(
        input: Shape,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> str:
        if isinstance(dim, bool):  # As in `x.std(False)`.
            unbiased = dim
            dim = None
        ddof = int(unbiased) if correction is None else correction
        return _code(f"jnp.{name}", "x", axis=dim, ddof=ddof, keepdims=keepdim or None)

    TRAPS[name] = Trap(write, f"`jnp.{name}` divides by n, and torch by n - 1.", (f"x.{name}(-1)",))


_spread("std")
_spread("var")


# Padding, convolutions, pooling and resizing

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@_trap(
    "`jnp.pad` lists the first axis first, and has other names for the modes.",
    "F.pad(x, (2, 0, 1, 1), 'replicate')",
    names_axes=True,
)
def _pad(input: Shape, pad: tuple[int, ...], mode: str = "constant", value: float | None = None) -> str:
    widths = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (len(input) - len(widths)) + widths
    if min(pad) < 0:
        return f"jax.lax.pad(x, jnp.array({value or 0}, x.dtype), {[(*pair, 0) for pair in widths]})"
    return _code("jnp.pad", "x", str(widths), mode=_PADDINGS[mode], constant_values=value or None)


def _convolution(count: int, example: str, transposed_example: str) -> None:
    def each(setting: Any) -> tuple[int, ...]:
        return setting if isinstance(setting, tuple) else (setting,) * count

    def plain(
        input: Shape,
        weight: Shape,
        bias: Shape | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> str:
        padding = padding.upper() if isinstance(padding, str) else [(size, size) for size in each(padding)]
        sizes = str(weight[1] * groups), str(weight[0]), str(tuple(weight[2:])), f"padding={padding!r}"
        options = {"strides": stride, "kernel_dilation": dilation, "feature_group_count": groups}
        return _code("nnx.Conv", *sizes, "rngs=rngs", use_bias=_is_tensor(bias), **options) + "(x)"

    def transposed(
        input: Shape,
        weight: Shape,
        bias: Shape | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> str:
        arguments = weight[0], weight[1] * groups, tuple(weight[2:]), stride, padding, output_padding, groups
        options = {"bias": _is_tensor(bias), "dilation": dilation}
        return _code("jaxgrad.nn.ConvTranspose", *map(str, arguments), "rngs=rngs", **options) + "(x)"

    usual = 'With a stride, Flax\'s default `padding="SAME"` may pad one side only.'
    TRAPS[f"conv{count}d"] = Trap(plain, usual, (example,), channels_last=True)
    usual = "`nnx.ConvTranspose` pads in another way, and does not flip its kernel."
    TRAPS[f"conv_transpose{count}d"] = Trap(transposed, usual, (transposed_example,), channels_last=True)


for _count, _x in enumerate(("x[..., 0]", "x", "x[..., None]"), 1):
    _convolution(
        _count,
        f"F.conv{_count}d({_x}, kernel{_count}d, stride=2, padding=1)",
        f"F.conv_transpose{_count}d({_x}, kernel{_count}d, stride=2, padding=1, output_padding=1)",
    )
    _window = "(3, 3, 1), 2, (1, 1, 0)" if _count == 3 else "3, 2, 1"
    _namesake(
        f"avg_pool{_count}d",
        "kernel_size stride padding ceil_mode count_include_pad divisor_override",
        "`nnx.avg_pool` has a default stride of 1, and no `ceil_mode`.",
        f"F.avg_pool{_count}d({_x}, {_window}, count_include_pad=False)",
    )
    _namesake(
        f"max_pool{_count}d",
        "kernel_size stride padding dilation ceil_mode return_indices",
        "`nnx.max_pool` has a default stride of 1, and no `ceil_mode`.",
        f"F.max_pool{_count}d({_x}, {_window}, ceil_mode=True)",
    )
    for _name in (f"adaptive_avg_pool{_count}d", f"adaptive_max_pool{_count}d"):
        _usual = "Flax's pools have windows of one size. torch's may differ in size, and overlap."
        _namesake(_name, "output_size return_indices", _usual, f"F.{_name}({_x}, 4)")

_namesake(
    "interpolate",
    "size scale_factor mode align_corners recompute_scale_factor antialias",
    "`jax.image.resize` has another cubic, picks other nearest pixels, and antialiases.",
    "F.interpolate(x, (9, 5), mode='bicubic')",
)


@_trap(
    "`map_coordinates` takes pixels, the row first. torch takes numbers from -1 to 1, the column first.",
    "F.grid_sample(x, grid, align_corners=False)",
    channels_last=True,
)
def _grid_sample(
    input: Shape,
    grid: Shape,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> str:
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    return _code(f"{_F}.grid_sample", "x", "grid", **options)


@_trap(
    "A grid from `jnp.linspace(-1, 1, n)` has `align_corners=True`. In JAX the size has the channels last.",
    "F.affine_grid(theta, (2, 4, 5, 3), align_corners=False)",
)
def _affine_grid(theta: Shape, size: Any, align_corners: bool | None = None) -> str:
    batch, channels, *spatial = size
    return _code(f"{_F}.affine_grid", "theta", repr((batch, *spatial, channels)), align_corners=align_corners)


# Embeddings and losses


@_trap(
    "`nnx.Embed` trains all rows. torch gives the row `padding_idx` no gradient.",
    "F.embedding(ids, table, padding_idx=0)",
)
def _embedding(
    input: Shape,
    weight: Shape,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> str:
    if max_norm is not None or (padding_idx is None and not scale_grad_by_freq):
        return ""
    return _code(
        f"{_F}.embedding",
        "ids",
        "table",
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq or None,
    )


def _loss(name: str, example: str) -> None:
    def write(
        input: Shape,
        target: Shape,
        weight: Shape | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> str:
        options = {
            "ignore_index": ignore_index,
            "reduction": reduction,
            "label_smoothing": label_smoothing or None,
        }
        return _code(f"{_F}.{name}", "x", "target", weight=weight, **options)

    usual = "optax's losses ignore no target, so their mean counts them all."
    TRAPS[name] = Trap(write, usual, (example,), True)


_loss("cross_entropy", "F.cross_entropy(x, target, ignore_index=0, label_smoothing=0.1)")
_loss("nll_loss", "F.nll_loss(x, target, ignore_index=0)")


# Attention


@_trap(
    "`jax.nn.dot_product_attention` has the heads after the positions.",
    "F.scaled_dot_product_attention(x, key, value, is_causal=True, scale=0.5, enable_gqa=True)",
    names_axes=True,
)
def _scaled_dot_product_attention(
    query: Shape,
    key: Shape,
    value: Shape,
    attn_mask: Shape | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str:
    if dropout_p or len(query) != 4:
        return ""
    operands = [f"{name}.swapaxes(1, 2)" for name in ("x", "key", "value")]
    if _is_tensor(attn_mask):
        operands.append("**{'mask' if mask.dtype == bool else 'bias': mask}")
    code = _code("jax.nn.dot_product_attention", *operands, scale=scale, is_causal=is_causal or None)
    return f"{code}.swapaxes(1, 2)"


@_trap("", "x.chunk(2, -1)", names_axes=True)
def _chunk(input: Shape, chunks: int, dim: int = 0) -> str:
    return "" if input[dim] % chunks else f"jnp.split(x, {chunks}, axis={dim})"


@_trap("", "x[..., :4]", "x[..., 1::2]")
def _getitem(input: Shape, index: Any) -> str:
    if not (
        isinstance(index, tuple) and len(index) == 2 and index[0] == "..." and isinstance(index[1], dict)
    ):
        return ""
    return f"x[{_shown(index).strip('()')}]"


@_trap(
    "`jnp.tile` repeats the whole array, and torch each element.",
    "x.repeat_interleave(2, 1)",
    names_axes=True,
)
def _repeat_interleave(input: Shape, repeats: Any, dim: int | None = None) -> str:
    return "" if _is_tensor(repeats) else _code("jnp.repeat", "x", str(repeats), axis=dim)


def cast(dtype: str) -> str:
    """Autocast narrows only some operations, where Flax's `dtype=` narrows a layer's result too."""
    return f"x.astype(jnp.{dtype})"


def _shown(argument: Any) -> str:
    if _is_tensor(argument):
        return f"tensor{argument}"
    if isinstance(argument, dict):
        return ":".join("" if x is None else _shown(x) for x in argument.values()).removesuffix(":")
    if isinstance(argument, tuple):
        return f"({', '.join(map(_shown, argument))}{',' * (len(argument) == 1)})"
    return argument if argument == "..." else repr(argument)


def _named(call: TorchCall) -> tuple[Trap, inspect.BoundArguments] | None:
    """Return the trap of a call with its arguments, or None if the table has no such overload."""
    trap = TRAPS.get(call.location.operation) if call.location else None
    if trap is None or call.kwargs is None:
        return None
    try:
        return trap, inspect.signature(trap.write).bind(*call.args, **call.kwargs)
    except TypeError:
        return None


def fix_for(call: TorchCall, jax_shapes: Collection[tuple[int, ...]] = ()) -> str:
    """Return the code, with the layout that it is for. `jax_shapes` are those that `x` has in the port."""
    if (bound_trap := _named(call)) is None:
        return ""
    trap, bound = bound_trap
    code = trap.write(*bound.args, **bound.kwargs)
    shape = tuple(next(iter(bound.arguments.values())))
    if not code:
        return ""
    if trap.channels_last:
        return f"{code}  # with the channels last" if len(shape) > 2 else code
    if trap.names_axes and jax_shapes and shape not in jax_shapes:
        return f"{code}  # if x has torch's shape, {shape}"
    return code


def epsilon_of(call: TorchCall) -> float | None:
    """Return the `eps` of a call of a norm."""
    if (bound_trap := _named(call)) is None:
        return None
    _, bound = bound_trap
    bound.apply_defaults()
    eps = bound.arguments.get("eps")
    return eps if isinstance(eps, float) else None


class RunnableFix(NamedTuple):
    """A fix that needs only arrays. `operands` has torch's shape of each, by its name in the code."""

    code: str
    operands: dict[str, Shape]
    channels_last: bool

    def _evaluate(self, *arrays: jax.Array) -> jax.Array:
        names: dict[str, object] = {
            "__builtins__": {"bool": bool},
            "jax": jax,
            "jnp": jnp,
            "jaxgrad": jaxgrad,
        }
        for (name, shape), array in zip(self.operands.items(), arrays, strict=True):
            is_in_jaxs_layout = self.channels_last and array.ndim == len(shape)
            names[name] = array if is_in_jaxs_layout else array.reshape(shape)
        result = eval(self.code, names)
        if not isinstance(result, jax.Array):
            raise TypeError("the fix has several results")
        return result

    def run(self, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return its result in float64, or None if these are not its operands."""
        with in_float64_mode(), contextlib.suppress(*_MISFITS):
            return np.asarray(self._evaluate(*map(jnp.asarray, arrays)))
        return None

    def gradients(self, arrays: Sequence[np.ndarray], cotangent: np.ndarray) -> list[np.ndarray]:
        """Return those of its float operands, or none if these are not its operands and its cotangent."""
        with in_float64_mode(), contextlib.suppress(*_MISFITS):
            result, pullback = jax.vjp(self._evaluate, *map(jnp.asarray, arrays))
            gradients = pullback(jnp.asarray(cotangent, result.dtype).reshape(result.shape))
            return [np.asarray(x) for x in gradients if x.dtype == float]
        return []


def _is_harmless(argument: object) -> bool:
    """A recording may come from anywhere, so no text of its own may become code."""
    if isinstance(argument, dict):
        return all(map(_is_harmless, argument.values()))
    if isinstance(argument, list | tuple):
        return all(map(_is_harmless, argument))
    if isinstance(argument, str):
        return argument.isidentifier() or argument == "..."
    return argument is None or isinstance(argument, int | float)


def runnable(call: TorchCall) -> RunnableFix | None:
    """Return the fix of a call, unless it has none, or that builds a layer."""
    if not _is_harmless((call.args, call.kwargs)) or (bound_trap := _named(call)) is None:
        return None
    trap, bound = bound_trap
    code = trap.write(*bound.args, **bound.kwargs)
    (_, first), *others = bound.arguments.items()
    tensors = {"x": first} | {name.removeprefix("attn_"): x for name, x in others if _is_tensor(x)}
    tensors |= {"ids": first, "table": tensors.get("weight", [])}  # An embedding's fix calls them so.
    used = set(compile(code or "None", "<fix>", "eval").co_names)
    if not code or not used.isdisjoint(["rngs", "theta", "BatchNorm"]):
        return None
    operands = {name: shape for name, shape in tensors.items() if name in used}
    return RunnableFix(code, operands, trap.channels_last)


def arguments_of(call: TorchCall) -> str:
    """Return a call's arguments as text. Where their names are known, those with defaults are left out."""
    if (bound_trap := _named(call)) is None:
        named = [f"{key}={_shown(x)}" for key, x in (call.kwargs or {}).items()]
        return ", ".join([*map(_shown, call.args), *named])
    _, bound = bound_trap
    (_, first), *others = bound.arguments.items()
    changed = [f"{key}={_shown(x)}" for key, x in others if x != bound.signature.parameters[key].default]
    return ", ".join([_shown(first), *changed])
