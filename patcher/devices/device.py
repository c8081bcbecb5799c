"""Runs written files in stock ncnn, in a child process that has no torch."""

import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from patcher.bundle.files import Files, new_folder
from patcher.devices.arrays import Arrays, read_arrays, write_arrays
from patcher.net.survey import BlobSummary, Survey
from patcher.report.progress import counting
from patcher.toolchain.process import run_in_ncnn, this_python

_CHILD = "patcher.devices.child"


@dataclass(frozen=True)
class Results:
    """The outputs for each case. They wait on disk, and go with the files that gave them."""

    paths: Sequence[Path]
    seconds: float = 0  # for a case, on average
    layer_seconds: Sequence[dict[str, float]] = ()  # for each graph, if they were asked for

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return map(read_arrays, self.paths)


@dataclass(frozen=True)
class Timing:
    load_seconds: float
    seconds: Sequence[float]  # of each case
    peak_bytes: int  # of the whole process
    layer_seconds: Sequence[dict[str, float]]  # for each graph, if they were asked for
    ncnn_seconds: Sequence[float] = ()  # of each case, where the runtime can tell


@dataclass(frozen=True)
class Device:
    """Where ncnn runs, and with which options. It runs files through the loader, as users will."""

    timeout: float
    name: str = "ncnn"
    threads: int | None = None
    options: tuple[str, ...] | None = ()  # the `use_...` switches that are on; None for ncnn's own
    target: str = ""  # that asked for it
    place: str = ""  # as in "run on PLACE"
    most_cases: int | None = None  # if it is too slow for them all

    @property
    def uses_fp16(self) -> bool:
        return self.options is None or "fp16_storage" in self.options

    def results(
        self, files: Files, cases: Sequence[Path], is_raw: bool = True, is_timed: bool = False
    ) -> Results:
        """All from one loaded model. Cases that are not raw follow one another, as calls do."""
        folder = new_folder(files.folder)
        paths = [folder / str(number) for number in range(len(cases))]
        with counting(lambda: sum(map(Path.exists, paths)), len(cases)):
            seconds, layers = self.ask("results", files, cases, paths, is_raw, is_timed)
        return Results(paths, float(np.mean(seconds[1:] or seconds)), layers)  # the first warms up

    def timing(self, files: Files, cases: Sequence[Path], by_layer: bool) -> Timing:
        """By the clock on the wall."""
        return Timing(*self.ask("timing", files, cases, by_layer))

    def run(self, files: Files, cases: Sequence[Arrays]) -> list[list[np.ndarray]]:
        """Every output blob, for each list of all the input blobs."""
        return [*self.results(files, self._stored(files, cases))]

    def calls(self, files: Files, inputs: Arrays) -> list[tuple[str, list[list[float]]]]:
        """Of a pipeline: each graph that it calls, with samples of the results."""
        return self.ask("calls", files, *self._stored(files, [inputs]))

    def survey(self, files: Files, inputs: Arrays, blobs: Iterable[str] = ()) -> Survey:
        """Of these blobs of the first graph, or of all."""
        found = self.ask("survey", files, *self._stored(files, [inputs]), [*blobs])
        return {
            blob: BlobSummary(shape, np.array(sample, np.float32), problem)
            for blob, (shape, sample, problem) in found.items()
        }

    def blobs(self, files: Files, cases: Sequence[Arrays]) -> list[dict[str, np.ndarray]]:
        """For each list of inputs, what each layer wrote, flat. The arrays stay on disk."""
        found = self.ask("blobs", files, self._stored(files, cases))
        return [{blob: np.load(path, "r") for blob, path in each.items()} for each in found]

    def ask(self, job: str, files: Files, *arguments: Any) -> Any:
        """Calls a function of the child, or `module:function`, with the model and `arguments`."""
        request = job, [files.path, self.threads, self.options], arguments
        with tempfile.TemporaryDirectory(dir=files.folder) as name:
            text = json.dumps(request, default=lambda path: str(path.absolute()))
            Path(name, "job.json").write_text(text, encoding="utf-8")
            run_in_ncnn(_CHILD, [], Path(name), self.timeout, this_python())
            return pickle.loads(Path(name, "answer").read_bytes())

    def _stored(self, files: Files, cases: Sequence[Arrays]) -> list[Path]:
        folder = new_folder(files.folder)
        return [write_arrays(folder / str(number), x) for number, x in enumerate(cases)]
