"""What importing the packages does, and does not do."""

import ast
import graphlib
import importlib
import importlib.util
import pathlib
import re
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]
# A folder, and what none of its files may import.
FORBIDDEN = {
    "jaxgrad": r"jax\._src|torch_ref|parity_tests",
    "torch_ref": "jax|flax|optax",
    "jaxgrad/ops": r"jaxgrad\.(nn|optim|port|parity)",
    "jaxgrad/optim": r"jaxgrad\.(nn|ops|port|parity)",
    "jaxgrad/_bridge": r"jaxgrad\.(nn|optim|port|parity)",
    "jaxgrad/port": r"jaxgrad\.(nn|parity|\w+(?<!port)\._)",
    "jaxgrad/parity": r"jaxgrad\.(nn|\w+(?<!parity)\._)",
    "jaxgrad/parity/_judge": r"jax\b|torch|flax|jaxgrad\.(_bridge|parity\.(?!_judge))",
}


def test_imports_run_one_way():
    for folder, names in FORBIDDEN.items():
        assert (ROOT / folder).is_dir()
        for path in (ROOT / folder).rglob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({names})", path.read_text(), re.MULTILINE), path


def test_no_modules_import_each_other_in_a_circle():
    imports = {}
    for package in ("jaxgrad", "torch_ref"):
        for file in (ROOT / package).rglob("*.py"):
            if file.name != "__init__.py":
                imported = imports.setdefault(".".join(file.relative_to(ROOT).with_suffix("").parts), set())
                for node in ast.walk(ast.parse(file.read_text())):
                    if isinstance(node, ast.ImportFrom):
                        imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    assert "jaxgrad.parity._judge.rules" in graphlib.TopologicalSorter(imports).static_order()


def test_importing_loads_no_other_framework_and_configures_nothing():
    code = """
import os, sys
if sys.argv[1] == "torch_ref":
    import torch_ref
    assert "jax" not in sys.modules
else:
    import jax
    before = dict(jax.config.values), dict(os.environ)
    import jaxgrad
    assert not {"torch", "flax"} & set(sys.modules)
    assert before[0].items() <= jax.config.values.items() and before[1] == dict(os.environ)
    jaxgrad.nn, jaxgrad.port, jaxgrad.parity
    assert "torch" not in sys.modules
"""
    for package in ["jaxgrad"] + ["torch_ref"] * bool(importlib.util.find_spec("torch")):
        subprocess.run([sys.executable, "-c", code, package], check=True, cwd=ROOT)


def test_another_librarys_private_names_stand_in_one_file():
    private = {
        "transformers": r"core_model_loading|conversion_mapping|_weight_conversions|_init_weights"
        r"|_hf_peft|_get_lr",
        "lightning": r"fit_loop|_batches_that_stepped|latest_update_step|\"_optimizer\"",
        "flax": r"\b_pytree",
    }
    for library, names in private.items():
        users = [path.name for path in (ROOT / "jaxgrad").rglob("*.py") if re.search(names, path.read_text())]
        assert users == [f"{library}_internals.py"]


def test_public_classes_have_their_package_as_their_module():
    inside = ("", ".nn", ".optim", ".parity", ".port", ".schedules")
    for name in ("torch_ref", "torch_ref.nn", *(f"jaxgrad{part}" for part in inside)):
        package = importlib.import_module(name)
        for member in (getattr(package, key) for key in package.__all__):
            assert not isinstance(member, type) or "._" not in member.__module__, member
