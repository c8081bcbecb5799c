"""The proof and the benchmark on a device, through the real `ssh` and `adb`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torchvision
from arm_runs import EMULATOR, EMULATOR_CACHE, needs_emulator
from boards import SSHD, Board, over_adb, over_ssh, script
from device_runs import run_on
from generators import llama, mixture
from torch import nn, randn

import patcher
from patcher.devices import building, emulator
from patcher.devices.building import System
from patcher.devices.device import Device
from patcher.devices.remote import remote_devices

pytestmark = [pytest.mark.cpp, pytest.mark.skipif(not SSHD, reason="it needs OpenSSH's server")]
needs_adb = pytest.mark.skipif(not shutil.which("adb"), reason="it needs adb")


@pytest.fixture
def board(tmp_path_factory, ncnn_dir, monkeypatch):
    """Its runners use the builds of ncnn that other tests have made."""
    monkeypatch.setenv("PNNX_PATCHER_CACHE", EMULATOR_CACHE)
    emulated, tools = emulator.EMULATED.home, building.tools_folder()
    monkeypatch.setenv("PNNX_PATCHER_CACHE", str(Path(ncnn_dir).parents[2] / "cache"))
    for link, place in (
        (System(os.uname().machine).home / "ncnn", Path(ncnn_dir).parents[2]),
        (System("aarch64").home, emulated),
        (building.tools_folder(), tools),
    ):
        link.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["ln", "-sfn", place, link], check=True)
    # This machine's runner is not linked statically, so that a test can plant a fault in its libm.
    static = building.toolchain
    monkeypatch.setattr(building, "toolchain", lambda x: static(x) * (x.machine == "aarch64"))
    made = Board(tmp_path_factory.mktemp("board"))
    yield made
    assert made.is_clean()


@pytest.fixture
def ssh(board, monkeypatch):
    with over_ssh(board) as address:
        monkeypatch.setenv("PATH", f"{board.home}/client:{os.environ['PATH']}")
        yield address


@pytest.fixture
def adb(board, monkeypatch):
    with over_adb(board) as server:
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(server.server_address[1]))
        yield server.phones


def as_aarch64(board):
    script(board.home / "bin" / "uname", '[ "$1" = -m ] && echo aarch64 || echo Linux')
    board.launch_with(f'exec {" ".join(EMULATOR)} "$@"')


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 3), nn.Linear(3, 2)

    def forward(self, x):
        bent = torch.tanh(self.first(x))
        return self.last(bent + x[:, :3])


def export(target, model=None, example=None, **options):
    example = randn(1, 4) if example is None else example
    return patcher.export((model or Small()).eval(), "m.pt", example, target=target, **options)


def timed(cli, target, *words):
    done = cli("bench", "m", "--target", target, "--threads", 1, "--runs", 3, "--json", *words)
    rows = json.loads(done.stdout)["measurements"]
    assert [x["precision"] for x in rows] == ["default", "fp32"]
    for row in rows:
        assert 0 < row["low_seconds"] <= row["median_seconds"] <= row["high_seconds"]
        assert row["load_seconds"] > 0 and row["peak_bytes"] > 2**20
    return rows[0]


def test_resnet18(ssh, cli):
    (result,) = export(ssh, torchvision.models.resnet18(), randn(1, 3, 32, 32)).report.targets
    assert result.name == ssh in result.method
    assert ssh in json.dumps(patcher.load("m").manifest.verification)
    assert "layer4.1.conv2" in timed(cli, ssh, "--report", "bench.html")["module_seconds"]
    assert "layer4" in Path("bench.html").read_text()


@needs_emulator
def test_a_generator_on_aarch64(board, ssh, cli):
    as_aarch64(board)
    (result,) = patcher.export(llama(), "m.pt", task="generate", target=ssh).report.targets
    assert result.method.startswith("run on") and "aarch64" in result.method
    assert any("mlp" in name for name in timed(cli, ssh)["module_seconds"])


@pytest.mark.sweep  # the first run builds ncnn with Vulkan
def test_a_mixture_of_experts_on_the_gpu(vulkan, ssh, cli):
    # With the target, an export would mend a mismatch by moving layers off the GPU.
    model, ids = mixture(), torch.randint(3, 96, (1, 12))
    patcher.export(lambda x: model(x, use_cache=False).logits, "m.pt", ids, fp16=False)
    with ExitStack() as sessions:
        _, gpu = remote_devices(f"{ssh}+vulkan", Device(120), sessions)
        (got,) = run_on(gpu, "m", ids)
    wanted = model(ids).logits.detach().numpy()
    assert abs(got - wanted).max() < 0.02 * abs(wanted).max()


def test_a_pipeline_whose_files_are_sent_once(board, ssh, cli):
    script(board.home / "bin" / "tar", f'[ "$1" = xf ] && exec /bin/tar xvf - >>{board.home}/sent\n'
           'exec /bin/tar "$@"')  # fmt: skip
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def refine(x):
        for _ in range(5):
            x = net(x) + 0.1 * torch.randn_like(x)
        return x

    (result,) = patcher.export(
        refine, "m.pt", randn(1, 4), task="pipeline", target=ssh
    ).report.targets
    assert result.method.startswith("run on")
    sent = [x for x in (board.home / "sent").read_text().split() if x != "job"]
    assert len(sent) == len(set(sent)) > 3
    timed(cli, ssh)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("return x / 2;", "mismatch"),
        ("return *(volatile float*)0;", "ncnn-crashed"),
    ],
)
def test_a_planted_fault_is_named_by_its_line(board, ssh, cli, body, code):
    library = board.home / "fault.so"
    source = f"float tanhf(float x) {{ {body} }}"
    subprocess.run(["gcc", "-xc", "-", "-shared", "-o", library], input=source.encode(), check=True)
    board.launch_with(f'LD_PRELOAD={library} exec "$@"')
    with pytest.raises(patcher.ExportError) as caught:
        export(ssh)
    assert caught.value.findings[0].code == code
    assert "bent = torch.tanh(self.first(x))" in str(caught.value)
    assert not Path("m.ncnn.param").exists()


def test_a_result_that_changes_from_run_to_run(board, ssh, cli):
    library = board.home / "fault.so"
    source = "double tanh(double); int n; float tanhf(float x) { return tanh(x) + 1e-6 * n++; }"
    command = ["gcc", "-xc", "-", "-shared", "-fPIC", "-o", library]
    subprocess.run(command, input=source.encode(), check=True)
    board.launch_with(f'LD_PRELOAD={library} exec "$@"')
    assert "unstable" in [finding.code for finding in export(ssh).report.findings]


@needs_emulator
def test_a_layer_that_fails_there_in_fp16_alone_is_kept_in_fp32(board, ssh, cli, monkeypatch):
    """ncnn's own fault, with the workaround taken away."""
    as_aarch64(board)
    monkeypatch.setattr("patcher.net.faults.FAULTS", ())
    model = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.Conv2d(16, 16, 1))
    assert export(ssh, model, randn(1, 16, 6, 28)).report.targets[0].method.startswith("run on")
    lines = Path("m.ncnn.param").read_text().splitlines()
    assert [" 31=" in x for x in lines if x.startswith("Convolution")] == [True, False]


@pytest.mark.parametrize(
    ("launcher", "error", "words"),
    [
        ('ln -s /dev/full out/0; "$@"; s=$?; rm out/0; exit $s', patcher.UsageError, "is full"),
        ("kill -9 $PPID", patcher.UsageError, "lost the connection"),
        ("exec sleep 60", patcher.ExportError, "did not finish in 8 seconds"),
    ],
)
def test_trouble_on_the_device_leaves_earlier_files(board, ssh, cli, launcher, error, words):
    export(())
    before = {path: path.read_bytes() for path in Path().glob("m*")}
    board.launch_with(launcher)
    with pytest.raises(error, match=words):
        export(ssh, timeout=8)
    assert {path: path.read_bytes() for path in Path().glob("m*")} == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_leaves_nothing_on_the_device(board, ssh, cli, ending):
    export(ssh)
    board.launch_with(f"echo $$ >{board.home}/pid; exec sleep 60")
    command = [sys.executable, "-m", "patcher", "bench", "m", "--target", ssh]
    with subprocess.Popen(command) as bench:
        while not (board.home / "pid").exists():
            assert bench.poll() is None
            time.sleep(0.1)
        (folder,) = board.temporary.iterdir()
        assert folder.stat().st_mode & 0o077 == 0
        bench.send_signal(ending)
    assert board.is_clean()


def test_an_unknown_host_is_refused(board, ssh, cli):
    (board.home / "known").write_text("")
    with pytest.raises(patcher.UsageError, match="Host key verification failed"):
        export(ssh)


@pytest.mark.parametrize(
    "address", ["ssh://-oProxyCommand=x", "ssh://a b", "ssh://$(x)@a", "ssh://a:b", "adb://-d"]
)
def test_an_address_is_never_an_option_or_shell_syntax(address, cli):
    with pytest.raises(patcher.UsageError, match="is not of the form"):
        export(address)


@needs_adb
def test_through_adb(adb, cli):
    adb["R58M"] = "device"
    assert "adb://R58M" in export("adb").report.targets[0].method
    timed(cli, "adb://R58M")


@needs_adb
@pytest.mark.parametrize(
    ("phones", "address", "words"),
    [
        ({}, "adb", "no Android device: connect one"),
        ({"a": "device", "b": "device"}, "adb", "several devices.*adb://a"),
        ({"a": "device"}, "adb://b", "no Android device b: adb sees a"),
        ({"a": "unauthorized"}, "adb", "allow USB debugging"),
    ],
)
def test_a_phone_that_cannot_be_used(adb, cli, phones, address, words):
    adb.update(phones)
    with pytest.raises(patcher.UsageError, match=words):
        export(address)


@needs_adb
def test_a_phone_needs_the_ndk(board, adb, cli, monkeypatch):
    adb["a"] = "device"
    script(board.home / "bin" / "getprop", "echo arm64-v8a")
    for name in [name for name in os.environ if name.startswith(("ANDROID_NDK", "ANDROID_HOME"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(board.home))
    with pytest.raises(patcher.UsageError, match="no Android NDK here"):
        export("adb")
