"""`check` and `convert` over a project's pyproject.toml, the cache, and the pre-commit hook."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FILES = {
    "pyproject.toml": """\
[tool.pnnx-patcher.models.net]
model = "nets/net.py:build"
inputshape = "[1,6]"
""",
    "nets/net.py": """\
import torch
from helper import activate
from safetensors.torch import load_file

class Net(torch.nn.Module):
    def forward(self, x):
        return activate(x @ self.weight)

def build():
    net = Net()
    net.weight = load_file("weights.safetensors")["weight"]
    return net
""",
    "nets/helper.py": "def activate(x):\n    return x.sigmoid()\n",
}
BROKEN_HELPER = FILES["nets/helper.py"].replace("sigmoid()", "svd().U  ")  # of the same size


def save_weights(folder, rows):
    safetensors.torch.save_file({"weight": torch.ones(rows, 2)}, folder / "weights.safetensors")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "nets").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    save_weights(tmp_path, 6)
    return tmp_path


def add_table(name, text):
    with Path("pyproject.toml").open("a") as file:
        file.write(f"[tool.pnnx-patcher.models.{name}]\n{text}\n")


def test_every_model_is_done_whatever_happens_to_the_others(project, cli, monkeypatch):
    shutil.copytree("nets", "other")
    Path("other/helper.py").write_text(BROKEN_HELPER)
    add_table("broken", 'model = "other/net.py:build"\ninputshape = [1, 6]')
    add_table("typo", 'model = "nets/net.py:build"\ninput_shape = "[1,6]"')
    add_table("last", 'model = "nets/net.py:build"\ninputshape = [[2, "?"]]\noutput = "out"')
    monkeypatch.chdir("nets")
    results = json.loads(cli("convert", "--json", status=2).stdout)["models"]
    assert [result["ok"] for result in results.values()] == [True, False, False, True]
    assert "did you mean inputshape" in results["typo"]["error"]
    made = sorted(str(path.relative_to(project)) for path in project.rglob("*.param"))
    assert made == ["net.ncnn.param", "out/last.ncnn.param"]


def test_a_file_in_utf_16_is_named_as_such(project, cli):
    Path("pyproject.toml").write_text(FILES["pyproject.toml"], "utf-16")
    assert "is not saved as UTF-8" in cli("check", status=2).stderr


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_a_file_saved_on_windows_reads_the_same(encoding, newline, project, cli):
    Path("pyproject.toml").write_text(FILES["pyproject.toml"], encoding, newline=newline)
    assert "No errors found" in cli("check").stdout


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[tool.other]", "give a MODEL"),
        ("[tool.pnnx-patcher", "not valid TOML"),
        ("[tool.pnnx-patcher]", "lists no model"),
        ('[tool.pnnx-patcher]\nmodel = "a.pt"', "a model goes in"),
        ('[tool.pnnx-patcher.models]\nmodel = "a.pt"', "a table of its own"),
        ("[tool.pnnx-patcher.models.a]\nfp16 = false", "`model` is missing"),
        ("[tool.pnnx-patcher.models.a]\nmodel = 3", "must be a string"),
        ('[tool.pnnx-patcher.models.a]\nmodel = "a.pt"\ntarget = "vulkan"', "mean ncnn-vulkan"),
        ('[tool.pnnx-patcher.models.a]\nmodel = "a.pt"\ntolerence = 1', "mean tolerance"),
    ],
)
def test_a_bad_configuration(text, complaint, cli):
    Path("pyproject.toml").write_text(text)
    assert complaint in cli("check", status=2).stderr


def test_the_first_configuration_format_opens_whole(project, cli):
    """Every key of the first release. Later ones must go on reading this."""
    shutil.copy(ROOT / "tests" / "data" / "format1" / "configuration.toml", "pyproject.toml")
    result = json.loads(cli("convert", "--json").stdout)["models"]["net"]
    assert result["errors"][0]["tolerance"] == 0.005
    assert result["repeats"] == 2
    assert "8192" in result["targets"][0]["summary"]
    assert {"out/net.patched.onnx", "net.html", "out/own.param"} <= set(result["files"])


def test_findings_as_github_annotations(project, cli):
    Path("nets/helper.py").write_text(BROKEN_HELPER)
    lines = cli("check", "--github", status=1).stdout.splitlines()
    assert lines[-1].startswith("::error file=nets/helper.py,line=2,title=pnnx-patcher%3A unsup")


def test_the_cache_misses_no_change(project, command):
    def check(status=0):
        done = command("check", status=status, env={"PYTHONPROFILEIMPORTTIME": "1"})
        return done.stdout, "| torch" in done.stderr.replace("  ", "")

    subprocess.run([sys.executable, "-m", "compileall", "-q", project / "nets"], check=True)
    first, second = check(), check()
    assert (first[1], second) == (True, (first[0], False))

    helper = project / "nets/helper.py"
    times = helper.stat()
    helper.write_text(BROKEN_HELPER)
    os.utime(helper, ns=(times.st_atime_ns, times.st_mtime_ns))
    broken = check(status=1)
    assert "aten.svd" in broken[0]
    assert check(status=1) == (broken[0], False)

    save_weights(project, 7)
    assert "input-shape" in check(status=1)[0]
    (project / "pyproject.toml").write_text(FILES["pyproject.toml"].replace("6", "7"))
    assert "aten.svd" in check(status=1)[0]


SWITCHED = """\
import os
{imports}
def activate(x):
    return x.unique(dim=0) if {condition} else x.relu()
"""


@pytest.mark.parametrize(
    ("imports", "condition"),
    [
        ("", "os.environ.get('NET_MODE')"),
        ("", "os.path.exists('data/late/switch')"),
        ("import subprocess", "subprocess.getoutput('cat data/late/switch 2>&-')"),
    ],
)
def test_the_cache_sees_what_else_a_model_reads(imports, condition, project, command):
    (project / "nets/helper.py").write_text(SWITCHED.format(imports=imports, condition=condition))
    (project / "data/late").mkdir(parents=True)
    command("check")
    (project / "data/late/switch").write_text("on")
    command("check", status=1, env={"NET_MODE": "a secret"} if "environ" in condition else {})
    stored = Path(os.environ["PNNX_PATCHER_CACHE"], "checks").rglob("*")
    assert not any(b"a secret" in path.read_bytes() for path in stored if path.is_file())


def test_the_hook_lets_a_good_commit_through_and_blocks_a_bad_one(project, tmp_path_factory):
    hooks = tmp_path_factory.mktemp("hooks")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PRE_COMMIT_HOME": str(hooks / "home")}
    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}

    def run(folder, script):
        options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(script, shell=True, **options)

    shutil.copy(ROOT / ".pre-commit-hooks.yaml", hooks)
    commit = "git add -A && git -c commit.gpgsign=false commit -qm change"
    revision = run(hooks, f"git init -q && {commit} && git rev-parse HEAD").stdout.strip()
    repository = {"repo": str(hooks), "rev": revision, "hooks": [{"id": "pnnx-patcher-check"}]}
    (project / ".pre-commit-config.yaml").write_text(json.dumps({"repos": [repository]}))
    good = run(project, f"git init -q && pre-commit install && {commit}")
    assert (good.returncode, "Passed" in good.stderr) == (0, True), good.stdout + good.stderr

    (project / "nets/helper.py").write_text(BROKEN_HELPER)
    assert "aten.svd cannot be converted" in run(project, commit).stderr
    assert run(project, "git rev-list --count HEAD").stdout == "1\n"


TEXT_MODEL = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear = torch.nn.Embedding(9, 4), torch.nn.Linear(3, 4)
    def forward(self, words, features, hidden):
        return (self.embed(words) + self.linear(features)).masked_fill(~hidden[..., None], 0)
"""


def test_dtypes_and_fixed_sizes_come_from_the_model(cli):
    Path("text.py").write_text(TEXT_MODEL)
    text = cli("shapes", "text.py:Net", "inputshape=[1,5],[1,?,?],[1,5]").stdout
    assert "inputshape=[1,5]i64,[1,5,3],[1,5]bool" in text
    assert "axis 2  3      fixed" in text
    assert "tied to axis 1 of features and axis 1 of hidden" in text
    cli("convert", "text.py:Net", "inputshape=[1,5],[1,5,-1],[1,5]")
    free = cli("convert", "text.py:Net", "inputshape=[1,n],[1,n,3],[1,n]", status=2)
    assert "another in inputshape2" in free.stderr
    assert "do not fit" in cli("check", "text.py:Net", "inputshape=[1,5]", status=2).stderr
