"""Runs converted files in stock ncnn, in a child process that has no torch."""

import json
import pickle
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from patcher.net.survey import BlobSummary, Survey
from patcher.report.progress import counting
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.process import Python, run_in_ncnn, this_python
from patcher.toolchain.runner import Arrays

_CHILD = "patcher.toolchain.ncnn_child"


@dataclass(frozen=True)
class Backend:
    """Where ncnn runs, and with which options."""

    name: str = "ncnn"
    threads: int | None = None
    options: tuple[str, ...] | None = ()  # the `use_...` switches that are on; None for ncnn's own
    python: Python = field(default_factory=this_python)

    @property
    def uses_fp16(self) -> bool:
        return self.options is None or "fp16_storage" in self.options


@dataclass(frozen=True)
class NcnnRunner:
    """Everything runs through the manifest, as users' programs will, which proves it too."""

    files: NcnnFiles
    timeout: float
    backend: Backend = field(default_factory=Backend)

    @property
    def name(self) -> str:
        return self.backend.name

    def run(self, trials: Sequence[Arrays]) -> list[list[np.ndarray]]:
        """The float32 outputs for each list of inputs, all from one loaded net."""
        return self._outputs("outputs", trials)

    def run_in_turn(self, calls: Sequence[Arrays]) -> list[list[np.ndarray]]:
        """The inputs leave out the state, which the loader carries."""
        return self._outputs("calls", calls)

    def _outputs(self, job: str, trials: Sequence[Arrays]) -> list[list[np.ndarray]]:
        with tempfile.TemporaryDirectory(dir=self.files.folder) as folder:
            results = self._ask(job, trials, Path(folder))
        return [[_array(*output) for output in outputs] for outputs in results]

    def survey(self, inputs: Arrays, blobs: Iterable[str] = ()) -> Survey:
        """Of these blobs, or of all."""
        with tempfile.TemporaryDirectory(dir=self.files.folder) as folder:
            Path(folder, "blobs.json").write_text(json.dumps([*blobs]), encoding="utf-8")
            (found,) = self._ask("survey", [inputs], Path(folder))
        return {
            blob: BlobSummary(shape, _array(*sample), problem)
            for blob, (shape, sample, problem) in found.items()
        }

    def times(self, inputs: Arrays) -> list[dict[str, float]]:
        """For each graph, the seconds by layer."""
        with tempfile.TemporaryDirectory(dir=self.files.folder) as folder:
            return self._ask("times", [inputs], Path(folder))[0]

    def blobs(self, trials: Sequence[Arrays]) -> list[dict[str, np.ndarray]]:
        """For each list of inputs, what each layer wrote, flat. The arrays stay on disk."""
        folder = Path(tempfile.mkdtemp(dir=self.files.folder))
        return [
            {blob: np.load(folder / file, "r") for blob, file in files.items()}
            for files in self._ask("blobs", trials, folder)
        ]

    def _ask(self, job: str, trials: Sequence[Arrays], folder: Path) -> list[Any]:
        for number, inputs in enumerate(trials):
            np.savez(folder / f"inputs{number}.npz", *inputs)
        settings = json.dumps({"threads": self.backend.threads, "options": self.backend.options})
        arguments = [job, f"../{self.files.manifest.name}", str(len(trials)), settings]
        with counting(lambda: len([*folder.glob("result*")]), len(trials)):
            run_in_ncnn(_CHILD, arguments, folder, self.timeout, self.backend.python)
        return [pickle.loads((folder / f"result{n}").read_bytes()) for n in range(len(trials))]


def vulkan_device(folder: Path, timeout: float) -> str:
    """The name of the device that ncnn would use, or nothing."""
    run_in_ncnn(_CHILD, ["vulkan-device"], folder, timeout, this_python())
    return (folder / "device.txt").read_text(encoding="utf-8")


def _array(shape: tuple[int, ...], content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.float32).reshape(shape)
