"""The child process that runs ncnn. It needs numpy and ncnn alone, so an emulator can run it.

It works in its current folder: `inputsN.npz` goes in, and `resultN` comes out.
"""

import json
import pickle
import sys
import time
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from patcher.errors import PatcherError
from patcher.net.layers import read_layers
from patcher.net.survey import BlobSummary
from patcher.runtime.generation import Generator
from patcher.runtime.graph import Graph
from patcher.runtime.loader import NcnnModel, open_files
from patcher.runtime.manifest import STATE

_LEAST_RUNS, _MOST_RUNS = 3, 20


def _outputs(model: NcnnModel | Generator, inputs: list[np.ndarray], number: int) -> Any:
    if isinstance(model, Generator):
        return [_plain(model.logits_along(*inputs))]
    return [_plain(array) for array in model.graph.run_blobs(inputs)]


def _calls(model: NcnnModel, inputs: list[np.ndarray], number: int) -> Any:
    names = [blob.name for blob in model.manifest.inputs if blob.role != STATE]
    return [_plain(array) for array in model.step(dict(zip(names, inputs, strict=True))).values()]


def _survey(model: NcnnModel, inputs: list[np.ndarray], number: int) -> Any:
    summaries: dict[str, Any] = {}
    wanted = set(json.loads(Path("blobs.json").read_text(encoding="utf-8")))
    for blob, values in _each_blob(model, inputs, keep=False, wanted=wanted):
        if isinstance(values, str):
            summaries[blob] = summaries[values]
        else:
            summary = BlobSummary.of(values)
            summaries[blob] = summary.shape, _plain(summary.sample), summary.fp16_problem
    return summaries


def _blobs(model: NcnnModel | Generator, inputs: list[np.ndarray], number: int) -> Any:
    files: dict[str, str] = {}
    if isinstance(model, Generator):  # whose blobs belong to no one call
        return files
    for blob, values in _each_blob(model, inputs, keep=True):
        if isinstance(values, str):
            files[blob] = files[values]
        else:
            files[blob] = f"{number}-{len(files)}.npy"
            np.save(files[blob], values.ravel())
    return files


def _times(model: NcnnModel | Generator, inputs: list[np.ndarray], number: int) -> Any:
    """For each graph, the seconds of each layer. A decoder is timed on one token after a prompt."""
    if not isinstance(model, Generator):
        return [_layer_times(model.graph, partial(model.graph.fed, inputs))]
    (prompt,), _, *source = inputs
    text: Any = model.reader(source[0] if source else None)
    text.feed(prompt.tolist())
    times = [_layer_times(text.decoder, partial(text.fed, [0], len(prompt)))]
    if encoder := text.encoder:
        times.append(_layer_times(encoder, partial(encoder.fed, source)))
    return times


def _layer_times(graph: Graph, fed: Callable[[], Any]) -> dict[str, float]:
    """ncnn computes only what an extraction lacks, so each one times a single layer."""
    layers = [layer for layer in read_layers(graph.param) if layer.kind != "Input"]
    runs: list[list[float]] = []
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and sum(map(sum, runs)) < 1):
        runs.append([])
        with fed() as (extractor, _):
            for layer in layers:
                start = time.perf_counter()
                extractor.extract(layer.outputs[0], 1)
                runs[-1].append(time.perf_counter() - start)
    return dict(zip((layer.name for layer in layers), np.min(runs, 0).tolist(), strict=True))


def _each_blob(
    model: NcnnModel, inputs: list[np.ndarray], keep: bool, wanted: Container[str] = ()
) -> Iterator[tuple[str, np.ndarray | str]]:
    """With its values, or with the name of the blob that it is a copy of."""
    ids = {blob.blob for blob in model.manifest.inputs if blob.dtype == "int32"}
    with model.graph.fed(inputs) as (extractor, _):
        extractor.set_light_mode(not keep)
        for layer in read_layers(model.graph.param):
            if ids.intersection(layer.inputs[:1]) and layer.kind != "Embed":
                ids.update(layer.outputs)
            for blob in layer.outputs:
                if wanted and blob not in wanted:
                    continue
                if layer.kind == "Split" and (not wanted or layer.inputs[0] in wanted):
                    yield blob, layer.inputs[0]
                    continue
                status, mat = extractor.extract(blob)
                values = np.zeros(0, "f") if status or mat.empty() else mat.numpy(batch_index=0)
                yield blob, values.view("i") if blob in ids else values


def _plain(array: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    """An emulator has its own numpy, whose pickles another version may not read."""
    return array.shape, array.astype(np.float32, copy=False).tobytes()


def _main(job: str, manifest: str = "", count: str = "0", settings: str = "{}") -> None:
    if job == "vulkan-device":
        found = ncnn.get_gpu_count() and ncnn.get_gpu_info(ncnn.get_default_gpu_index())
        Path("device.txt").write_text(found.device_name() if found else "", encoding="utf-8")
        return
    model: Any = open_files(Path(manifest), **json.loads(settings))
    work = dict(outputs=_outputs, calls=_calls, survey=_survey, blobs=_blobs, times=_times)[job]
    for number in range(int(count)):
        with np.load(f"inputs{number}.npz") as inputs:
            result = work(model, list(inputs.values()), number)
        Path(f"result{number}").write_bytes(pickle.dumps(result, protocol=4))


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except (PatcherError, OSError) as error:
        sys.exit(str(error))
