"""Conversions through real pnnx and ncnn, judged by the scoreboard's judge, not by the product."""

import faulthandler
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import judge
import pytest
import torch
from case import Fn
from cpp_runs import Cpp, built_driver
from kernel_sweep.cases import all_cases
from round_trip import checked_round_trips
from score import export_with_pnnx
from typer.testing import CliRunner

import patcher
from patcher.cli.main import app
from patcher.devices.device import Device
from patcher.devices.vulkan import vulkan_devices
from patcher.lowering.rules import load_rules
from patcher.plugins import MODULE_PATCHES, RULES, load_plugins

DEFAULTS = {"fp16": False, "timeout": 60}


@dataclass
class Converted:
    model: torch.nn.Module
    stem: Path
    result: torch.nn.Module

    @property
    def layers(self):
        lines = Path(f"{self.stem}.ncnn.param").read_text().splitlines()[2:]
        return [line.split()[0] for line in lines]

    @property
    def patches(self):
        return {patch.name for patch in self.result.report.patches}

    @property
    def loaded(self):
        return patcher.load(self.stem)

    def ncnn(self, *inputs):
        return [torch.from_numpy(array) for array in self.loaded(*inputs).values()]

    def assert_matches(self, *inputs, fp16=False):
        expected = judge.reference(self.model, inputs)
        judge.compare(expected, judge.run_ncnn(self.stem, inputs, len(expected)), fp16)


def as_module(model):
    return model.eval() if isinstance(model, torch.nn.Module) else Fn(model)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["PNNX_PATCHER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"  # for child processes: each worker has one core


@pytest.fixture(autouse=True, scope="session")
def _crashes_logged(pytestconfig):
    if worker := os.getenv("PYTEST_XDIST_WORKER"):
        faulthandler.enable((pytestconfig.cache.mkdir("crashes") / worker).open("w"))


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(report, sched):
    """Adds the signal and the innermost calls. xdist names only the test."""
    log = sched.config.cache.mkdir("crashes") / report.node.gateway.id
    threads = log.read_text().split("\n\n") if log.exists() else []
    ours = (x for x in threads if x.startswith(("Fatal", "Current")))
    report.longrepr = "\n".join([report.longrepr, *"\n".join(ours).splitlines()[:15]])


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def converts(tmp_path_factory):
    """Exports a module or a function, and has the judge check the files on the example."""
    swept = {"Input", "MemoryData", *(case.kind for case in all_cases())}

    def convert(model, *inputs, **options):
        model, stem = as_module(model), tmp_path_factory.mktemp("converted") / "model"
        with checked_round_trips():
            result = patcher.export(model, f"{stem}.pt", inputs, **{**DEFAULTS, **options})
        converted = Converted(model, stem, result)
        converted.assert_matches(*inputs, fp16=options.get("fp16", False))
        assert swept.issuperset(converted.layers), "add the new kind to the kernel sweep"
        return converted

    return convert


@pytest.fixture
def refused(tmp_path):
    """The errors of an export that must fail and leave no file."""
    folders = count()

    def refuse(model, *inputs, **options):
        folder = tmp_path / f"refused{next(folders)}"
        with pytest.raises(patcher.ExportError) as caught:
            patcher.export(as_module(model), folder / "m.pt", inputs, **{**DEFAULTS, **options})
        assert not folder.exists()
        return [finding for finding in caught.value.findings if finding.is_error]

    return refuse


@pytest.fixture
def stock(tmp_path):
    """Runs stock pnnx and returns its files' stem."""

    def convert(model, *inputs):
        export_with_pnnx(as_module(model), tmp_path / "stock.pt", inputs, None)
        return tmp_path / "stock"

    return convert


@pytest.fixture(scope="session")
def ncnn_dir():
    """Of ncnn as a C++ library, for CMake."""
    script = Path(__file__).parents[1] / "scripts" / "build_ncnn"
    environment = {**os.environ, "PYTHON": sys.executable}
    return subprocess.check_output(script, env=environment, text=True).strip()


@pytest.fixture(scope="session")
def cpp(ncnn_dir):
    return Cpp(built_driver(ncnn_dir))


@pytest.fixture(scope="session")
def vulkan():
    """In fp32, with fp16 storage, and with fp16 arithmetic."""
    if not (modes := vulkan_devices(Device(120))):
        pytest.skip("there is no Vulkan device; Debian's mesa-vulkan-drivers has one for the CPU")
    return modes


@pytest.fixture
def own_patches():
    """Removes the rules and module patches that a test registers."""
    load_rules()
    load_plugins()
    before = [(registry, set(registry.by_name)) for registry in (RULES, MODULE_PATCHES)]
    yield
    for registry, names in before:
        for name in set(registry.by_name) - names:
            registry.remove(name)


@pytest.fixture
def command(tmp_path):
    """Runs the installed command in the test's folder."""

    def run(*arguments, status=0, env=None):
        done = subprocess.run(
            [sys.executable, "-m", "patcher", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Like `command`, but in this process, which saves importing torch again."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(*arguments, status=0):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return run
