"""The `jaxgrad` command."""

import sys

from jaxgrad.parity._io.verdict import main as main

if __name__ == "__main__":
    sys.exit(main())
