"""Whatever goes wrong, earlier outputs stay, and no process or scratch file does."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pnnx
import pytest
import torch
from torch import nn

import patcher
from patcher.bundle.files import Files
from patcher.capture.dynamic import capture_all_sizes
from patcher.devices.device import Device
from patcher.sources.subject import Subject
from patcher.verify.trials import FRESH_TRIALS, FreshTrials, example_trials

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc"),
]

X = torch.ones(1, 4)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """The path of an earlier export, which the test must leave as it was."""
    folder = tmp_path / "work"
    (folder / "scratch").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "scratch"))
    monkeypatch.setenv("TMPDIR", str(folder / "scratch"))
    patcher.export(nn.Linear(4, 2), folder / "m.pt", X)
    before = contents(folder)
    yield folder / "m.pt"
    assert contents(folder) == before


def pnnx_then(ending, folder):
    """A program that runs the real pnnx, and then ends badly."""
    path = folder / "pnnx"
    path.write_text(f'#!/bin/sh\n"{pnnx.EXEC_PATH}" "$@"\necho $$ >"{folder}/pid"\n{ending}\n')
    path.chmod(0o755)
    return str(path)


def is_running(pid_file):
    status = Path(f"/proc/{pid_file.read_text().strip()}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("kill -SEGV $$", "pnnx-crashed", "SIGSEGV"),
        ("exec sleep 600", "pnnx-timeout", "did not finish"),
        ("rm model.ncnn.bin", "pnnx-crashed", "wrote no ncnn files"),
        ("sed -i s/InnerProduct/torch.var/ *.param", "pnnx-incomplete", "torch.var"),
        (": >model.ncnn.bin", "pnnx-crashed", "do not fit"),
        ("sed -i s/out0/other/ *.param", "ncnn-crashed", "ncnn"),
    ],
)
def test_a_failing_tool_is_a_finding_with_its_log(ending, code, words, earlier, monkeypatch):
    folder = earlier.parents[1]
    monkeypatch.setattr(pnnx, "EXEC_PATH", pnnx_then(ending, folder))
    with pytest.raises(patcher.ExportError) as caught:
        patcher.export(nn.Linear(4, 3), earlier, X, timeout=8 if "sleep" in ending else 60)
    (finding,) = caught.value.findings
    assert finding.code == code
    assert words in finding.message
    assert finding.log
    assert not is_running(folder / "pid")


def test_an_ncnn_that_hangs_is_ended(converts):
    manifest = converts(nn.ReLU(), X).stem.with_suffix(".patcher.json")
    manifest.unlink()
    os.mkfifo(manifest)  # which nobody writes to
    with pytest.raises(patcher.ExportError, match="ncnn-timeout"):
        Device(timeout=1).run(Files(manifest), [[X.numpy()]])


INTERRUPTED = """
import signal, sys, pnnx, torch, patcher
signal.signal(signal.SIGINT, signal.default_int_handler)
pnnx.EXEC_PATH = sys.argv[1]
patcher.export(torch.nn.Linear(4, 3), sys.argv[2], torch.ones(1, 4))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run(number, earlier):
    folder = earlier.parents[1]
    arguments = [INTERRUPTED, pnnx_then("exec sleep 600", folder), earlier]
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder)}
    with subprocess.Popen([sys.executable, "-c", *arguments], env=environment) as child:
        while child.poll() is None and not (folder / "pid").exists():
            time.sleep(0.1)
        child.send_signal(number)
    assert child.returncode
    assert not is_running(folder / "pid")


@pytest.mark.parametrize(("owner", "name"), [(shutil, "move"), (Path, "replace")])
def test_a_disk_that_fills_while_the_files_are_written(owner, name, earlier, monkeypatch):
    original, calls = getattr(owner, name), iter(range(99))

    def fourth_fails(*args):
        if next(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*args)

    monkeypatch.setattr(owner, name, fourth_fails)
    with pytest.raises(patcher.UsageError, match="the disk is full"):
        patcher.export(nn.Linear(4, 3), earlier, X)


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("/sys/m.pt", "read-only"), (f"{__file__}/m.pt", "is not a folder")],
)
def test_a_folder_that_cannot_be_written(path, complaint):
    with pytest.raises(patcher.UsageError, match=complaint):
        patcher.export(nn.ReLU(), path, X)


@pytest.mark.parametrize("width", [200, pytest.param(3000, marks=pytest.mark.sweep)])
def test_a_trace_that_cannot_be_written(width, earlier):
    import resource

    model, limits = nn.Linear(3000, width), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(patcher.UsageError, match="the limit on its size"):
            patcher.export(model, earlier, torch.ones(1, 3000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_running_out_of_memory(tmp_path):
    with pytest.raises(patcher.UsageError, match="memory ran out"):
        patcher.export(lambda x: x.repeat(1 << 28, 1 << 28).sum(), tmp_path / "m.pt", X)


@torch.library.custom_op("failures::trusting", mutates_args=())
def trusting(x: torch.Tensor) -> torch.Tensor:
    """Dies on a negative first value, as a compiled operator may on an index that it trusts."""
    if type(x) is torch.Tensor and not x.is_meta and np.asarray(x)[0] < 0:
        os.kill(os.getpid(), signal.SIGSEGV)
    return x * 2


def test_a_draw_that_would_kill_the_process_is_replaced():
    subject = Subject(trusting, torch.linspace(1, -3, 9))
    program, (example,) = capture_all_sizes(subject, ()).program, example_trials(subject)
    trials = FreshTrials(subject, program, example).run()
    assert len(trials) == FRESH_TRIALS
    assert all(trial.inputs[0][0] >= 0 for trial in trials)
