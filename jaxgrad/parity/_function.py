"""Running a function and its derivatives, in torch and in JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._checks import check_choice
from jaxgrad.parity import _noise
from jaxgrad.parity._arrays import (
    as_numpy,
    for_jax,
    for_torch,
    jax_precision,
    pairing,
    random_like,
    torch_gradients,
)
from jaxgrad.parity._compare import named_leaves
from jaxgrad.parity._noise import is_inexact
from jaxgrad.parity._recording import Entry, Recording
from jaxgrad.port._torch import require

Results = dict[tuple[str, str], np.ndarray]
_KINKS = np.array([0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 6.0, 3.0, -3.0])
_SIGNS = {"gradient": 1, "gradient for the negated cotangent": -1}
_TRIALS = 4


def _floats(inputs: Any) -> dict[str, int]:
    """The names of the leaves that have a gradient, and their positions among all leaves."""
    leaves = enumerate(jax.tree.leaves_with_path(inputs))
    return {"inputs" + jax.tree_util.keystr(path): i for i, (path, x) in leaves if is_inexact(x)}


def _with_leaves(inputs: Any, new: list[Any]) -> Any:
    """`inputs`, with `new` in place of the leaves that are floating-point NumPy arrays."""
    replacements = iter(new)
    return jax.tree.map(lambda x: next(replacements) if is_inexact(x) else x, inputs)


def _run_torch(fn: Callable[..., Any], case: dict[str, Any], order: int) -> Results:
    names, leaves = _floats(case["inputs"]), jax.tree.leaves(case["inputs"])
    xs = [for_torch(leaves[i]).requires_grad_(order > 0) for i in names.values()]
    with require().enable_grad():
        outputs = named_leaves(
            fn(*for_torch(_with_leaves(case["inputs"], [x.clone() for x in xs]))), "output"
        )
        results: Results = {(name, "value"): np.asarray(as_numpy(y)) for name, y in outputs.items()}
        for (name, _), value in results.items():
            if value.dtype.kind in "OUS":
                raise TypeError(f"torch_fn's {name} is not an array or a number")
        if not order or not case.get("cotangents"):
            return results
        ys = [require().as_tensor(outputs[name]) for name in case["cotangents"]]
        cotangents, curvatures = (
            [
                for_torch(case[key][name], y.device).to(y.dtype)
                for name, y in zip(case["cotangents"], ys, strict=True)
            ]
            for key in ("cotangents", "curvatures")
        )
        for what, sign in _SIGNS.items():
            grads = torch_gradients(ys, [sign * c for c in cotangents], xs)
            results |= {(f"grad({name})", what): as_numpy(g) for name, g in zip(names, grads, strict=True)}
        if order == 2:
            # The cotangent depends on the output, so that the second pass goes through the function again.
            moving = [
                c + d * y.masked_fill(~y.isfinite(), 0)
                for c, d, y in zip(cotangents, curvatures, ys, strict=True)
            ]
            first = torch_gradients(ys, moving, xs, again=True)
            second = torch_gradients(first, [for_torch(case["directions"][name]) for name in names], xs)
            results |= {
                (f"grad2({name})", "second derivative"): as_numpy(g)
                for name, g in zip(names, second, strict=True)
            }
    return results


def _run_jax(fn: Callable[..., Any], case: dict[str, Any], order: int) -> Results:
    names, leaves = _floats(case["inputs"]), jax.tree.leaves(case["inputs"])
    xs, cotangents = [jnp.array(leaves[i]) for i in names.values()], case["cotangents"]

    def outputs(xs: list[Any]) -> dict[str, Any]:
        return named_leaves(fn(*for_jax(_with_leaves(case["inputs"], xs))), "output")

    results: Results = {(name, "value"): np.asarray(y) for name, y in outputs(xs).items()}
    values: dict[str, Any] = {name: results.get((name, "value")) for name in cotangents}
    if not cotangents or any(
        not is_inexact(y)
        or np.shape(y) != cotangents[name].shape
        or np.iscomplexobj(y) != np.iscomplexobj(cotangents[name])
        for name, y in values.items()
    ):
        return results

    def gradient(xs: list[Any], cotangent: Callable[[str, Any], Any]) -> list[Any]:
        """In torch's convention, as is `cotangent(name, output)`."""
        ys, pullback = jax.vjp(
            lambda xs: {name: jnp.asarray(y) for name, y in outputs(xs).items() if name in cotangents}, xs
        )
        return [
            g.conj()
            for g in pullback({name: jnp.conj(cotangent(name, y)).astype(y.dtype) for name, y in ys.items()})[
                0
            ]
        ]

    for what, sign in _SIGNS.items():
        grads = gradient(xs, lambda name, y, sign=sign: sign * cotangents[name])  # type: ignore[misc]
        results |= {(f"grad({name})", what): np.asarray(g) for name, g in zip(names, grads, strict=True)}

    def along_directions(xs: list[Any]) -> Any:
        first = gradient(
            xs, lambda name, y: cotangents[name] + case["curvatures"][name] * jnp.where(jnp.isfinite(y), y, 0)
        )
        return sum(pairing(g, case["directions"][name]) for name, g in zip(names, first, strict=True))

    if order == 2:
        second = jax.grad(along_directions)(xs)
        results |= {
            (f"grad2({n})", "second derivative"): np.asarray(g.conj())
            for n, g in zip(names, second, strict=True)
        }
    return results


def _probes(inputs: Any) -> Iterator[Any]:
    """Inputs made of kinks. Neighbours are equal and so are all inputs, which makes ties."""
    sizes = [x.size for x in jax.tree.leaves(inputs) if is_inexact(x)]

    def probe(x: Any, shift: int) -> Any:
        if not is_inexact(x):
            return x
        return _KINKS[(np.arange(x.size) // 2 + shift) % len(_KINKS)].reshape(x.shape).astype(x.dtype)

    for shift in range(0 if not sizes else len(_KINKS) if min(sizes) < 2 * len(_KINKS) else 2):
        yield jax.tree.map(lambda x, shift=shift: probe(x, shift), inputs)


def _case(
    fn: Callable[..., Any], label: str, inputs: Any, order: int, rng: np.random.Generator
) -> dict[str, Any]:
    values = _noise.repeatable(lambda: _run_torch(fn, {"inputs": inputs}, 0), lambda results: results)
    if values is None:
        raise ValueError(
            "torch_fn gives different results for the same inputs: turn off dropout and other randomness"
        )
    names, leaves = _floats(inputs), jax.tree.leaves(inputs)
    floats = {name: y for (name, _), y in values.items() if is_inexact(y) and order and names}
    return {
        "label": label,
        "inputs": inputs,
        "cotangents": {name: random_like(y, rng) for name, y in floats.items()},
        "curvatures": {
            name: np.asarray(_noise.wide(random_like(y, rng)) / (_noise.scale_of(y) or 1)).astype(y.dtype)
            for name, y in floats.items()
        },
        "directions": {name: random_like(leaves[i], rng) for name, i in names.items()},
    }


def record(
    torch_fn: Callable[..., Any], *inputs: Any, order: int = 1, probes: bool = False, seed: int = 0
) -> Recording:
    """Run the torch side of `check`, which describes the arguments, for `replay` to compare with later."""
    check_choice("order", order, (0, 1, 2))
    rng, inputs, entries = np.random.default_rng(seed), as_numpy(inputs), []
    with require().random.fork_rng(devices=[]):
        cases = [_case(torch_fn, "", inputs, order, rng)]
        if probes:
            cases += [
                _case(torch_fn, f" at kinks, probe {i}", x, order, rng)
                for i, x in enumerate(_probes(inputs), 1)
            ]
        usual: dict[Any, float] = {}
        for case in cases:
            results = _run_torch(torch_fn, case, order)
            moved = (jax.tree.map(lambda x, t=t: _noise.jitter(x, t), case) for t in range(_TRIALS))
            exact = functools.partial(_run_torch, torch_fn, _noise.in_float64(case), order)
            allowed = _noise.allowances(
                results, (_run_torch(torch_fn, other, order) for other in moved), exact
            )
            for key, value in results.items():
                limit = allowed[key]
                size = max(_noise.scale_of(value), usual.setdefault(key, _noise.scale_of(value)))
                if case["label"] and is_inexact(value):
                    # Jitter leaves kinks alone and so measures little here, but a wrong slope is a gross
                    # error.
                    limit = max(limit, size * _noise.epsilon(value.dtype) ** 0.5)
                entries.append(Entry(key[0], key[1] + case["label"], None, value, limit))
    return Recording("function", f"torch {require().__version__}", {"order": order, "cases": cases}, entries)


def replay_function(recording: Recording, jax_fn: Callable[..., Any]) -> list[Entry]:
    with jax_precision(recording.given):
        return [
            Entry(name, what + case["label"], None, value, 0.0)
            for case in recording.given["cases"]
            for (name, what), value in _run_jax(jax_fn, case, recording.given["order"]).items()
        ]
