"""How often `parity.check_model` names a line that a script has changed in transformers' own Flax models.

Each fault changes one expression of a line that the model runs. One that makes the model raise, or changes
neither its output nor its gradients, is drawn again. It exits with 1 if a wrong line is named alone.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import importlib.util
import inspect
import multiprocessing
import pathlib
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import transformers

from benchmarks import flax_models, planting
from benchmarks.power import start_worker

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
    spec: Any = importlib.util.spec_from_file_location(f"{original.__module__}_changed", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.jax = jax  # type: ignore[attr-defined]
    spec.loader.exec_module(module)
    return getattr(module, original.__name__)


def outcomes(name: str, count: int, seed: int) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        for i, mutation in enumerate(mutations(name, seed)):
            path = pathlib.Path(folder, f"changed_{i}.py")
            path.write_text(mutation.source)
            built = None
            with contextlib.suppress(Exception):
                attempt = flax_models.built(flax_models.ARCHITECTURES[name], loaded(_flax_class(name), path))
                jax.eval_shape(lambda x=attempt: x.flax_fn(x.mapping.flax_model, False, **x.inputs))
                built = attempt
            if built is None or (report := flax_models.checked(built, "eval")).verdict == "pass":
                continue
            planting.count(counts, name, mutation, path, report)
            if sum(counts[outcome] for outcome in planting.OUTCOMES) == count:
                break
    return counts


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
