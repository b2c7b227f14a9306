"""The `jaxgrad` command."""

import argparse
import sys
from collections.abc import Sequence

from jaxgrad import parity
from jaxgrad.parity._format import MAX_BYTES


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxgrad")
    diff = parser.add_subparsers(dest="command", required=True).add_parser(
        "diff",
        help="compare two parity recordings",
        description="Exits with 0 if they agree, 1 if they differ, and 2 if that cannot be settled.",
    )
    diff.add_argument("a", metavar="A", help="the reference")
    diff.add_argument("b", metavar="B")
    diff.add_argument(
        "--tolerance", type=float, help="relative to each tensor's scale (default: the judge's rule)"
    )
    diff.add_argument(
        "--max-bytes", type=int, default=MAX_BYTES, help="refuse files that take more memory (default: 2 GiB)"
    )
    diff.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args(argv)
    try:
        a, b = (parity.load(path, max_bytes=args.max_bytes) for path in (args.a, args.b))
        report = parity.diff(a, b, tolerance=args.tolerance)
    except (OSError, ValueError, TypeError, MemoryError) as error:
        print(f"jaxgrad diff: {error}", file=sys.stderr)
        return 2
    print(report.to_json() if args.json else report)
    return {"pass": 0, "fail": 1, "inconclusive": 2}[report.verdict]


if __name__ == "__main__":
    sys.exit(main())
