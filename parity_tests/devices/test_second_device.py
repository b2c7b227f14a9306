"""torch cannot forget a device, so the tests on the second one run in another process."""

import pathlib
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_everything_on_a_second_device(pytestconfig):
    tests = pathlib.Path(__file__).with_name("on_second_device.py")
    options = ["--quick"] if pytestconfig.getoption("--quick") else []
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, *options]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
