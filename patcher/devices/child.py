"""The child process that runs ncnn. It needs numpy and ncnn alone, and so starts quickly.

It reads `job.json` in its current folder, and leaves `answer` there.
"""

import json
import pickle
import sys
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from patcher.devices.arrays import read_arrays, write_arrays
from patcher.errors import PatcherError
from patcher.net.layers import read_layers, running_layers
from patcher.net.survey import BlobSummary
from patcher.runtime.engine import NcnnEngine
from patcher.runtime.interpreter import Values
from patcher.runtime.loader import open_files
from patcher.toolchain.systems import peak_memory

_LEAST_RUNS, _MOST_RUNS = 3, 20
_SAMPLED = 2048


def results(
    model: Any, cases: Sequence[str], paths: Sequence[str], is_raw: bool, is_timed: bool
) -> Any:
    """The seconds of each case, and those of each layer in each graph's last call."""
    engines, seconds = model.loaded.engines.values(), []
    last = [_watched(engine) for engine in engines if is_timed]
    for case, path in zip(cases, paths, strict=True):
        inputs, start = read_arrays(case), time.thread_time()
        outputs = model.replay(inputs, is_raw)
        seconds.append(time.thread_time() - start)
        write_arrays(path, outputs)
    return seconds, [*map(_layer_seconds, engines, last)]


def timing(model: Any, cases: Sequence[str], by_layer: bool) -> Any:
    engines, seconds = model.loaded.engines.values(), []
    last = [_watched(engine) for engine in engines if by_layer]
    for inputs in map(read_arrays, cases):
        start = time.perf_counter()
        model.replay(inputs, True)
        seconds.append(time.perf_counter() - start)
    return load_seconds, seconds, peak_memory(), [*map(_layer_seconds, engines, last)]


def calls(model: Any, case: str) -> Any:
    """Each call that a pipeline makes, with samples of its results."""
    method, given, interpreter = model.from_case(read_arrays(case))
    found, call = [], interpreter.call

    def watched(graph: str, inputs: Sequence[Any]) -> Any:
        results = call(graph, inputs)
        if all(np.prod(np.shape(x)) for x in inputs):
            found.append((graph, [*map(sampled, results)]))
        return results

    interpreter.call = watched
    model.run(method, given, interpreter)
    return found


def sampled(values: Any) -> list[float]:
    flat = np.asarray(values).astype(float).ravel()
    return flat[:: -(-flat.size // _SAMPLED) or 1].tolist()


def survey(model: Any, case: str, wanted: list[str]) -> Any:
    summaries: dict[str, Any] = {}
    for blob, values in _each_blob(first_engine(model), case, keep=False, wanted=set(wanted)):
        if isinstance(values, str):
            summaries[blob] = summaries[values]
        else:
            summary = BlobSummary.of(values)
            summaries[blob] = summary.shape, summary.sample.tolist(), summary.fp16_problem
    return summaries


def blobs(model: Any, cases: Sequence[str]) -> Any:
    found: list[dict[str, str]] = [{} for _ in cases]
    for case, files in zip(cases, found, strict=True):
        for blob, values in _each_blob(first_engine(model), case, keep=True):
            if isinstance(values, str):
                files[blob] = files[values]
            else:
                files[blob] = f"{case}-{len(files)}.npy"
                np.save(files[blob], values.ravel())
    return found


def first_engine(model: Any) -> NcnnEngine:
    return model.loaded.engines[model.manifest.name]


def fed(engine: NcnnEngine, case: str) -> AbstractContextManager[Any]:
    """An extractor that has this case, which holds every input of the graph."""
    pairs = zip(engine.ports.inputs, read_arrays(case), strict=True)
    return engine.fed(engine.accepted({blob.name: x for blob, x in pairs})[0])


def _watched(engine: NcnnEngine) -> Values:
    """The result always holds the inputs of the engine's last call."""
    last, run = Values(), engine.run
    vars(engine)["run"] = lambda inputs, sizes: last.update(inputs) or run(inputs, sizes)
    return last


def _layer_seconds(engine: NcnnEngine, inputs: Values) -> dict[str, float]:
    """ncnn computes only what an extraction lacks, so each one times a single layer."""
    layers = running_layers(read_layers(engine.param), engine.ports)
    shortcuts = {shortcut.gives: shortcut for shortcut in engine.ports.shortcuts or ()}
    runs: list[list[float]] = []
    if not inputs:  # this call did not need the graph
        return {}
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and sum(map(sum, runs)) < 1):
        runs.append([])
        with engine.fed(inputs) as extractor:
            for layer in layers:
                start = time.perf_counter()
                if shortcut := shortcuts.get(layer.outputs[0]):
                    shortcut.take(engine.net, extractor, engine.places)
                else:
                    extractor.extract(engine.places[layer.outputs[0]], 1)
                runs[-1].append(time.perf_counter() - start)
    return dict(zip((layer.name for layer in layers), np.min(runs, 0).tolist(), strict=True))


def _each_blob(
    engine: NcnnEngine, case: str, keep: bool, wanted: Container[str] = ()
) -> Iterator[tuple[str, np.ndarray | str]]:
    """With its values, or with the name of the blob that it is a copy of."""
    ids = {blob.blob for blob in engine.ports.inputs if blob.dtype == "int32"}
    with fed(engine, case) as extractor:
        extractor.set_light_mode(not keep)
        for layer in read_layers(engine.param):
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


if __name__ == "__main__":
    try:
        job, (manifest, *settings), arguments = json.loads(Path("job.json").read_bytes())
        work = resolve_name(job) if ":" in job else globals()[job]
        start = time.perf_counter()
        opened = open_files(Path(manifest), *settings, seed=0)  # type: ignore[misc]
        load_seconds = time.perf_counter() - start
        answer = work(opened, *arguments)
        Path("answer").write_bytes(pickle.dumps(answer, protocol=4))
    except (PatcherError, OSError) as error:
        sys.exit(str(error))
