"""How often `parity.check_model` names a line that a script has changed in transformers' own Flax models.

Each fault changes one expression of a line that the model runs. One that makes the model raise, or changes
neither its output nor its gradients, is drawn again. It exits with 1 if a wrong line is named alone.
"""

import argparse
import collections
import concurrent.futures
import functools
import inspect
import multiprocessing
import pathlib
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import transformers

from benchmarks import flax_models, planting
from benchmarks.power import start_worker
from jaxgrad import parity

# The search was developed on the first two, and has not been changed for any fault in the others.
DEVELOPMENT = ("BERT", "Llama")
UNSEEN = ("ALBERT", "RoFormer", "ViT", "GPT-2", "GPT-J", "GPT-Neo", "OPT", "BLOOM", "BART")


def _flax_class(name: str) -> Any:
    return getattr(transformers, f"Flax{flax_models.ARCHITECTURES[name].name}Model")


def _lines_that_run(name: str) -> set[int]:
    """Return the lines of the forward pass. Those of `setup` only build layers."""
    file = inspect.getfile(_flax_class(name))
    lines = set()

    def note(frame: Any, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != file or frame.f_code.co_name in ("setup", "__init__", "init_weights"):
            return None
        lines.add(frame.f_lineno)
        return note

    _, mapping, flax_fn, inputs = flax_models.built(flax_models.ARCHITECTURES[name])
    sys.settrace(note)
    try:
        jax.eval_shape(lambda: flax_fn(mapping.flax_model, False, **inputs))
    finally:
        sys.settrace(None)
    return lines


def mutations(name: str, seed: int) -> Iterator[planting.Mutation]:
    """Yield them in a random order that depends only on the seed."""
    source = inspect.getsource(sys.modules[_flax_class(name).__module__])
    return planting.mutations(source, _lines_that_run(name), random.Random(f"{name} {seed}"))


def loaded(original: Any, path: pathlib.Path) -> Any:
    """Return the class of this name from a changed copy of its file."""
    module = planting.imported(f"{original.__module__}_changed", path)
    return getattr(module, original.__name__)


def outcomes(name: str, faults: int, seed: int) -> collections.Counter[str]:
    def prepare(path: pathlib.Path) -> Callable[[], parity.Report]:
        built = flax_models.built(flax_models.ARCHITECTURES[name], loaded(_flax_class(name), path))
        jax.eval_shape(lambda: built.flax_fn(built.mapping.flax_model, False, **built.inputs))
        return functools.partial(flax_models.checked, built, "eval")

    return planting.outcomes(name, mutations(name, seed), prepare, faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true", help="take the two models of the development")
    parser.add_argument("--faults", type=int, default=7, help="how many in each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    names = DEVELOPMENT if args.development else UNSEEN
    with tempfile.TemporaryDirectory() as cache:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, context, start_worker, (cache,)) as pool:
            futures = {name: pool.submit(outcomes, name, args.faults, args.seed) for name in names}
            table = {name: future.result() for name, future in futures.items()}
    return planting.print_table("model", table)


if __name__ == "__main__":
    sys.exit(main())
