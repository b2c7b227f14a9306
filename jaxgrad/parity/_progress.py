"""Showing what a slow check is doing, in a terminal or a notebook."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

DELAY = 3.0


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that takes the stage. The line is redrawn each second, and erased at the end."""
    stream = sys.stderr
    stages = [""]
    done = threading.Event()
    start = time.monotonic()

    def draw() -> None:
        width = 0
        wait = DELAY
        while not done.wait(wait):
            line = f"{title}: {stages[-1]} ({time.monotonic() - start:.0f} s)"
            wait = 1.0
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=stream, flush=True)
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)

    # A thread, since one stage can be a long compilation.
    thread = threading.Thread(target=draw, daemon=True)
    if stream is not None and (stream.isatty() or type(stream).__module__.startswith("ipykernel")):
        thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
