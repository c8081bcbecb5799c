"""The package as users get it, outside the checkout. Its requirements are this environment's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def from_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def from_git(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("origin", [from_wheel, from_git])
def test_an_installed_copy_converts_the_demo(origin, tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, origin(tmp_path)], check=True)

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    homes = run(sys.executable, "-c", "import patcher, model_patches as m; print(patcher, m)")
    assert homes.count(str(site)) == 2
    model = f"{ROOT}/examples/demo.py:classifier"
    assert "Verified in ncnn" in run(site / "bin" / "pnnx-patcher", "convert", model)


def test_stock_pnnx_fails_the_demo(tmp_path):
    shown = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py", tmp_path], text=True
    )
    assert "exits with 0" in shown
    assert "torch.argmax" in shown
