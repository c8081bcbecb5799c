"""A device that runs the C++ runner: an emulator, a board over ssh, or a phone over adb."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from patcher.bundle.cpp.folder import read_words, write_words
from patcher.bundle.cpp.header import has_tokenizer
from patcher.bundle.files import Files, new_folder, relocated
from patcher.devices.arrays import Arrays, read_arrays, write_arrays
from patcher.devices.building import System, runner_for
from patcher.devices.device import Device, Results, Timing
from patcher.devices.session import Session
from patcher.errors import ExportError
from patcher.net.layers import read_layers, running_layers
from patcher.net.survey import BlobSummary, Survey
from patcher.runtime.digests import digest_of
from patcher.runtime.packing import packed


@dataclass(frozen=True)
class RunnerDevice(Device):
    session: Session = field(kw_only=True)
    system: System = field(kw_only=True)

    def results(
        self, files: Files, cases: Sequence[Path], is_raw: bool = True, is_timed: bool = False
    ) -> Results:
        folder, timing = self._results(files, cases, is_raw, is_timed)
        paths = [folder / str(number) for number in range(len(cases))]
        for path in paths:
            write_arrays(path, read_words(path))
        seconds = float(np.mean(timing.seconds[1:] or timing.seconds))
        return Results(paths, seconds, timing.layer_seconds)

    def timing(self, files: Files, cases: Sequence[Path], by_layer: bool) -> Timing:
        return self._results(files, cases, True, by_layer)[1]

    def calls(self, files: Files, inputs: Arrays) -> list[tuple[str, list[list[float]]]]:
        """The runner does not follow a pipeline's calls. Each graph has been proved by itself."""
        return []

    def survey(self, files: Files, inputs: Arrays, blobs: Iterable[str] = ()) -> Survey:
        found = self._blobs(files, self._stored(files, [inputs])[0], set(blobs))
        return {blob: BlobSummary.of(*read_words(path)) for blob, path in found.items()}

    def blobs(self, files: Files, cases: Sequence[Arrays]) -> list[dict[str, np.ndarray]]:
        found = (self._blobs(files, case, set()) for case in self._stored(files, cases))
        return [{blob: read_words(path)[0].ravel() for blob, path in x.items()} for x in found]

    def _results(
        self, files: Files, cases: Sequence[Path], is_raw: bool, is_timed: bool
    ) -> tuple[Path, Timing]:
        graphs = files.manifest.graphs if is_timed else []
        timed = [running_layers(read_layers(files.folder / x.param), x) for x in graphs]
        blobs = [[layer.outputs[0] for layer in each] for each in timed]
        try:
            folder = self._run(files, cases, is_raw=is_raw, is_timed=is_timed, timed_blobs=blobs)
        except ExportError as error:
            if "was ended by" in error.findings[0].message and not files.manifest.graphs[1:]:
                self._narrow(files, cases, error)
            raise
        whole, inside, (loading, memory, _), *layers = (
            x.tolist() for x in read_words(folder / "times")
        )
        pairs = zip(timed, layers, strict=True)
        by_name = [dict(zip((x.name for x in each), times, strict=False)) for each, times in pairs]
        return folder, Timing(loading, whole, int(memory), by_name, inside)

    def _narrow(self, files: Files, cases: Sequence[Path], crash: ExportError) -> None:
        """It names the layer in the crash's finding."""
        try:
            for case in cases:
                self._blobs(files, case, set())
        except ExportError as error:
            if error.findings[0].layer:
                crash.findings[0] = error.findings[0]

    def _blobs(self, files: Files, case: Path, wanted: set[str]) -> dict[str, Path]:
        writers = {
            blob: x for x in files.layers for blob in x.outputs if blob in (wanted or [blob])
        }
        try:
            folder = self._run(files, [case], blobs=[*writers])
        except ExportError as error:
            with suppress(IndexError):
                layer = writers[re.findall(r"(?m)^computing (\S+)$", error.findings[0].log)[-1]]
                why = f"it crashes in the layer {layer.name} ({layer.kind})"
                error.findings[0] = replace(error.findings[0], why=why, layer=layer.name, log="")
            raise
        return {blob: folder / str(number) for number, blob in enumerate(writers)}

    def _run(self, files: Files, cases: Sequence[Path], **asked: Any) -> Path:
        """Each file there is named after its digest."""
        manifest, folder = files.manifest, new_folder(files.folder)
        runner = runner_for(self.system, manifest.is_pipeline and has_tokenizer(manifest))
        names = {name: digest.replace(":", "-") for name, digest in manifest.digests.items()}
        sent = {names[name]: files.folder / name for name in names} | {runner.name: runner}
        words = [write_words(folder / f"case{n}", read_arrays(x)) for n, x in enumerate(cases)]
        case_names = [digest_of(path).replace(":", "-") for path in words]
        job = {
            "manifest": relocated(manifest, names).as_stored(),
            "options": None if self.options is None else dict.fromkeys(self.options, True),
            "has_vulkan": self.system.has_vulkan,
            "threads": self.threads,
            "cases": case_names,
        }
        (path := folder / "job").write_bytes(packed(job | asked))
        sent |= dict(zip(case_names, words, strict=True)) | {"job": path}
        self.session.run(runner.name, sent, folder, self.timeout)
        return folder / "out"
