"""How often `parity.check_run` errs on right and wrong training steps.

It exits with 1 if a wrong step passes, a right one fails, or over 5% of the whole table is inconclusive.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import sys
import tempfile

import jax

from benchmarks.loops import PRECISIONS, ROWS, checked, watched
from benchmarks.power import start_worker


def count_row(name: str, precision: str, seeds: int, float64: bool) -> collections.Counter[str]:
    recipe, fault = ROWS[name]
    counts = collections.Counter[str]()
    for seed in range(seeds):
        model, run = watched(recipe, seed, precision, float64)
        for side, port, expected in (("right", recipe, "pass"), ("wrong", recipe.but(**fault), "fail")):
            report = checked(model, run, port, seed, precision)
            counts[side] += 1
            if report.verdict == "inconclusive":
                counts["inconclusive"] += 1
            elif report.verdict != expected:
                counts["false alarms" if side == "right" else "missed"] += 1
            if report.verdict != expected and (float64 or report.verdict != "inconclusive"):
                print(f"{name} ({side}, {precision}, seed {seed})\n{report}", flush=True)
    jax.clear_caches()
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--sample", action="store_true", help="run every other row, in one precision each")
    parser.add_argument("--only", default="", help="run the rows whose name has this in it")
    parser.add_argument("--no-float64", action="store_true", help="watch with float64=False")
    args = parser.parse_args()
    names = [name for name in ROWS if args.only in name]
    jobs = [(name, precision) for name in names for precision in PRECISIONS]
    if args.sample:
        jobs = [(name, PRECISIONS[(i + 1) % len(PRECISIONS)]) for i, name in enumerate(names[::2])]
    table = {name: collections.Counter[str]() for name in (*PRECISIONS, "all")}
    with tempfile.TemporaryDirectory() as cache:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, context, start_worker, (cache,)) as pool:
            futures = [pool.submit(count_row, *job, args.seeds, not args.no_float64) for job in jobs]
            for (_, precision), future in zip(jobs, futures, strict=True):
                table[precision] += future.result()
                table["all"] += future.result()
    columns = ("right", "wrong", "missed", "false alarms", "inconclusive")
    print("| loop |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name, counts in table.items():
        print(f"| {name} |", " | ".join(str(counts[column]) for column in columns), "|")
    total = table["all"]
    is_whole_table = not (args.sample or args.only or args.no_float64)
    is_vague = is_whole_table and total["inconclusive"] > 0.05 * (total["right"] + total["wrong"])
    return int(total["missed"] + total["false alarms"] > 0 or is_vague)


if __name__ == "__main__":
    sys.exit(main())
