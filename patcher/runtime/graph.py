"""One loaded net, fed and read as its manifest says."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ncnn
import numpy as np

from patcher.errors import PatcherError, UsageError
from patcher.runtime.manifest import GUARD, NOISE, Blob, Manifest, evaluate_formula
from patcher.runtime.stored import Stored
from patcher.runtime.tables import Rows
from patcher.runtime.wording import in_words, written_shape

_REDUCED_PRECISION = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage")

Shaped = Sequence[tuple[Blob, Sequence[int]]]


class Graph:
    def __init__(
        self,
        manifest: Manifest,
        stored: Stored,
        threads: int | None,
        options: Sequence[str] | None,
        seed: int | None = None,
        tables: Mapping[int, Rows] = {},
    ) -> None:
        """`options` are the `use_...` switches to have on, or None for ncnn's own.

        `tables` are those that another graph has read already, by their offsets.
        """
        self.manifest, oldest = manifest, manifest.oldest_ncnn
        if oldest and _numbered(ncnn.__version__) < _numbered(oldest):
            raise UsageError(f"{stored.path} needs ncnn {oldest} or later, not {ncnn.__version__}")
        self.net, self.random = ncnn.Net(), np.random.default_rng(seed)
        if options is not None:
            for option in (*_REDUCED_PRECISION, *options):
                setattr(self.net.opt, f"use_{option}", option in options)
        # ncnn ignores this variable, and its threads are many times slower on cores that are busy.
        if threads := threads or _numbered(os.environ.get("OMP_NUM_THREADS", "") + ",0")[0]:
            self.net.opt.num_threads = threads
        self.param, layers = stored.path_of(manifest.param), stored.text(manifest.param)
        weights = stored.checked_path(manifest.bin)
        if self.net.load_param_mem(layers.decode(errors="replace")):
            raise UsageError(f"ncnn could not load {self.param}")
        if self.net.load_model(str(weights)):
            raise UsageError(f"ncnn could not load {weights}")
        self.tables: dict[int, Rows] = {
            table.offset: tables.get(table.offset) or Rows(table, stored.path_of(table.bin))
            for blob in manifest.inputs
            if (table := blob.table)
        }

    def run_blobs(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """The outputs as ncnn gives them, all float32, in the model's shapes."""
        with self.fed(arrays) as (extractor, sizes):
            return [self.extract(extractor, blob, sizes) for blob in self.manifest.outputs]

    @contextmanager
    def fed(self, arrays: Sequence[Any]) -> Iterator[tuple[Any, dict[str, int]]]:
        """An extractor that has the inputs, and the dynamic sizes that they have."""
        pairs = zip(self.manifest.inputs, arrays, strict=True)
        fed = [(blob, converted(blob, array)) for blob, array in pairs]
        sizes = checked_sizes(self.manifest, [(blob, array.shape) for blob, array in fed])
        with self.net.create_extractor() as extractor:
            for blob, array in fed:
                self.feed(extractor, blob, array)
            yield extractor, sizes

    def feed(self, extractor: Any, blob: Blob, array: np.ndarray) -> None:
        extractor.input(blob.blob, as_mat(blob, array))
        if table := blob.table:
            extractor.input(table.blob, as_mat(blob, self.tables[table.offset][array]))

    def supply(self, blob: Blob, sizes: Mapping[str, int]) -> np.ndarray:
        """Noise, or the first value of a state."""
        shape = blob.shape_at(sizes)
        if blob.role == NOISE:
            draw = self.random.standard_normal if blob.about == "normal" else self.random.random
            return draw(shape, np.float32)
        if blob.initial:
            with self.net.create_extractor() as extractor:
                return np.array(extractor.extract(blob.initial)[1]).reshape(shape)
        return np.zeros(shape, blob.dtype)

    def extract(self, extractor: Any, blob: Blob, sizes: Mapping[str, int]) -> np.ndarray:
        array = np.array(mat_of(extractor, blob).numpy(batch_index=blob.batch_index))
        shape = blob.shape_at(sizes)
        if list(array.squeeze().shape) != [size for size in shape if size != 1]:
            raise PatcherError(f"ncnn gave {blob.name} the shape {list(array.shape)}, not {shape}")
        return array.reshape(shape)

    def check_guard(self, extractor: Any, blob: Blob, sizes: Mapping[str, int]) -> None:
        if blob.role == GUARD:
            require_held(blob, self.extract(extractor, blob, sizes))


def checked_sizes(
    manifest: Manifest, fed: Shaped, known: Mapping[str, int] | None = None
) -> dict[str, int]:
    """ncnn itself takes any shape, and answers a wrong one with garbage."""
    sizes = {**sizes_in(manifest, fed), **(known or {})}
    for blob, given in fed:
        if len(given) != len(blob.shape) or list(given) != blob.shape_at(sizes):
            where = "".join(f", with {name} = {size}" for name, size in sizes.items())
            raise UsageError(f"{blob.name} must be {written_shape(blob)}{where}; got {list(given)}")
    for name, size in sizes.items():
        least, most = manifest.sizes[name]["min"], manifest.sizes[name]["max"]
        if size < (least or 1) or size > (most or size):
            valid = f"from {least} to {most}" if most else f"at least {least}"
            raise UsageError(f"{name} must be {valid}; got {size}")
    for condition in manifest.conditions:
        if not evaluate_formula(condition, sizes):
            words = in_words(condition, manifest)
            raise UsageError(f"the sizes must meet {condition} ({words}); got {sizes}")
    return sizes


def sizes_in(manifest: Manifest, fed: Shaped) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for blob, given in fed:
        for wanted, size in zip(blob.shape, given, strict=False):
            if wanted in manifest.sizes:
                sizes.setdefault(str(wanted), size)
    return sizes


def require_held(guard: Blob, values: np.ndarray) -> None:
    if values.any():
        raise UsageError(f"the files assume that {guard.about}\nThese inputs break that.")


def _numbered(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]


def as_mat(blob: Blob, array: np.ndarray) -> Any:
    return ncnn.Mat(np.ascontiguousarray(array), batch_index=blob.batch_index).clone()


def mat_of(extractor: Any, blob: Blob) -> Any:
    status, mat = extractor.extract(blob.blob, int(bool(blob.is_opaque)))
    if status or mat.empty():
        raise PatcherError(f"ncnn could not compute {blob.name} (status {status})")
    return mat


def converted(blob: Blob, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"{blob.name} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{blob.name} must hold real numbers, not {array.dtype}")
    with np.errstate(invalid="ignore"):
        result = array.astype(blob.dtype, copy=False)
        if np.dtype(blob.model_dtype).kind != "f":
            whole = array.astype(blob.model_dtype)
            if not (np.array_equal(whole, array) and np.array_equal(result, array)):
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
    if blob.largest and array.size:
        extreme = max(array.max(), array.min(), key=abs)  # which is NaN if any value is
        if not abs(extreme) <= blob.largest:
            raise UsageError(
                f"{blob.name} holds {extreme:.6g}, and the files are proved only for finite values "
                f"up to {blob.largest:.3g}; export with an example that has such values"
            )
    return result
