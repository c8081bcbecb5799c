"""Jobs of the child process, which run a graph over its samples, one in memory at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patcher.devices.arrays import read_arrays, write_arrays
from patcher.devices.child import fed, first_engine
from patcher.errors import PatcherError
from patcher.net.kinds import depth_of, window_of
from patcher.net.layers import Layer, read_layers
from patcher.precision.quantize.activations import Activations
from patcher.runtime.engine import NcnnEngine
from patcher.runtime.interpreter import Interpreter
from patcher.runtime.loader import open_files
from patcher.runtime.schedule import FORWARD

_DEEPEST_CONVOLUTION = 1200  # whose inputs' products are kept; they grow with the square
_WINDOWS_A_SAMPLE = 128


def complete(model: Any, samples: Sequence[str], names: Sequence[str]) -> None:
    """Adds to each sample the state that the ones before it leave, and its noise."""
    interpreter = Interpreter(model.loaded.engines)
    for path in samples:
        given = dict(zip(names, read_arrays(path), strict=True))
        inputs, _ = interpreter.inputs_of(first_engine(model), given)
        interpreter.run(model.manifest.methods[FORWARD], inputs)
        write_arrays(path, [*map(np.asarray, inputs.values())])


def activations(
    model: Any, samples: Sequence[str], names: Sequence[str], with_products: bool
) -> dict[str, Activations]:
    graph, seen = first_engine(model), {name: Activations() for name in names}
    layers = [layer for layer in read_layers(graph.param) if layer.name in seen]
    for path in samples:
        with fed(graph, path) as extractor:
            for layer in layers:
                values, is_linear = _values(extractor, layer.inputs[0]), layer.kind == "Gemm"
                rows = values if is_linear else np.moveaxis(values, 1, -1)
                seen[layer.name].add(rows := rows.reshape(-1, rows.shape[-1]))
                if not is_linear:
                    seen[layer.name].add_magnitudes(rows)
                if with_products if is_linear else _is_shallow_convolution(layer):
                    seen[layer.name].add_products(rows if is_linear else _windows(values, layer))
    return seen


def _is_shallow_convolution(layer: Layer) -> bool:
    return layer.kind == "Convolution" and depth_of(layer) <= _DEEPEST_CONVOLUTION


def _windows(images: np.ndarray, layer: Layer) -> np.ndarray:
    """Some of the windows that a convolution reads, each as a row in the order of its weights."""
    (width, height), (across, down), _ = window_of(layer)
    spans = (height - 1) * down + 1, (width - 1) * across + 1
    images = np.pad(images, [(0, 0), (0, 0), *((span // 2, span // 2) for span in spans)])
    views = np.lib.stride_tricks.sliding_window_view(images, spans, (2, 3))
    random = np.random.default_rng(0)
    count = min(_WINDOWS_A_SAMPLE, views[:, 0, ..., 0, 0].size)
    item, row, column = (random.integers(views.shape[axis], size=count) for axis in (0, 2, 3))
    return views[item, :, row, column, ::down, ::across].reshape(count, -1)


def harms(
    model: Any, samples: Sequence[str], variants: Sequence[str], names: Mapping[str, int]
) -> dict[str, list[float]]:
    """For each layer, the noise at the outputs if it alone is as in each of its first `variants`.

    Only the first is followed to the outputs. The others are in proportion to their own noise.
    """
    graph = first_engine(model)
    others = [first_engine(open_files(Path(x), None, ())) for x in variants]
    layers, ends = read_layers(graph.param), [b.blob for b in graph.ports.outputs if not b.role]
    ends = ends or [blob.blob for blob in graph.ports.outputs]
    found = {name: np.zeros(count) for name, count in names.items()}
    for path in samples:
        with fed(graph, path) as exact:
            exact.set_light_mode(False)
            wanted, pending = [_values(exact, blob) for blob in ends], dict[str, Any]()
            for layer in layers:
                given = {blob: pending.pop(blob) for blob in layer.inputs}
                pending |= {blob: exact.extract(blob, 1)[1] for blob in layer.outputs}
                if layer.name not in names:
                    continue
                result, own = layer.outputs[0], _values(exact, layer.outputs[0])
                tried = [_fed(other, given) for other in others[: names[layer.name]]]
                local = np.array([_noise(own, _values(each, result)) for each in tried])
                rest = _fed(graph, {**pending, result: tried[0].extract(result)[1]})
                harm = sum(_noise(x, _values(rest, b)) for x, b in zip(wanted, ends, strict=True))
                found[layer.name] += harm * local / max(local[0], 1e-30)
    return {name: each.tolist() for name, each in found.items()}


def _fed(graph: NcnnEngine, mats: Mapping[str, Any]) -> Any:
    extractor = graph.net.create_extractor()
    for blob, mat in mats.items():
        extractor.input(blob, mat)
    return extractor


def _values(extractor: Any, blob: str) -> np.ndarray:
    status, mat = extractor.extract(blob)
    if status:
        raise PatcherError(f"ncnn could not compute {blob} (status {status})")
    return np.array(mat.numpy(batch_index=0))


def _noise(exact: np.ndarray, other: np.ndarray) -> float:
    """Apart from a shift of a whole row, which neither a softmax nor a norm heeds."""
    with np.errstate(all="ignore"):
        exact, gaps = (np.where(np.isfinite(exact), x, 0) for x in (exact, other - exact))
        axis = -1 if exact.shape[-1] > 1 else None
        share = gaps.var(axis).mean() / (exact.var(axis).mean() or 1)
    return float(np.nan_to_num(share, nan=1, posinf=1))
