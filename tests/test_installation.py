"""The package as users get it, outside the checkout. Its requirements are this environment's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from generators import exported, llama, save_with_tokenizer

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


def test_the_runtime_alone_answers_without_torch(tmp_path):
    model, _ = save_with_tokenizer(llama(), tmp_path / "source")
    wanted = "".join(exported(model, tmp_path)[0].chat().send("w7 w8", max_new_tokens=9))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "new"], check=True)
    python = tmp_path / "new" / "bin" / "python"
    own = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": ""}, "text": True}
    subprocess.check_call([python, "-m", "pip", "install", "-q", ROOT / "patcher/runtime"], **own)
    program = (
        "from importlib.util import find_spec; from patcher_runtime import load\n"
        "assert not any(map(find_spec, ['torch', 'pnnx', 'patcher']))\n"
        "print(*load('m').chat().send('w7 w8', max_new_tokens=9), sep='', end='')"
    )
    assert subprocess.check_output([python, "-c", program], **own) == wanted


def test_stock_pnnx_fails_the_demo(tmp_path):
    shown = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py", tmp_path], text=True
    )
    assert "exits with 0" in shown
    assert "torch.argmax" in shown
