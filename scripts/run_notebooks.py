"""Execute the notebooks and store their outputs."""

import argparse
import os
import pathlib
import sys
import time

import nbclient
import nbformat

FOLDER = pathlib.Path(__file__).parents[1] / "notebooks"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=pathlib.Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--check", action="store_true", help="only run them, and leave the files as they are")
    args = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for path in args.notebooks:
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        nbclient.NotebookClient(
            notebook,
            extra_arguments=["--log-level=ERROR"],
            timeout=900,
            record_timing=False,
            coalesce_streams=True,
        ).execute(cwd=FOLDER)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            # A check's progress has been erased by the time that its cell ends.
            cell.outputs = [output for output in cell.outputs if "\x1b[2K" not in output.get("text", "")]
        if not args.check:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
