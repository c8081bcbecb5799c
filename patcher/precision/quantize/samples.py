"""Calibration samples, which wait on disk so that memory does not grow with their number."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from patcher.bundle.bundle import Graph
from patcher.bundle.files import new_folder
from patcher.devices.arrays import Arrays, write_arrays
from patcher.errors import UsageError
from patcher.interface.preparing import Prepared
from patcher.report.progress import step
from patcher.runtime.checks import checked_sizes, converted
from patcher.runtime.manifest import Blob, Ports
from patcher.verify.proof import Workspace

Inputs = Mapping[str, Tensor]

MEASURING = "patcher.precision.quantize.measuring"  # the jobs of the child process
HELD_OUT_EVERY = 4
_MOST_HELD_OUT = 256
_PROGRESS_EVERY = 50
_LARGEST_UNSCALED = 4


def stored(samples: Iterable[Arrays], scratch: Path) -> list[Path]:
    folder, paths = new_folder(scratch), list[Path]()
    for arrays in samples:
        if len(paths) % _PROGRESS_EVERY == 0:
            step(f"Reading calibration sample {len(paths) + 1}")
        paths.append(write_arrays(folder / str(len(paths)), arrays))
    return paths


def stored_for(
    graph: Graph, prepared: Prepared, given: Iterable[Inputs] | None, workspace: Workspace
) -> list[Path]:
    """Each with every input of the graph. With none given, they are those of the test set."""
    trials = [dict(zip(prepared.subject.names, x, strict=True)) for x in prepared.tests.inputs]
    if (first := next(samples := iter(trials if given is None else given), None)) is None:
        return []
    blobs = [blob for blob in graph.ports.inputs if blob.name in first or not blob.role]
    paths = stored(
        _fitted(chain([first], samples), trials[0], blobs, graph.ports), workspace.folder
    )
    if len(blobs) < len(graph.ports.inputs):
        files = graph.alone(workspace.folder)
        workspace.here.ask(f"{MEASURING}:complete", files, paths, [blob.name for blob in blobs])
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


def _fitted(
    samples: Iterable[Inputs], example: Inputs, blobs: list[Blob], ports: Ports
) -> Iterator[Arrays]:
    """In the graph's order and dtypes. A batch that is too large becomes several samples."""
    for number, given in enumerate(samples, 1):
        try:
            for blob in (blob for blob in blobs if blob.name in given):
                _require_scaled(blob.name, given[blob.name], example[blob.name])
            tensors = (given.get(blob.name, example[blob.name]).detach().cpu() for blob in blobs)
            arrays = [
                converted(b, x.float() if x.is_floating_point() else x)
                for b, x in zip(blobs, tensors, strict=True)
            ]
            for part in _batches(arrays, blobs[0].shape[:1]):
                checked_sizes(ports, [(blob, x.shape) for blob, x in zip(blobs, part, strict=True)])
                yield part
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
