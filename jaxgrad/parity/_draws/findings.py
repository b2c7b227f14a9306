"""What the pairing of the draws says about a port.

`Replay` has paired each *request*, which is a draw of JAX's, with a draw of torch's where it could. A port is
at fault if a pair has different parameters, if it uses a key twice, or if a draw that matters has no partner.
Randomness that cannot be replayed at all leaves the results unresolved, unless they agree anyway.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxgrad.parity._draws.draw import COMPILED, UNREPEATABLE, Draw, outcomes
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.partners import Request, shape_for
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._judge.finding import Finding, with_hint
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Kind
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._pipeline import Ledger

UsedKeys = dict[bytes, tuple[Request, Draw | None]]
"""The keys of a loop's earlier steps, each with what torch drew in its place."""
_NEW_KEY = "Split the key, or fold a counter into it."
_DRAW_WITH_TORCH = "Draw it with torch's own functions, or pass it in as an input."
_MATH_ATTENTION = "Run it inside `with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)`."
_NO_CUDNN = "Run it with `torch.backends.cudnn.enabled = False`."
# For the kernels that draw inside, the setting with which torch draws in the open.
_IN_THE_OPEN = {
    "_scaled_dot_product_flash_attention": _MATH_ATTENTION,
    "_scaled_dot_product_efficient_attention": _MATH_ATTENTION,
    "_scaled_dot_product_cudnn_attention": _MATH_ATTENTION,
    "_scaled_dot_product_fused_attention_overrideable": _MATH_ATTENTION,
    "_cudnn_rnn": _NO_CUDNN,
    "miopen_rnn": _NO_CUDNN,
    COMPILED: "Run it without `torch.compile` and without CUDA graphs.",
}
_PARAMETERS = {
    "probabilities": "A category's probability",
    "low": "Its range's start",
    "high": "Its range's end",
}


def _is_dropout(draw: Draw | None) -> bool:
    return draw is not None and draw.location is not None and "dropout" in draw.location.operation


def _fault(detail: str, draw: Draw | None, call: RandomCall | None, fix: str = "") -> Finding:
    torch_at = None if draw is None else draw.location
    jax_at = None if call is None else call.location
    return Finding(
        torch_at.layer if torch_at else "",
        "dropout" if _is_dropout(draw) else "a random draw",
        "fault",
        detail=detail,
        question="form",
        torch_at=torch_at,
        jax_at=jax_at,
        fix=fix,
        suspects=tuple(at for at in (jax_at, torch_at) if at),
        kind=Kind.DRAW,
    )


def _described(draw: Draw | Request) -> str:
    text = f"{draw.distribution} numbers of the shape {draw.shape}"
    probability = draw.parameters.get("probability")
    if probability is not None and not probability.ndim:
        text += f" with the probability {probability:.6g}"
    return text


def _wrong_parameters(replay: Replay) -> Iterator[Finding]:
    for request, partner in replay.partners.items():
        if partner.difference is None:
            continue
        name, in_torch, in_jax = partner.difference
        subject = _PARAMETERS.get(name, f"Its {name}")
        if name == "probability" and _is_dropout(partner.draw):  # Its rate is the chance of dropping.
            subject = "Its rate"
            in_torch = 1 - in_torch
            in_jax = 1 - in_jax
        detail = f"{subject} is {in_torch:.5g} in torch, but {in_jax:.5g} in JAX."
        yield _fault(detail, partner.draw, request.call)


def _keys_of(request: Request) -> list[bytes]:
    """Under `vmap` a draw has several."""
    return [row.tobytes() for row in request.key.reshape(-1, request.key.shape[-1])]


def _drawn_again(request: Request, unpaired: list[Draw]) -> Iterator[Finding]:
    """Drawing the same again is right if torch uses one draw twice, and then none of its draws is left."""
    if not request.again:
        return
    for draw in unpaired:
        if math.prod(shape_for(draw, request.distribution) or [0]) == _size(request):
            elsewhere = [again for again in request.again if again.callers != request.call.callers]
            yield _fault(_used_twice(request), draw, (elsewhere or request.again)[0])
            return


def _repeats_an_earlier_step(key: bytes, draw: Draw, earlier: UsedKeys) -> bool:
    if key not in earlier:
        return False
    _, earlier_draw = earlier[key]
    # A torch loop that seeds each step anew draws the same again too.
    return earlier_draw is None or not np.array_equal(earlier_draw.values, draw.values)


def _reused_keys(replay: Replay, earlier: UsedKeys) -> Iterator[Finding]:
    unpaired, _ = replay.unpaired()
    first_use: dict[bytes, Request] = {}
    for request in replay.requests:
        yield from _drawn_again(request, unpaired)
        draw = replay.partners[request].draw if request in replay.partners else None
        keys = _keys_of(request)
        if len(set(keys)) < len(keys):
            yield _fault(f"The members of a `vmap` draw with the same key. {_NEW_KEY}", draw, request.call)
        if draw is None:
            continue
        for key in keys:
            if first_use.setdefault(key, request) is not request:
                yield _fault(_used_twice(first_use[key]), draw, request.call)
            if _repeats_an_earlier_step(key, draw, earlier):
                detail = f"JAX draws with the key of an earlier step, and so repeats its numbers. {_NEW_KEY}"
                yield _fault(detail, draw, request.call)


def _used_twice(first: Request) -> str:
    where = f" at {first.call.location}" if first.call.location else ""
    return f"JAX has already drawn with this key{where}, while torch draws independent numbers. {_NEW_KEY}"


def _size(request: Request) -> int:
    return math.prod(request.shape)


def _shows_one_outcome(distribution: str, draw: Draw | Request, values: np.ndarray) -> bool:
    """Return whether results that agree may do so by luck, as they do when LayerDrop drops nothing."""
    discrete = outcomes(distribution, draw.parameters, values)
    return discrete is not None and (len(np.unique(discrete)) == 1 or discrete.size <= 2)


def _earliest_in_doubt(replay: Replay, draw: Draw) -> Draw:
    """Return the draw that JAX lacks. After it, each of JAX's draws has taken the one before its own."""
    partners = {partner.draw: partner for partner in replay.partners.values()}
    for other in replay.torch_draws[: replay.torch_draws.index(draw)]:
        is_alike = (other.distribution, other.shape) == (draw.distribution, draw.shape)
        if is_alike and other.operand is not None and other in partners and not partners[other].closeness:
            return other
    return draw


def _earliest_extra(replay: Replay, request: Request) -> Request:
    for other, partner in replay.partners.items():
        is_alike = (other.distribution, other.shape) == (request.distribution, request.shape)
        if is_alike and partner.draw.operand is not None and other.call.operand and not partner.closeness:
            return min(other, request, key=replay.requests.index)
    return request


def _mismatch(draw: Draw, request: Request) -> Finding:
    shape = shape_for(draw, request.distribution)
    if shape is None:
        return _fault(f"torch draws {_described(draw)}, and JAX {_described(request)}.", draw, request.call)
    detail = f"It has the shape {shape} in torch, but {request.shape} in JAX."
    if max(math.prod(shape), _size(request)) % min(math.prod(shape), _size(request)) == 0:
        side = "JAX" if _size(request) < math.prod(shape) else "torch"
        detail += f" So {side} shares its numbers over an axis."
    is_flaxs_default = request.call.is_attention and set(request.shape[:-2]) == {1}
    return _fault(detail, draw, request.call, "broadcast_dropout=False" if is_flaxs_default else "")


def _suspicious_leftovers(
    replay: Replay, do_results_differ: bool, is_data_given: bool
) -> tuple[list[Draw], list[Request]]:
    """Return those of torch's and of JAX's draws without a partner that may matter."""
    draws, requests = replay.unpaired()
    if replay.are_extras_idle:
        requests = []
    if do_results_differ:
        return draws, requests
    # The results agree, so a draw that took several values has shown that it changes nothing.
    doubtful = []
    for draw in draws:
        is_in_the_batch = draw.is_data and (is_data_given or not draw.is_branch)
        if not is_in_the_batch and _shows_one_outcome(draw.distribution, draw, draw.values):
            doubtful.append(draw)
    return doubtful, [x for x in requests if _shows_one_outcome(x.distribution, x, x.own_values())]


def _meant_for(request: Request, draws: list[Draw]) -> Draw | None:
    """Return the draw that the request was probably meant to be: one of its size, or of its distribution."""

    def unlikeness(draw: Draw) -> tuple[bool, bool, bool]:
        return draw.is_data, draw.values.size != _size(request), not shape_for(draw, request.distribution)

    if not draws:
        return None
    likeliest = min(draws, key=unlikeness)
    _, has_other_size, has_other_distribution = unlikeness(likeliest)
    return None if has_other_size and has_other_distribution else likeliest


def _without_partner(replay: Replay, do_results_differ: bool, is_data_given: bool) -> Iterator[Finding]:
    draws, requests = _suspicious_leftovers(replay, do_results_differ, is_data_given)
    for request in requests:
        if (meant := _meant_for(request, draws)) is not None:
            draws.remove(meant)
            yield _mismatch(meant, request)
        else:
            request = _earliest_extra(replay, request)
            yield _fault(f"Only JAX draws here: {_described(request)}.", None, request.call)
    for draw in draws:
        if not (draw.is_data and do_results_differ):  # `_hints` mentions those.
            draw = _earliest_in_doubt(replay, draw)
            yield _fault(f"Only torch draws here: {_described(draw)}.", draw, None)


def _hints(replay: Replay, is_data_given: bool) -> Iterator[str]:
    """Yield what may be right, and yet may be why the results differ."""
    for request, partner in replay.partners.items():
        torch_scaling = partner.draw.scaling
        where = partner.draw.location or "a draw"
        if torch_scaling and request.scaling and not np.allclose(torch_scaling, request.scaling):
            ranges = [f"{low:.5g} to {low + scale:.5g}" for low, scale in (torch_scaling, request.scaling)]
            yield f"The range of {where} is {ranges[0]} in torch, and {ranges[1]} in JAX."
        if partner.is_mirrored:
            yield f"At {where}, JAX's probability is 1 minus torch's, so its mask was taken as the opposite."
    for draw in replay.unpaired()[0]:
        if draw.is_data and not is_data_given:
            yield (
                f"JAX does not make torch's draw at {draw.location}, so its batch has to hold those numbers."
            )


def _hidden_in_torch(replay: Replay) -> Finding | None:
    # A kernel that draws inside comes first. It may have made the other draws too, as cuDNN draws its seed.
    hidden = [draw for draw in replay.unknown if draw.source in _IN_THE_OPEN]
    hidden += [draw for draw in replay.unknown if not draw.is_data]
    if not hidden:
        return None
    source = hidden[0].source
    detail = f"torch's side takes random numbers from {source}, which cannot be replayed."
    return _fault(f"{detail} {_IN_THE_OPEN.get(source, _DRAW_WITH_TORCH)}", hidden[0], None)


def _obstacle(replay: Replay, calls: Sequence[RandomCall] | None) -> Finding | None:
    """Return the randomness that keeps the two sides from being given the same numbers."""
    if (hidden := _hidden_in_torch(replay)) is not None:
        return hidden
    draws, requests = replay.unpaired()
    if calls is None and draws:
        detail = "The port cannot be traced, so it cannot be given torch's draws. Make it work under jax.jit."
        return _fault(detail, draws[0], None)
    unknown_calls = [call for call in calls or () if not call.distribution]
    if unknown_calls and (draws or replay.unknown):
        detail = (
            "This draw of JAX's cannot be given torch's numbers. Use another function of jax.random, "
            "outside any shard_map, or pass the numbers in as an input."
        )
        return _fault(detail, None, unknown_calls[0])
    if replay.unknown and requests:
        detail = f"The loop takes random numbers from {replay.unknown[0].source}, which cannot be replayed."
        return _fault(f"{detail} {_DRAW_WITH_TORCH}", replay.unknown[0], None)
    return None


def _each_line_once(faults: list[Finding]) -> list[Finding]:
    def line(finding: Finding) -> tuple[object, ...]:
        return tuple(at and (at.file, at.line) for at in (finding.torch_at, finding.jax_at))

    counts = collections.Counter(map(line, faults))
    once = []
    for fault in faults:
        if (count := counts.pop(line(fault), 0)) > 0:
            once.append(with_hint(fault, f"This happens {count} times." if count > 1 else ""))
    return once


def _is_in_doubt(replay: Replay, findings: list[Finding]) -> bool:
    """Return whether randomness that was not replayed may have changed a result."""
    if any(finding.status in ("fault", "noise") for finding in findings):
        return True
    return any(draw.distribution == UNREPEATABLE for draw in replay.unknown)


def _faults(replay: Replay, findings: list[Finding], earlier: UsedKeys, is_data_given: bool) -> list[Finding]:
    faults = [*_reused_keys(replay, earlier), *_wrong_parameters(replay)]
    if faults:  # A key that is used twice leaves a draw of torch's over, which is no second fault.
        return faults
    do_results_differ = any(finding.status == "fault" for finding in findings)
    return list(_without_partner(replay, do_results_differ, is_data_given))


def _note_what_was_replayed(replay: Replay, report: Report) -> None:
    for request, partner in replay.partners.items():
        draw = partner.draw
        if draw.is_branch and "probability" in request.parameters.keys() - draw.parameters.keys():
            report.unchecked.append(f"the threshold of the draw at {draw.location}, which only Python sees")
    if replay.partners:
        report.notes.append("the port was given torch's random draws")


def _with_hints(replay: Replay, findings: list[Finding], is_data_given: bool) -> list[Finding]:
    """The first fault gets the first two hints."""
    findings = list(findings)
    for i, finding in enumerate(findings):
        if finding.status == "fault":
            hints = list(dict.fromkeys(_hints(replay, is_data_given)))
            findings[i] = with_hint(finding, " ".join(hints[:2]))
            break
    return findings


def judge_draws(
    replay: Replay,
    calls: Sequence[RandomCall] | None,
    findings: list[Finding],
    ledger: Ledger | Report,
    *,
    name: str = WHOLE_MODEL,
    where: str = "",
    step: int | None = None,
    earlier: UsedKeys | None = None,
    is_data_given: bool = False,
) -> tuple[list[Finding], list[Finding]]:
    """Return what is wrong with the draws, and `findings` with any hint that the draws give.

    Args:
        replay: Of the pass or the step.
        calls: The port's, or None if it cannot be traced.
        findings: On its results.
        ledger: It is told what could not be checked.
        name: Of a fault that is in no layer.
        where: Names the pass.
        step: Names the step.
        earlier: The keys of a loop's earlier steps. Those of this step are added.
        is_data_given: The port gets the model's own inputs, with all that the loop has drawn into them.
    """
    report = ledger.report if isinstance(ledger, Ledger) else ledger
    wrong = []
    obstacle = _obstacle(replay, calls)
    if obstacle is None:
        wrong = _faults(replay, findings, earlier or {}, is_data_given)
    elif _is_in_doubt(replay, findings):
        wrong = [dataclasses.replace(obstacle, what="randomness", status="noise", kind=Kind.RANDOMNESS)]
    else:
        report.unchecked.append(f"randomness{where} that changed no result this time. {obstacle.detail}")
    if earlier is not None:
        for request, partner in replay.partners.items():
            earlier.update(dict.fromkeys(_keys_of(request), (request, partner.draw)))
    if not wrong:
        _note_what_was_replayed(replay, report)
        return [], _with_hints(replay, findings, is_data_given)
    labelled = []
    for fault in _each_line_once(wrong):
        labelled.append(
            dataclasses.replace(fault, name=fault.name or name, what=fault.what + where, step=step)
        )
    return labelled, findings
