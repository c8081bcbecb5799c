"""Runs converted files as their manifest says. It needs numpy and ncnn, and never imports torch."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from patcher.errors import UsageError
from patcher.runtime.decoding import Decoding
from patcher.runtime.generation import ASSETS, Generator
from patcher.runtime.graph import Graph, checked_sizes, converted, require_held
from patcher.runtime.manifest import COUNT, GUARD, STATE, SUFFIX, Blob, Manifest
from patcher.runtime.stored import Stored


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    precision: str = "fp32",
    *,
    seed: int | None = None,
) -> Any:
    """Opens `STEM.patcher.json`, which may also be named by its stem or by `STEM.ncnn.param`.

    `precision="default"` leaves ncnn's own options on, so that an ARM CPU computes in fp16.
    `seed` makes a model's noise repeatable.
    """
    if precision not in ("fp32", "default"):
        raise UsageError(f'precision must be "fp32" or "default", not {precision!r}')
    name = os.fspath(path)
    manifest = Path(name if name.endswith(".json") else name.removesuffix(".ncnn.param") + SUFFIX)
    stored = Stored(Manifest.read(manifest), manifest)
    if name.endswith(".ncnn.param") and (param := stored.path_of(stored.manifest.param)) != Path(
        name
    ):
        raise UsageError(f"{manifest} is the manifest of {param}, and not of {name}")
    return _opened(stored, threads, () if precision == "fp32" else None, seed)


def open_files(
    path: Path, threads: int | None, options: Sequence[str] | None, seed: int | None = None
) -> "NcnnModel | Generator":
    return _opened(Stored(Manifest.read(path), path), threads, options, seed)


def _opened(
    stored: Stored, threads: int | None, options: Sequence[str] | None, seed: int | None
) -> "NcnnModel | Generator":
    manifest = stored.manifest
    decoder = Graph(manifest, stored, threads, options, seed)
    if not (described := manifest.generation):
        return NcnnModel(decoder)
    encoder = None
    if manifest.encoder:
        encoder = Graph(manifest.encoder, stored, threads, options, tables=decoder.tables)
    assets = {key: stored.text(described[key]) for key in ASSETS if key in described}
    return Generator(manifest, partial(Decoding, decoder, encoder), assets, decoder.random)


class NcnnModel:
    """Call it with arrays, by position or by name. It returns the outputs by name."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.manifest = graph, graph.manifest
        self._state: dict[str, np.ndarray] = {}  # the last call's outputs, by name

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, np.ndarray]:
        names = [blob.name for blob in self.manifest.inputs if not blob.role]
        given = dict(zip(names, arrays, strict=False))
        is_repeated = len(arrays) > len(names) or given.keys() & named.keys()
        given.update(named)
        for blob in (blob for blob in self.manifest.inputs if blob.is_optional):
            given.setdefault(blob.name, np.zeros(np.shape(given.get(names[0], 0)), blob.dtype))
        if is_repeated or given.keys() != set(names):
            raise UsageError(
                f"the model takes {', '.join(names)}; got {len(arrays)} by position and "
                f"{', '.join(named) or 'none'} by name"
            )
        return self.own_results(self.step(given))

    def own_results(self, results: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The model's own among a step's outputs, without their padding."""
        outputs = self.manifest.outputs
        shapes = {blob.about: results[blob.name] for blob in outputs if blob.role == COUNT}
        own = (blob for blob in outputs if not blob.role)
        return {blob.name: _result(blob, results[blob.name], shapes.get(blob.blob)) for blob in own}

    def reset(self) -> None:
        """Puts the state back as it was before the first call."""
        self._state = {}

    def step(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """One call, with all its outputs."""
        outputs, arrays = (
            self.manifest.outputs,
            self.graph.run_blobs([*self.completed(given).values()]),
        )
        results = dict(zip((blob.name for blob in outputs), arrays, strict=True))
        for blob in (blob for blob in outputs if blob.role == GUARD):
            require_held(blob, results[blob.name])
        self._state = {blob.name: results[blob.name] for blob in outputs if blob.role == STATE}
        return results

    def completed(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """In the graph's order, with the state and the noise where they are not given."""
        inputs = self.manifest.inputs
        arrays = {b.name: converted(b, given[b.name]) for b in inputs if b.name in given}
        sizes = checked_sizes(
            self.manifest, [(b, arrays[b.name].shape) for b in inputs if b.name in given]
        )
        return {
            b.name: arrays[b.name] if b.name in given else self._supply(b, sizes) for b in inputs
        }

    def _supply(self, blob: Blob, sizes: dict[str, int]) -> np.ndarray:
        if blob.role != STATE or blob.about not in self._state:
            return self.graph.supply(blob, sizes)
        if list((carried := self._state[blob.about]).shape) != blob.shape_at(sizes):
            raise UsageError(f"{blob.name} is for inputs of other sizes; call reset() first")
        return carried


def _result(blob: Blob, array: np.ndarray, real_shape: np.ndarray | None) -> np.ndarray:
    if real_shape is not None:
        array = array[tuple(slice(round(size)) for size in real_shape)]
    return array.astype(blob.model_dtype, copy=False)
