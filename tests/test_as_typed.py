"""The shell lines of the manual, as a user types them into bash and zsh."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import skimage.data
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
INSTALLS = sorted(
    {x for page in PAGES for x in re.findall(r"pip install [^`\n]+", page.read_text())}
)
FOREIGN = "PYTHONPATH", "VIRTUAL_ENV", "NCNN_DIR", "VENV"

in_each_shell = pytest.mark.parametrize("shell", ["bash", "zsh"])


def run(shell, script, folder, **variables):
    if not shutil.which(shell):
        pytest.skip(f"there is no {shell}")
    environment = {key: x for key, x in os.environ.items() if key not in FOREIGN} | variables
    done = subprocess.run(
        [shell, "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def as_script(page):
    """It saves the page's files and types its commands, in their order."""
    lines = []
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if name := re.match(r"(?:#|//) (\S+\.\w+)\n", block):
            lines.append(f"cat > {name[1]} <<'END'\n{block}END")
        elif language in ("sh", "console"):
            fails = "&& exit 9 || test $? = 1"
            lines += [
                x.removeprefix("$ ").replace("# exits with 1", fails) for x in block.splitlines()
            ]
    return "\n".join(lines)


def assert_printed(page, printed):
    for block in re.findall(r"(?ms)^```text\n(.*?)^```", page):
        for line in block.splitlines():
            assert re.sub(r"error \S+", "", line) in re.sub(r"error \S+", "", printed)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources, from which pip builds a wheel."""
    subprocess.run([sys.executable, "-m", "build", "--sdist", "-o", tmp_path, ROOT], check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    return next(tmp_path.glob("*/pyproject.toml")).parent


@pytest.mark.slow
@in_each_shell
def test_each_install_line(shell):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = "\n".join(f"{line} --dry-run --no-deps --ignore-installed 2>&1" for line in INSTALLS)
    printed = run(shell, script, ROOT, PATH=path)
    assert printed.count("Would install") == len(INSTALLS) > 5
    assert "does not provide the extra" not in printed


@pytest.mark.sweep
@in_each_shell
def test_the_tutorial(shell, checkout):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    printed = run(shell, as_script(page) + "\npython -c 'import patcher; print(patcher)'", checkout)
    assert_printed(page, printed)
    assert "tutorial/env/lib" in printed.splitlines()[-1]


@pytest.mark.sweep
@pytest.mark.parametrize(("python", "torch"), [("3.11", "torch==2.9.1"), ("3.13", "torch")])
def test_the_readme(python, torch, checkout, tmp_path):
    """At both ends of the supported range. It needs micromamba, and downloads models."""
    home = tmp_path / "python"
    run("bash", f"source scripts/environment.sh; use_python {home} {python} pip {torch}", checkout)
    (checkout / "photos").mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry"):
        photograph = Image.fromarray(getattr(skimage.data, name)())
        for number in range(20):
            crop = 4 * number, 4 * number, 300, 300
            photograph.crop(crop).save(checkout / "photos" / f"{name}{number}.png")
    Image.fromarray(skimage.data.chelsea()).save(checkout / "photo.jpg")
    page = (ROOT / "README.md").read_text()
    script = re.sub(r"(?m)^scripts/test.*", "", as_script(page))  # CI runs that line
    printed = run("zsh", script, checkout, PATH=f"{home}/bin:{os.environ['PATH']}")
    assert_printed(page, printed)
    assert all(word in printed for word in ("exits with 0", "layers in int8", "Paris", "cat"))
    assert (checkout / "boxes.png").exists()
