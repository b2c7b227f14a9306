"""Comparing the random draws of two models."""

import math
from collections.abc import Callable, Sequence

from jaxgrad.parity._float64.draws import Draw
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import as_consequence
from jaxgrad.parity._model.jax_side import JaxPass
from jaxgrad.parity._model.settings import wrong_settings


def is_comparable(theirs: Sequence[Draw], ours: Sequence[Draw]) -> bool:
    """Whether the pinned values mean the same on both sides. A mask that is made of uniform draws may not."""
    their_kinds = {draw.kind for draw in theirs}
    our_kinds = {draw.kind for draw in ours}
    if "other" in their_kinds | our_kinds:
        return False
    both_draw = bool(theirs and ours)
    return not (both_draw and "uniform" in their_kinds ^ our_kinds)


def _rate(draw: Draw) -> float | None:
    return None if draw.keep is None else round(1 - draw.keep, 5)


def _is_flax_attention(theirs: Draw, ours: Draw) -> bool:
    return len(ours.shape) == 4 and ours.shape[:2] == (1, 1) and ours.shape[2:] == theirs.shape[-2:]


def _masks(draws: Sequence[Draw]) -> list[Draw]:
    return [draw for draw in draws if draw.kind == "bernoulli" and draw.keep != 1]


def _has_same_rate(a: Draw, b: Draw) -> bool:
    return None in (a.keep, b.keep) or _rate(a) == _rate(b)


def _has_same_size(a: Draw, b: Draw) -> bool:
    return math.prod(a.shape) == math.prod(b.shape)


def _pair_off(theirs: list[Draw], ours: list[Draw], fits: Callable[[Draw, Draw], bool]) -> bool:
    """Remove the pairs that have one rate and that fit, and return whether there were any."""
    count = len(theirs)
    for draw in list(theirs):
        for other in ours:
            if _has_same_rate(draw, other) and fits(draw, other):
                theirs.remove(draw)
                ours.remove(other)
                break
    return len(theirs) < count


def compare_draws(
    theirs: Sequence[Draw], ours: Sequence[Draw], where: str, notes: list[str]
) -> list[Finding]:
    """At most one fault: the first dropout that one side lacks, or has with another rate or mask."""
    if any(draw.kind == "uniform" for draw in (*theirs, *ours)):
        return []  # The rate of such a mask shows only in the numbers.
    only_torch = _masks(theirs)
    only_jax = _masks(ours)
    _pair_off(only_torch, only_jax, _has_same_size)
    if _pair_off(only_torch, only_jax, _is_flax_attention):
        notes.append(
            "Flax's attention uses one dropout mask for all examples and heads: "
            "broadcast_dropout=False is torch's"
        )
    if only_torch and only_jax and _has_same_rate(only_torch[0], only_jax[0]):
        detail = f"Its mask has the shape {only_torch[0].shape} in torch, but {only_jax[0].shape} in JAX."
    elif only_torch and only_jax:
        detail = f"Its rate is {_rate(only_torch[0])} in torch, but {_rate(only_jax[0])} in JAX."
    elif only_torch or only_jax:
        side = "torch" if only_torch else "JAX"
        draw = (only_torch or only_jax)[0]
        detail = f"Only {side} has it, at the rate {_rate(draw)} and with the shape {draw.shape}."
    else:
        return []
    layer = only_torch[0].layer if only_torch else ""
    return [Finding(layer or "the model", f"dropout{where}", "fault", detail=detail, question="form")]


def weigh_randomness(
    findings: list[Finding], whole: JaxPass, ours: list[Draw] | None, where: str, notes: list[str]
) -> list[Finding] | None:
    """The findings that replace these, if the two sides' draws account for them.

    `ours` is None for a model that cannot be traced, whose draws are unknown.
    """
    theirs = whole.given.draws
    can_compare = not theirs if ours is None else is_comparable(theirs, ours)
    if not can_compare and any(finding.status == "fault" for finding in findings):
        detail = (
            "The two sides draw their random numbers in ways that cannot be made equal. Draw them with "
            "bernoulli on both, in a model that can be traced, or check with the randomness turned off."
        )
        return [Finding("the model", f"randomness{where}", "noise", detail=detail)]
    if ours is not None and (wrong := compare_draws(theirs, ours, where, notes)):
        # Where the layers have the same name, their settings say it more exactly.
        wrong = list(wrong_settings(whole.pairing, whole.runner.flax, random=True)) or wrong
        return wrong + [as_consequence(finding) for finding in findings]
    if theirs:
        notes.append("dropout was compared by its rate, its mask's shape and its place, with nothing dropped")
    return None
