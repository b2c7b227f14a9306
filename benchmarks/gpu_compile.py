"""What XLA's GPU compiler makes of the ops, the optimizers and the checks for an H100. It needs no GPU.

These are a compiler's counts, and no timings: nothing is run. `make gpu-compile` sets up what this needs. It
exits with 1 if an optimizer has more kernels than optax's, or an elementwise one moves too many bytes.
"""

import argparse
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

import jaxgrad
from benchmarks.meta_gradients import after_training, by_unroll, long_run_loss
from benchmarks.steps import AFTER_ADAMW
from benchmarks.timing import print_table
from jaxgrad import optim
from jaxgrad.parity._float64.inputs import float_constants
from jaxgrad.parity._float64.interpreter import Interpreter, WideAndReal, widened
from jaxgrad.parity._float64.jaxprs import dtype_use, traced
from parity_tests.ops.cases import CASES

H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 84_942_979_072,
}
LAYER = [shape for a, b in [(1, 3), (1, 1), (1, 4), (4, 1)] for shape in [(512 * a, 512 * b), (512 * b,)]]
TRANSFORMER = [(8192, 512), *LAYER * 6]
SMALL = [(16, 16), (16,)] * 50
INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)", re.MULTILINE)
COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(")
MOST_BYTES = 1.05
CLIPPED = "clipping and AdamW"
# Ours, and optax's nearest if it has one.
OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "SGD": (optim.sgd(0.1), optax.sgd(0.1)),
    "SGD with momentum": (optim.sgd(0.1, momentum=0.9), optax.sgd(0.1, 0.9)),
    "Adam": (optim.adam(), optax.adam(1e-3)),
    "AdamW": (optim.adamw(), optax.adamw(1e-3)),
    "Adamax": (optim.adamax(), optax.adamax(1e-3)),
    "NAdam": (optim.nadam(), optax.nadam(1e-3)),
    "RAdam": (optim.radam(), optax.radam(1e-3)),
    "Adagrad": (optim.adagrad(), optax.adagrad(0.1)),
    "Adadelta": (optim.adadelta(), optax.adadelta(1.0)),
    "RMSprop": (optim.rmsprop(), optax.rmsprop(0.1)),
    "Rprop": (optim.rprop(), optax.rprop(0.1)),
    "ASGD": (optim.asgd(), None),
    "legacy Adam": (optim.legacy_adam(), None),
    "SparseAdam": (optim.sparse_adam(), None),
    "Adafactor": (optim.adafactor(), optax.adafactor(0.1)),
    "transformers' Adafactor": (optim.transformers_adafactor(), optax.adafactor(0.1)),
    "Muon": (optim.muon(), optax.contrib.muon(0.1)),
    CLIPPED: (
        optax.chain(optim.clip_grad_norm(1.0), optim.adamw()),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)),
    ),
}


class Counts(NamedTuple):
    kernels: int
    collectives: int
    moved: float
    temporaries: int


@functools.cache
def cards(count: int) -> Mesh:
    facts = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = (
        'platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 minor: 10 } '
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {facts} }}"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}")
    return Mesh(np.array(topology.devices), ("cards",))


def bytes_by_kernel(hlo: str) -> Iterator[int]:
    """Each kernel is taken to read its operands and to write its results once. A loop's body counts once."""
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo))
    for computation in hlo.split("\n\n"):
        if computation.split(" ", 1)[0] in fused:
            continue
        sizes = {}
        for name, shapes, operation, operands in INSTRUCTION.findall(computation):
            sizes[name] = sum(
                int(bits or 8) * math.prod(map(int, re.findall(r"\d+", lengths))) // 8
                for bits, lengths in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shapes)
            )
            if operation in ("fusion", "custom-call", "copy"):
                yield sizes[name] + sum(sizes[x] for x in set(re.findall(r"%[\w.-]+", operands)))


def counted(
    fn: Callable[..., Any], arguments: tuple[Any, ...], count: int, donated: tuple[int, ...] = ()
) -> Counts:
    """Each array that can be is split along its first axis."""

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        is_split = x.ndim and x.shape[0] % 128 == 0
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(cards(count), jax.P(*["cards"] * is_split))
        )

    compiled: Any = jax.jit(fn, donate_argnums=donated).lower(*jax.tree.map(placed, arguments)).compile()
    text = compiled.as_text()
    kernels = list(bytes_by_kernel(text))
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Counts(len(kernels), len(COLLECTIVE.findall(text)), sum(kernels), temporaries)


def size_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def step_of(tx: Any) -> Callable[..., Any]:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def arguments_of(tx: Any, shapes: list[tuple[int, ...]], dtype: str = "float32") -> tuple[Any, Any, Any]:
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return params, jax.eval_shape(tx.init, params), params


def one_step(tx: Any, shapes: list[tuple[int, ...]], count: int = 1, dtype: str = "float32") -> Counts:
    """With the bytes over the least possible, and the temporaries over the parameters."""
    params, state, grads = arguments = arguments_of(tx, shapes, dtype)
    found = counted(step_of(tx), arguments, count, donated=(0, 1))
    least = (2 * size_of((params, state)) + size_of(grads)) / count
    return found._replace(moved=found.moved / least, temporaries=found.temporaries * count / size_of(params))


def in_float64(fn: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
    """Return the kernels of the float64 run that a check would make of it."""
    jaxpr, _ = traced(fn, *arguments)

    def in_float64(*leaves: jax.Array) -> list[jax.Array]:
        constants = {key: np.asarray(x, float) for key, x in float_constants(jaxpr)}
        interpreter = Interpreter(constants, dtype_use(jaxpr).deliberate())
        return [x.wide for x in interpreter(jaxpr, [WideAndReal(widened(x)) for x in leaves])]

    with jax.enable_x64(True):
        return counted(in_float64, tuple(jax.tree.leaves(arguments)), 1).kernels


def optimizer_row(name: str) -> tuple[list[str], bool]:
    """And whether it meets the bounds."""
    tx, theirs = OPTIMIZERS[name]
    shapes = [shape for shape in TRANSFORMER if name != "Muon" or len(shape) == 2]
    few = shapes[1:3]
    ours = one_step(tx, shapes)
    baseline = theirs and one_step(theirs, shapes)
    on_eight = one_step(tx, few, 8)

    def preview(params: Any, state: Any, grads: Any) -> Any:
        return jaxgrad.calc_delta_theta(tx, grads, state, params, detach_dt=False)

    previews = [counted(preview, arguments_of(tx, few), count).kernels for count in (1, 8)]
    row = [name, str(ours.kernels), f"{ours.moved:.2f}", f"{ours.temporaries:.2f}"]
    row += (
        [str(baseline.kernels), f"{baseline.moved:.2f}", f"{baseline.temporaries:.2f}"]
        if baseline
        else [""] * 3
    )
    row += [
        str(on_eight.collectives),
        str(one_step(theirs, few, 8).collectives) if theirs else "",
        "{}, {}".format(*previews),
        str(in_float64(step_of(tx), arguments_of(tx, few))),
    ]
    is_elementwise = name != CLIPPED and tx.rule.elementwise and tx.rule.sparse != "rows"
    has_few_kernels = not baseline or ours.kernels <= baseline.kernels
    return row, has_few_kernels and (not is_elementwise or ours.moved <= MOST_BYTES)


def op_row(case: Any) -> list[str]:
    def both_passes(x: jax.Array, cotangent: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda x: case.call(jaxgrad, x, 0.75), x)
        return y, pullback(cotangent)

    x = jax.ShapeDtypeStruct((1024, 256), jnp.float32)
    arguments = x, jax.eval_shape(lambda x: case.call(jaxgrad, x, 0.75), x)
    one, eight = (counted(both_passes, arguments, count) for count in (1, 8))
    figures = one.kernels, f"{one.moved / (2 * size_of(arguments)):.2f}", one.temporaries, eight.collectives
    return [case.id, *map(str, figures), str(in_float64(both_passes, arguments))]


def packing_row(name: str, shapes: list[tuple[int, ...]]) -> list[str]:
    found = [one_step(optim.adamw(foreach=foreach), shapes) for foreach in (False, True)]
    return [name, *(figure for x in found for figure in (str(x.kernels), f"{x.moved:.2f}"))]


def half_precision_row(name: str) -> list[str]:
    found = one_step(optax.chain(optim.adamw(), AFTER_ADAMW[name]()), TRANSFORMER, dtype="bfloat16")
    return [name, str(found.kernels), f"{found.moved:.2f}", f"{found.temporaries:.2f}"]


def long_run_row(count: int) -> list[str]:
    """If the saved states stay sharded, the cards together hold about as many as one card would."""
    params = [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 2
    train = functools.partial(after_training, by_unroll, long_run_loss, 1e-3)
    found = counted(jax.grad(train), (params, jax.ShapeDtypeStruct((997, 1, 1), jnp.float32)), count)
    return [str(count), f"{found.temporaries * count / (3 * size_of(params)):.0f}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true", help="compile every third op and optimizer")
    stride = 3 if parser.parse_args().sample else 1
    header = ["Op", "Kernels", "Bytes", "Temporary bytes", "Collectives on 8", "Kernels in float64"]
    print_table("Both passes of each op", header, list(map(op_row, list(CASES)[::stride])))

    found = list(map(optimizer_row, list(OPTIMIZERS)[::stride]))
    header = ["Optimizer", "Kernels", "Bytes", "Temporaries", "optax: kernels", "bytes", "temporaries"]
    header += ["Two leaves: collectives on 8", "optax's", "lookahead's kernels on 1, 8", "kernels in float64"]
    print_table(f"One step on {len(TRANSFORMER)} leaves", header, [row for row, _ in found])

    rows = [packing_row("the transformer's", TRANSFORMER), packing_row(f"{len(SMALL)} small ones", SMALL)]
    print_table("AdamW", ["Leaves", "Kernels", "Bytes", "With foreach: kernels", "bytes"], rows)
    rows = list(map(half_precision_row, AFTER_ADAMW))
    print_table("AdamW in bfloat16", ["Followed by", "Kernels", "Bytes", "Temporaries"], rows)
    rows = [long_run_row(8)]
    print_table("A derivative through 997 Adam steps", ["Cards", "Temporaries of all, in states"], rows)
    if missed := [row[0] for row, is_met in found if not is_met]:
        print(f"Too many kernels or bytes: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
