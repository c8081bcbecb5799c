"""Runs converted files as their manifest says. It needs numpy and ncnn, and never imports torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from patcher.errors import PatcherError, UsageError
from patcher.runtime.manifest import (
    COUNT,
    GUARD,
    NOISE,
    STATE,
    SUFFIX,
    Blob,
    Manifest,
    evaluate_formula,
)
from patcher.runtime.wording import in_words

_REDUCED_PRECISION = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage")


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    precision: str = "fp32",
    *,
    seed: int | None = None,
) -> "NcnnModel":
    """Opens `STEM.patcher.json`, which may also be named by its stem or by `STEM.ncnn.param`.

    `precision="default"` leaves ncnn's own options on, so that an ARM CPU computes in fp16.
    `seed` makes a model's noise repeatable.
    """
    if precision not in ("fp32", "default"):
        raise UsageError(f'precision must be "fp32" or "default", not {precision!r}')
    name = os.fspath(path)
    if not name.endswith(".json"):
        name = name.removesuffix(".ncnn.param") + SUFFIX
    return NcnnModel(Path(name), threads, () if precision == "fp32" else None, seed)


class NcnnModel:
    """Call it with arrays, by position or by name. It returns the outputs by name."""

    def __init__(
        self,
        path: Path,
        threads: int | None,
        options: Sequence[str] | None,
        seed: int | None = None,
    ) -> None:
        """`options` are the `use_...` switches to have on, or None for ncnn's own."""
        self.manifest = Manifest.read(path)
        self._net, self._random = ncnn.Net(), np.random.default_rng(seed)
        self._state: dict[str, np.ndarray] = {}  # the last call's outputs, by name
        if options is not None:
            for option in (*_REDUCED_PRECISION, *options):
                setattr(self._net.opt, f"use_{option}", option in options)
        if threads:
            self._net.opt.num_threads = threads
        self.param, weights = path.parent / self.manifest.param, path.parent / self.manifest.bin
        for file, read in ((self.param, self._net.load_param), (weights, self._net.load_model)):
            if not file.is_file():
                raise UsageError(f"{path} needs {file}, which is missing")
            if read(str(file)):
                raise UsageError(f"ncnn could not load {file}")

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, np.ndarray]:
        names = [blob.name for blob in self.manifest.inputs if not blob.role]
        given = dict(zip(names, arrays, strict=False))
        is_repeated = len(arrays) > len(names) or given.keys() & named.keys()
        given.update(named)
        if is_repeated or given.keys() != set(names):
            raise UsageError(
                f"the model takes {', '.join(names)}; got {len(arrays)} by position and "
                f"{', '.join(named) or 'none'} by name"
            )
        results = self.step(given)
        outputs = self.manifest.outputs
        shapes = {blob.about: results[blob.name] for blob in outputs if blob.role == COUNT}
        own = (blob for blob in outputs if not blob.role)
        return {blob.name: _result(blob, results[blob.name], shapes.get(blob.blob)) for blob in own}

    def reset(self) -> None:
        """Puts the state back as it was before the first call."""
        self._state = {}

    def step(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """One call, with all its outputs. The state and the noise are added where not given."""
        inputs, outputs = self.manifest.inputs, self.manifest.outputs
        own = [(blob, _convert(blob, given[blob.name])) for blob in inputs if blob.name in given]
        sizes = self._check_shapes(own)
        arrays = {blob.name: array for blob, array in own}
        fed = [arrays[b.name] if b.name in arrays else self._supply(b, sizes) for b in inputs]
        results = dict(zip((blob.name for blob in outputs), self.run_blobs(fed), strict=True))
        for blob in outputs:
            if blob.role == GUARD and results[blob.name].any():
                raise UsageError(f"the files assume that {blob.about}\nThese inputs break that.")
        self._state = {blob.name: results[blob.name] for blob in outputs if blob.role == STATE}
        return results

    def _supply(self, blob: Blob, sizes: dict[str, int]) -> np.ndarray:
        shape = _shape(blob, sizes)
        if blob.role == NOISE:
            draw = self._random.standard_normal if blob.about == "normal" else self._random.random
            return draw(shape, np.float32)
        if blob.about in self._state:
            if list((carried := self._state[blob.about]).shape) != shape:
                raise UsageError(f"{blob.name} is for inputs of other sizes; call reset() first")
            return carried
        if blob.initial:
            with self._net.create_extractor() as extractor:
                return np.array(extractor.extract(blob.initial)[1]).reshape(shape)
        return np.zeros(shape, np.float32)

    def run_blobs(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """The outputs as ncnn gives them, all float32, in the model's shapes."""
        with self.fed(arrays) as (extractor, sizes):
            return [_extract(extractor, blob, sizes) for blob in self.manifest.outputs]

    @contextmanager
    def fed(self, arrays: Sequence[Any]) -> Iterator[tuple[Any, dict[str, int]]]:
        """An extractor that has the inputs, and the dynamic sizes that they have."""
        pairs = zip(self.manifest.inputs, arrays, strict=True)
        fed = [(blob, _convert(blob, array)) for blob, array in pairs]
        sizes = self._check_shapes(fed)
        with self._net.create_extractor() as extractor:
            for blob, array in fed:
                array = np.ascontiguousarray(array)
                extractor.input(blob.blob, ncnn.Mat(array, batch_index=blob.batch_index).clone())
            yield extractor, sizes

    def _check_shapes(self, fed: list[tuple[Blob, np.ndarray]]) -> dict[str, int]:
        """ncnn itself takes any shape, and answers a wrong one with garbage."""
        sizes: dict[str, int] = {}
        for blob, array in fed:
            for wanted, size in zip(blob.shape, array.shape, strict=False):
                if wanted in self.manifest.sizes:
                    sizes.setdefault(str(wanted), size)
        for blob, array in fed:
            if array.ndim != len(blob.shape) or list(array.shape) != _shape(blob, sizes):
                where = "".join(f", with {name} = {size}" for name, size in sizes.items())
                shape = ", ".join(map(str, blob.shape))
                raise UsageError(f"{blob.name} must be [{shape}]{where}; got {list(array.shape)}")
        for name, size in sizes.items():
            least, most = self.manifest.sizes[name]["min"], self.manifest.sizes[name]["max"]
            if size < (least or 1) or size > (most or size):
                valid = f"from {least} to {most}" if most else f"at least {least}"
                raise UsageError(f"{name} must be {valid}; got {size}")
        for condition in self.manifest.conditions:
            if not evaluate_formula(condition, sizes):
                words = in_words(condition, self.manifest)
                raise UsageError(f"the sizes must meet {condition} ({words}); got {sizes}")
        return sizes


def _shape(blob: Blob, sizes: dict[str, int]) -> list[int]:
    return [int(evaluate_formula(size, sizes)) for size in blob.shape]


def _result(blob: Blob, array: np.ndarray, real_shape: np.ndarray | None) -> np.ndarray:
    if real_shape is not None:
        array = array[tuple(slice(round(size)) for size in real_shape)]
    return array.astype(blob.model_dtype, copy=False)


def _convert(blob: Blob, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"{blob.name} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{blob.name} must hold real numbers, not {array.dtype}")
    with np.errstate(invalid="ignore"):
        converted = array.astype(blob.dtype, copy=False)
        if np.dtype(blob.model_dtype).kind != "f":
            whole = array.astype(blob.model_dtype)
            if not (np.array_equal(whole, array) and np.array_equal(converted, array)):
                raise UsageError(
                    f"{blob.name} takes {blob.model_dtype} values that {blob.dtype} holds exactly"
                )
    if (
        blob.range
        and array.size
        and not blob.range[0] <= array.min() <= array.max() <= blob.range[1]
    ):
        raise UsageError(
            f"{blob.name} indexes a table, so it must be from {blob.range[0]} to {blob.range[1]}; "
            f"got {array.min()} to {array.max()}"
        )
    return converted


def _extract(extractor: Any, blob: Blob, sizes: dict[str, int]) -> np.ndarray:
    status, mat = extractor.extract(blob.blob)
    if status or mat.empty():
        raise PatcherError(f"ncnn could not compute {blob.name} (status {status})")
    array, shape = np.array(mat.numpy(batch_index=blob.batch_index)), _shape(blob, sizes)
    if list(array.squeeze().shape) != [size for size in shape if size != 1]:
        raise PatcherError(f"ncnn gave {blob.name} the shape {list(array.shape)}, not {shape}")
    return array.reshape(shape)
