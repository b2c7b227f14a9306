"""How often `parity.check_run` names a line that a script has changed in the port of a training loop.

Each fault changes one expression in the port's formulas or networks. One that makes the step raise, or that
changes nothing, is drawn again. It exits with 1 if a wrong line is named alone.
"""

import argparse
import collections
import pathlib
import random
import sys
from collections.abc import Callable

import jax

from benchmarks import planting
from benchmarks.lines_in_loops import development, unseen
from benchmarks.lines_in_loops.loop import Loop
from jaxgrad import parity


def outcomes(name: str, loop: Loop, faults: int, seed: int) -> collections.Counter[str]:
    case_for = loop.watch()
    right = case_for(loop.port).check()
    assert right.ok, f"The unchanged port of {name} does not pass.\n{right}"

    def prepare(path: pathlib.Path) -> Callable[[], parity.Report]:
        case = case_for(planting.imported("changed_port", path))
        jax.eval_shape(case.train_step, case.mapping.flax_model, case.optimizer, case.batches[0])
        return case.check

    mutations = planting.mutations(loop.source(), loop.formula_lines(), random.Random(f"{name} {seed}"))
    return planting.outcomes(name, mutations, prepare, faults)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lines_in_loops", description=__doc__)
    parser.add_argument("--development", action="store_true", help="take the loops of the development")
    parser.add_argument(
        "--faults", type=int, default=7, help="how many in each loop; 0 only checks the ports"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="run the loops that have this in their names")
    args = parser.parse_args()
    loops = development.LOOPS if args.development else unseen.LOOPS
    names = [name for name in loops if args.only in name]
    if not names:
        parser.error(f"No loop has {args.only!r} in its name. The loops are: {', '.join(loops)}.")
    table = {name: outcomes(name, loops[name], args.faults, args.seed) for name in names}
    return planting.print_table("loop", table)


if __name__ == "__main__":
    sys.exit(main())
