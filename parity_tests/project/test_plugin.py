"""`parity_recording`, in a project of its own."""

import subprocess
import sys

import pytest

TEST = """
import sys
import numpy as np
import pytest

@pytest.mark.parametrize("name", ["a/b", "A/b"])
def test_block(parity_recording, name, request):
    import jax.numpy as jnp
    from jaxgrad import parity

    def record(function):
        import torch
        return parity.record(getattr(torch, function), np.float32([0.3, len(name) * name.islower()]), order=0)

    parity.replay(parity_recording(lambda: record("sin")), jnp.sin).assert_ok()
    assert parity.replay(parity_recording(lambda: record("cos")), jnp.sin).verdict == "fail"
    assert ("torch" in sys.modules) == request.config.getoption("--parity-record")
"""


def run_pytest(folder, *flags):
    command = [sys.executable, "-m", "pytest", "-q", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_a_recording_is_made_once_and_replayed_without_torch(tmp_path):
    (tmp_path / "test_port.py").write_text(TEST)
    missing = run_pytest(tmp_path)
    assert "2 failed" in missing.stdout and "--parity-record" in missing.stdout
    assert not (tmp_path / "recordings").exists()
    assert "2 passed" in run_pytest(tmp_path, "--parity-record").stdout
    names = {path.name.lower() for path in (tmp_path / "recordings" / "test_port").iterdir()}
    assert len(names) == 4
    assert "2 passed" in run_pytest(tmp_path).stdout


def test_it_imports_nothing_heavy_until_it_is_used(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert 'pytest_jaxgrad' in sys.modules and not {'jax', 'torch', 'jaxgrad'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path, "-p", "no:jaxtyping").stdout
