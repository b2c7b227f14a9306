"""`check`: record the torch function, run the port on the same inputs, and judge."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_choice
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._function.jax_side import FunctionReplay, Traces
from jaxgrad.parity._io.fields import Case
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._io.verdict import replayed
from jaxgrad.parity._judge.findings import checked_tolerance
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._pipeline import running
from jaxgrad.parity._process import exclusive
from jaxgrad.parity._trees import as_numpy

if TYPE_CHECKING:
    import torch


def memory_for(inputs: PyTree) -> int:
    """Return the least that a check needs: both sides' gradients, with their float64 runs and the noise."""
    return 12 * Sizes.of(x for x in jax.tree.leaves(inputs) if hasattr(x, "shape")).total


def _recorded(
    torch_fn: Callable[..., PyTree],
    inputs: tuple[PyTree, ...],
    order: int,
    probes: bool,
    seed: int,
    cotangents: PyTree | None,
    device: torch.device | str | None,
) -> tuple[Recording, Callable[[Case, str], Trace]]:
    """Return the recording, and what makes the traces that it still lacks."""
    require()
    from jaxgrad.parity._function.torch_side import on_device, record_function

    check_choice("order", order, (0, 1, 2))
    if not callable(torch_fn):
        raise TypeError(f"torch_fn must be a function, got {type(torch_fn).__name__}")
    if cotangents is not None and not order:
        raise ValueError("cotangents are for gradients, so order must be 1 or 2")
    fn = on_device(torch_fn, inputs, device)
    return record_function(fn, as_numpy(inputs), order, probes, seed, cotangents)


def replay_function(
    recording: Recording,
    fn: Callable[..., PyTree],
    tolerance: float | None,
    save: PathLike | None = None,
    trace_of: Traces | None = None,
) -> Report:
    def recorded(case: Case, backward_pass: str) -> Trace | None:
        stored = recording.traces.get((case["label"], backward_pass))
        return None if stored is None else Trace.from_stored(stored)

    port = FunctionReplay(recording, fn, is_kept=save is not None)
    report = replayed(recording, port.results, tolerance, save)
    return port.with_lines(port.with_draws(report), trace_of or recorded)


@exclusive
def record(
    torch_fn: Callable[..., PyTree],
    *inputs: PyTree,
    order: int = 1,
    probes: bool = False,
    seed: int = 0,
    cotangents: PyTree | None = None,
    device: torch.device | str | None = None,
) -> Recording:
    """Run the torch side of `check`, for `replay` to compare with later.

    Args:
        torch_fn: The reference.
        *inputs: NumPy arrays or pytrees of them.
        order: 0 for values only, 1 for gradients, 2 for second derivatives too.
        probes: Also try other sizes of the inputs, and the usual kinks, as `check` does.
        seed: For the cotangents and torch's random draws.
        cotangents: A nest like the float outputs, in torch's convention. The default is random ones.
        device: Where `torch_fn` gets its inputs, with the same default as in `check`.

    Examples:
        >>> recording = parity.record(torch.tanh, np.linspace(-2, 2, 8, dtype=np.float32))
        >>> parity.replay(recording, jnp.tanh).verdict
        'pass'
    """
    with running("record", memory_for(inputs)):
        recording, trace_of = _recorded(torch_fn, inputs, order, probes, seed, cotangents, device)
        disk = Disk()
        for case in recording.given["cases"]:
            for backward_pass in case["factors"]:
                # Without a trace the verdict stands, and says that it has no line.
                with contextlib.suppress(Exception):
                    trace = trace_of(case, backward_pass)
                    recording.traces[case["label"], backward_pass] = trace.stored(disk)
    return recording


@exclusive
def check(
    torch_fn: Callable[..., PyTree],
    jax_fn: Callable[..., PyTree],
    *inputs: PyTree,
    order: int = 1,
    probes: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
    cotangents: PyTree | None = None,
    device: torch.device | str | None = None,
) -> Report:
    """Compare two functions in structure, shapes, dtypes, values and derivatives.

    A failure names the line on each side at which they part. The port gets torch's random draws in place of
    its own.

    Args:
        torch_fn: The reference.
        jax_fn: The port.
        *inputs: NumPy arrays or pytrees of them. Integer arrays and Python values get no gradient. A JAX
            key goes to `torch_fn` only if that needs an argument in its place.
        order: 0 for values only, 1 for gradients, 2 for second derivatives too.
        probes: Also try the inputs much smaller and much larger, and inputs of the same shapes that are made
            of 0, ±1, other usual kinks, and ties.
        tolerance: Replaces the judge's rule with one bound on the results in their real dtype, relative to
            each tensor's largest element.
        seed: For the cotangents and torch's random draws.
        cotangents: A nest like the float outputs, in torch's convention. The default is random ones of both
            signs and three magnitudes.
        device: Where `torch_fn` gets its inputs. The default is the device of an input that is a tensor, or
            else that of `torch_fn`'s weights if it is a module, or else the CPU.

    Examples:
        >>> x = np.linspace(-2, 2, 8, dtype=np.float32)
        >>> parity.check(torch.abs, jnp.abs, x).verdict
        'pass'
        >>> parity.check(torch.abs, jnp.abs, x, probes=True).failures[0].label
        'grad(inputs[0]): gradient at kinks, probe 1'
    """
    checked_tolerance(tolerance)
    with running("check", memory_for(inputs)) as show:
        show("torch")
        recording, trace_of = _recorded(torch_fn, inputs, order, probes, seed, cotangents, device)
        show("JAX")
        return replay_function(recording, jax_fn, tolerance, trace_of=trace_of)
