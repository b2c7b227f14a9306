"""What a report says about random draws. Each doubt ends with what would settle it."""

import math
from collections.abc import Iterator

import numpy as np

from jaxgrad.parity._draws.draw import COMPILED, Draw
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.merging import Merge
from jaxgrad.parity._draws.outcomes import MOST_BRANCHES, outcomes_of
from jaxgrad.parity._draws.partners import Partner, Request

_NEW_KEY = "Split the key, or fold a counter into it."
_AS_INPUT = "or pass the numbers in as an input on both sides."
_DRAW_WITH_TORCH = "Draw it with torch's own functions, or pass it in as an input."
_MATH_ATTENTION = "Run it inside `with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)`."
_NO_CUDNN = "Run it with `torch.backends.cudnn.enabled = False`."
IN_THE_OPEN = {
    "_scaled_dot_product_flash_attention": _MATH_ATTENTION,
    "_scaled_dot_product_efficient_attention": _MATH_ATTENTION,
    "_scaled_dot_product_cudnn_attention": _MATH_ATTENTION,
    "_scaled_dot_product_fused_attention_overrideable": _MATH_ATTENTION,
    "_cudnn_rnn": _NO_CUDNN,
    "miopen_rnn": _NO_CUDNN,
    COMPILED: "Run it without `torch.compile` and without CUDA graphs.",
}
"""For the kernels that draw inside, the setting with which torch draws in the open."""
_PARAMETERS = {
    "probabilities": "A category's probability",
    "low": "Its range's start",
    "high": "Its range's end",
}


def is_dropout(draw: Draw | None) -> bool:
    return draw is not None and draw.location is not None and "dropout" in draw.location.operation


def described(draw: Draw | Request) -> str:
    text = f"{draw.distribution} numbers of the shape {draw.shape}"
    if isinstance(draw, Request) and draw.call.function not in (draw.distribution, "randint"):
        text = f"numbers of the shape {draw.shape} in `jax.random.{draw.call.function}`"
    probability = draw.parameters.get("probability")
    if probability is not None and not probability.ndim:
        text += f" with the probability {probability:.6g}"
    return text


# Faults

SAME_KEY_IN_VMAP = f"The members of a `vmap` draw with the same key. {_NEW_KEY}"
KEY_OF_EARLIER_STEP = f"JAX draws with the key of an earlier step, and so repeats its numbers. {_NEW_KEY}"
FIXED_KEY = (
    "JAX's key here is the same in every call, so the port always draws the same numbers, while torch draws "
    "new ones. Derive it from a key that the caller gives, or from a state that each call advances."
)


def used_twice(first: Request) -> str:
    where = f" at {first.call.location}" if first.call.location else ""
    return f"JAX has already drawn with this key{where}, while torch draws independent numbers. {_NEW_KEY}"


def difference(partner: Partner) -> str:
    assert partner.difference is not None
    name, in_torch, in_jax = partner.difference
    subject = _PARAMETERS.get(name, f"Its {name}")
    if name == "probability" and is_dropout(partner.draw):  # Its rate is the chance of dropping.
        subject = "Its rate"
        in_torch = 1 - in_torch
        in_jax = 1 - in_jax
    return f"{subject} is {in_torch:.5g} in torch, but {in_jax:.5g} in JAX."


def other_threshold(draw: Draw) -> str:
    return (
        f"torch draws {described(draw)}. JAX draws uniform numbers, and its results change between two that "
        "are on the same side of that probability. So it has another threshold."
    )


def other_distribution(draw: Draw, request: Request) -> str:
    return (
        f"torch draws {described(draw)}, and JAX {described(request)}. With torch's numbers in their place, "
        "the results agree."
    )


def shared(draw: Draw, request: Request) -> str:
    side = "JAX" if request.size < math.prod(draw.shape) else "torch"
    return (
        f"It has the shape {draw.shape} in torch, but {request.shape} in JAX. "
        f"So {side} shares its numbers over an axis."
    )


def unshared(request: Request) -> str:
    """Return the fix for numbers that are shared by a default of Flax's, if they are."""
    is_flaxs_default = request.call.is_attention and set(request.shape[:-2]) == {1}
    return "broadcast_dropout=False" if is_flaxs_default else ""


# Doubts

UNTRACEABLE = "The port cannot be traced, so it cannot be given torch's draws. Make it work under jax.jit."
_SHUFFLED_DATA = (
    "This permutation cannot be given torch's numbers. If a gradient goes through what it shuffles, index "
    "with `jax.random.permutation(key, length)` instead. Draw it outside any shard_map."
)
_JAX_NOT_REPLAYED = (
    "This draw of JAX's cannot be given torch's numbers. Use another function of jax.random, outside any "
    f"shard_map and without a gradient by its parameters, {_AS_INPUT}"
)
HIDDEN_THRESHOLD = (
    "What torch's code compares this number with could not be seen, so the two sides may branch at different "
    "rates. Compare the tensor itself, as in `if torch.rand([]) < rate`."
)
OTHER_THRESHOLDS = (
    "JAX's thresholds for these uniform numbers could not be shown to be torch's. Draw them in float32, and "
    "compare them with the same numbers as torch does."
)
OWN_THRESHOLD = (
    "JAX compares or clips this draw at a number that torch was not seen to, and nothing has had this "
    "outcome. Write that alike on both sides, in torch on the tensor itself."
)
UNSEEN = (
    "No pass has had this outcome, so the code for it has not been compared. Check that code by itself, "
    f"{_AS_INPUT}"
)
UNSEEN_EDGE = (
    "JAX's threshold cannot be read, and no step has had this outcome. Compare the uniform numbers directly, "
    "as in `uniform < rate`, or watch more steps."
)
REGROUPED = (
    "The two sides make these numbers in draws of different sizes. No way to group them that was tried gives "
    "torch's results, but the port may have another. Make the same draws as torch does, in the same order, "
    f"{_AS_INPUT}"
)
MANY_BRANCHES = (
    f"It picks one of more than {MOST_BRANCHES} branches, and only some have been compared. Check each "
    "branch by itself, with its index as an input."
)


def not_replayed(draw: Draw) -> str:
    advice = IN_THE_OPEN.get(draw.source, _DRAW_WITH_TORCH)
    return f"torch's side takes random numbers from {draw.source}, which cannot be replayed. {advice}"


def jax_not_replayed(call: RandomCall) -> str:
    return _SHUFFLED_DATA if call.function == "permutation" else _JAX_NOT_REPLAYED


def not_understood(draw: Draw, request: Request) -> str:
    advice = "Draw the same distribution and shape as torch does"
    if draw.distribution == "choice":
        advice = "torch draws without replacement, so use `jax.random.choice` with `replace=False` and `p=`"
    elif draw.distribution == "categorical" and request.call.function == "choice":
        advice = "Give `jax.random.choice` torch's probabilities as `p=`, with torch's shape and replacement"
    elif draw.distribution == "categorical":
        advice = "Use `jax.random.categorical`, with logits of the shape that torch has"
    return (
        f"torch draws {described(draw)}, and JAX {described(request)}. The check cannot tell whether the "
        f"port makes the one from the other. {advice}, {_AS_INPUT}"
    )


def merged(merge: Merge) -> str:
    one, two = ("JAX", "torch") if isinstance(merge.further, Draw) else ("torch", "JAX")
    return (
        f"{one} makes one draw that may stand for two of {two}'s, and the check cannot replay that. Make the "
        f"same draws as torch does, {_AS_INPUT}"
    )


def perhaps_equivalent(partner: Partner) -> str:
    return f"{difference(partner)} The port may make up for that. Give both the same parameters, {_AS_INPUT}"


def unread(partner: Partner) -> str:
    if partner.unread == "probabilities":
        advice = "Use `jax.random.categorical`, or take the `argmax` of `logits + gumbel` and of nothing else"
    else:
        advice = "Give the parameter the shape of the draw"
    return f"The {partner.unread} of JAX's draw could not be read, and so not compared. {advice}, {_AS_INPUT}"


def perhaps_missing(draw: Draw) -> str:
    return (
        f"Only torch draws here: {described(draw)}. The results agree, but that may be only because of how "
        "it fell. Make the same draw in the port, or take it out of torch's. In a loop, watch more steps."
    )


# Hints


def _range(draw: Draw | Request) -> tuple[float, float] | None:
    if draw.distribution == "integer" and not draw.parameters["low"].ndim:
        return float(draw.parameters["low"]), float(np.max(draw.parameters["high"]))
    if draw.distribution == "uniform" and draw.scaling is not None:
        low, width = draw.scaling
        return low, low + width
    return None


def hints_on_pair(request: Request, partner: Partner) -> Iterator[str]:
    draw = partner.draw
    where = draw.location or "a draw"
    in_torch = _range(draw)
    in_jax = _range(request)
    if in_torch and in_jax and not np.allclose(in_torch, in_jax):
        ranges = [f"{low:.5g} to {high:.5g}" for low, high in (in_torch, in_jax)]
        yield f"The range of {where} is {ranges[0]} in torch, and {ranges[1]} in JAX."
    if partner.is_mirrored and not partner.is_last_resort:
        yield f"At {where}, JAX's probability is 1 minus torch's, so its mask was taken as the opposite."
    if draw.is_forced:
        for outcome in outcomes_of(draw):
            if outcome.is_seen:
                yield f"In this pass, the draw at {where} was made to be {outcome.name}."


def not_in_batch(draw: Draw) -> str:
    return f"JAX does not make torch's draw at {draw.location}, so its batch has to hold those numbers."
