"""Runs the examples in the docs, in order, in a folder of their own for each page.

A block whose first line is `# name.ext` or `// name.ext` is a file. Other Python blocks and `sh`
blocks are run, and a `text` block must be part of what they printed.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import generate_docs
import pnnx
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = {"python": sys.executable, "pnnx": pnnx.EXEC_PATH}


def run_line(line, cli):
    program, *words = shlex.split(os.path.expandvars(line), comments=True)
    if program == "pnnx-patcher":
        return cli(*words, status=int(line.endswith("# exits with 1"))).stdout
    return subprocess.check_output([PROGRAMS.get(program, program), *words], text=True)


def as_case(page):
    marker = pytest.mark.cpp if "\ncmake " in page.read_text() else pytest.mark.slow
    return pytest.param(page, id=page.name, marks=marker)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text().lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.filterwarnings(r"ignore:.*input-changed")
@pytest.mark.parametrize("page", [*map(as_case, PAGES)])
def test_a_page(page, cli, own_patches, monkeypatch, request):
    if request.node.get_closest_marker("cpp"):
        monkeypatch.setenv("NCNN_DIR", request.getfixturevalue("ncnn_dir"))
    text, printed, script = page.read_text(), "", ModuleType("page")
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setitem(sys.modules, "page", script)
    sys.path.insert(0, str(Path.cwd()))
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if name := re.match(r"(?:#|//) (\S+\.\w+)\n", block):
            Path(name[1]).write_text(block)
        elif language == "python":
            exec(block, vars(script))
        elif language == "sh":
            printed += "".join(run_line(line, cli) for line in block.splitlines())
        elif language == "text":
            for line in block.splitlines():
                assert re.sub(r"error \S+", "", line) in re.sub(r"error \S+", "", printed)
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", text)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", prose):
        assert (page.parent / path).exists()
        assert not anchor or anchor in anchors(page.parent / path)
    for path in re.findall(r"(?<![\w/])(?:scripts|tests|examples|patcher)/[\w/.-]*\w", text):
        assert (ROOT / path).exists()


@pytest.mark.parametrize("name", generate_docs.PAGES)
def test_generated_pages_are_current(name):
    assert (generate_docs.FOLDER / name).read_text() == generate_docs.PAGES[name]()


def test_every_finding_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "patcher").rglob("*.py"))
    listed = re.findall(r"`([\w-]+)`", (ROOT / "docs" / "findings.md").read_text())
    assert set(re.findall(r'Finding\(\s*"([\w-]+)"', source)) <= set(listed)
