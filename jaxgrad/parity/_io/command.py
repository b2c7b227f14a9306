"""The `jaxgrad diff` command."""

import argparse
import sys
from collections.abc import Sequence

from jaxgrad.parity._io.archive import MAX_BYTES
from jaxgrad.parity._io.recording import load
from jaxgrad.parity._io.verdict import diff


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxgrad")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "diff",
        help="compare two parity recordings",
        description="Exits with 0 if they agree, 1 if they differ, and 2 if that cannot be settled.",
    )
    command.add_argument("a", metavar="A", help="the reference")
    command.add_argument("b", metavar="B")
    command.add_argument(
        "--tolerance", type=float, help="relative to each tensor's scale (default: the judge's rule)"
    )
    command.add_argument(
        "--max-bytes", type=int, default=MAX_BYTES, help="refuse files that take more memory (default: 2 GiB)"
    )
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args(argv)
    try:
        a = load(args.a, max_bytes=args.max_bytes)
        b = load(args.b, max_bytes=args.max_bytes)
        report = diff(a, b, tolerance=args.tolerance)
    except (OSError, ValueError, TypeError, MemoryError) as error:
        print(f"jaxgrad diff: {error}", file=sys.stderr)
        return 2
    print(report.to_json() if args.json else report)
    return {"pass": 0, "fail": 1, "inconclusive": 2}[report.verdict]
