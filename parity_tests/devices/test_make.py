"""Which environment and which device the make targets choose. A script stands in for NVIDIA's driver."""

import os
import shutil
import subprocess

import pytest

from device_check import __main__ as device_check
from device_check import speed

pytestmark = pytest.mark.skipif(shutil.which("make") is None, reason="there is no make")
DRIVERS = {
    "gpu": "echo 'GPU 0: NVIDIA H100 (UUID: GPU-0)'",
    "none": "echo 'No devices were found'; exit 6",
}


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return lambda name: script(tmp_path / "bin/nvidia-smi", DRIVERS[name])


@pytest.fixture
def make(tmp_path, pytestconfig):
    """It runs in a fresh clone, without what an outer make or the tests have put in the environment."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(pytestconfig.rootpath / name, tmp_path)
    shutil.copytree(pytestconfig.rootpath / "requirements", tmp_path / "requirements")

    def run(*arguments):
        environment = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": "3"}
        return subprocess.check_output(["make", *arguments], cwd=tmp_path, env=environment, text=True)

    return run


@pytest.mark.parametrize(("target", "module"), [("device-check", "device_check"), ("bench", "benchmarks")])
@pytest.mark.parametrize(
    ("machine", "options", "python"),
    [
        ("gpu", [], ".venv-cuda/bin/python"),
        ("none", [], ".venv/bin/python"),
        ("gpu", ["PYTHON=mine/python"], "mine/python"),
    ],
)
def test_the_device_targets_choose_their_environment(target, module, machine, options, python, driver, make):
    driver(machine)
    commands = make("--dry-run", target, *options)
    assert f"{python} -m {module}" in map(str.strip, commands.splitlines())
    assert ("requirements/cuda.txt" in commands) == (python == ".venv-cuda/bin/python")


@pytest.mark.parametrize(("target", "seen"), [("demo", ",cpu"), ("test", ",cpu"), ("device-check", "3,")])
def test_only_the_device_targets_see_the_gpu(target, seen, driver, make, tmp_path):
    driver("gpu")
    for program in (".venv/bin/python", ".venv/bin/pytest", ".venv-cuda/bin/python"):
        script(tmp_path / program, 'echo "$CUDA_VISIBLE_DEVICES,$JAX_PLATFORMS"')
    assert make("--silent", "--old-file=.venv/.ready", "--old-file=.venv-cuda/.ready", target).strip() == seen


@pytest.mark.parametrize("machine", DRIVERS)
def test_the_report_says_where_it_ran_and_that_a_gpu_was_left_out(machine, driver, tmp_path, monkeypatch):
    driver(machine)
    monkeypatch.setattr(device_check, "_checks", list)
    monkeypatch.setattr(speed, "report", lambda deadline: [])
    monkeypatch.setattr("sys.argv", ["device_check", "--output", str(tmp_path / "report.md")])
    device_check.main()
    report = (tmp_path / "report.md").read_text()
    assert "JAX runs on cpu" in report and "torch runs on the CPU" in report
    assert ("GPU IS NOT USED by JAX or torch" in report) == (machine == "gpu")
