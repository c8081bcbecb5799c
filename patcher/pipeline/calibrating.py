"""Runs a graph's nets over its samples: for ranges, for each layer's harm, and for quality."""

import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from patcher.errors import UsageError
from patcher.net.net import Net
from patcher.runtime.graph import checked_sizes, converted
from patcher.runtime.manifest import Manifest
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.process import run_in_ncnn, this_python
from patcher.toolchain.samples import read_sample, write_sample

Arrays = dict[str, np.ndarray]

HELD_OUT_EVERY = 4
_CHILD = "patcher.toolchain.calibration_child"
_MOST_HELD_OUT = 256
_PROGRESS_EVERY = 50
_LARGEST_UNSCALED = 4


@dataclass(frozen=True)
class Results:
    files: Sequence[Path]
    seconds: float  # for a sample, on average

    def __iter__(self) -> Iterator[Arrays]:
        return map(read_sample, self.files)


@dataclass(frozen=True)
class Bench:
    folder: Path
    timeout: float
    carries_state: bool = False  # from each sample to the next, in place of the one that it holds

    def ask(self, job: str, files: NcnnFiles, *arguments: Any) -> Any:
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            Path(name, "job.pickle").write_bytes(pickle.dumps((job, (files.manifest, *arguments))))
            run_in_ncnn(_CHILD, [], Path(name), self.timeout, this_python())
            return pickle.loads(Path(name, "answer.pickle").read_bytes())

    @contextmanager
    def written(self, net: Net, manifest: Manifest) -> Iterator[NcnnFiles]:
        files = NcnnFiles.write(net, manifest, self.folder)
        yield files
        shutil.rmtree(files.folder)

    def results(
        self,
        files: NcnnFiles,
        samples: Sequence[Path],
        threads: int | None = None,
        after: Sequence[Path] = (),
    ) -> Results:
        """They lie beside the files, and go with them. The samples in `after` run first."""
        folder, run = Path(tempfile.mkdtemp(dir=files.folder)), [*after, *samples]
        paths = [folder / str(number) for number in range(len(run))]
        seconds = self.ask("outputs", files, run, paths, threads, self.carries_state)
        mean = float(np.mean(seconds[1:] or seconds))  # the first warms up
        return Results(paths[len(after) :], mean)

    def stored(self, samples: Iterable[Arrays], on_step: Callable[[str], None]) -> list[Path]:
        folder, paths = Path(tempfile.mkdtemp(dir=self.folder)), list[Path]()
        for arrays in samples:
            if len(paths) % _PROGRESS_EVERY == 0:
                on_step(f"Reading calibration sample {len(paths) + 1}")
            paths.append(write_sample(folder / str(len(paths)), arrays))
        return paths


def split(samples: Sequence[Any], are_a_run: bool = False) -> tuple[list[Any], list[Any]]:
    """Those that calibrate, and those that are held out to judge the result.

    Errors add up in a model's state, so the end of a run is held out.
    """
    if len(samples) < HELD_OUT_EVERY:
        raise UsageError(
            f"calibration needs at least {HELD_OUT_EVERY} samples, and has {len(samples)}"
        )
    if are_a_run:
        count = min(len(samples) // HELD_OUT_EVERY, _MOST_HELD_OUT)
        return list(samples[:-count]), list(samples[-count:])
    held = range(HELD_OUT_EVERY - 1, len(samples), HELD_OUT_EVERY)
    held = held[:: -(-len(held) // _MOST_HELD_OUT)]
    return [x for place, x in enumerate(samples) if place not in held], [
        samples[place] for place in held
    ]


def fitted(
    samples: Iterable[Mapping[str, Tensor]], example: Mapping[str, Tensor], manifest: Manifest
) -> Iterator[Arrays]:
    """In the graph's order and dtypes. A batch that is too large becomes several samples."""
    for number, given in enumerate(samples, 1):
        blobs = [blob for blob in manifest.inputs if blob.name in given or not blob.role]
        try:
            for blob in (blob for blob in blobs if blob.name in given):
                _require_scaled(blob.name, given[blob.name], example[blob.name])
            tensors = (given.get(blob.name, example[blob.name]).detach().cpu() for blob in blobs)
            arrays = [
                converted(b, x.float() if x.is_floating_point() else x)
                for b, x in zip(blobs, tensors, strict=True)
            ]
            for part in _batches(arrays, blobs[0].shape[:1]):
                checked_sizes(
                    manifest, [(blob, x.shape) for blob, x in zip(blobs, part, strict=True)]
                )
                yield {blob.name: x for blob, x in zip(blobs, part, strict=True)}
        except UsageError as error:
            raise UsageError(f"calibration sample {number}: {error}") from None


def _require_scaled(name: str, sample: Tensor, example: Tensor) -> None:
    """Whole numbers suit a float input only if its example has values as large as theirs."""
    if example.is_floating_point() and not sample.is_floating_point() and sample.numel():
        largest, usual = (float(x.float().abs().max()) for x in (sample, example))
        if largest > _LARGEST_UNSCALED * max(usual, 1):
            raise UsageError(
                f"{name} holds {sample.dtype} values up to {largest:g}, and the example floats up "
                f"to {usual:.3g}; give the samples as floats, scaled as the model takes them"
            )


def _batches(arrays: list[np.ndarray], wanted: Sequence[int | str]) -> list[list[np.ndarray]]:
    given = arrays[0].shape[:1]
    if not (given and wanted and isinstance(size := wanted[0], int)) or given[0] <= size:
        return [arrays]
    starts = range(0, given[0] - size + 1, size)
    return [[x[i : i + size] if x.shape[:1] == given else x for x in arrays] for i in starts]
