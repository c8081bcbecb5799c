"""One graph in ncnn, fed and read as its ports say."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ncnn
import numpy as np

from .checks import checked_sizes, converted
from .errors import PatcherError, UsageError
from .interpreter import Sizes, Values
from .manifest import COUNT, GUARD, NOISE, Blob, Ports
from .noise import Random
from .stored import Stored
from .tables import Rows
from .widening import widened_layers, widened_weights

_REDUCED_PRECISION = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage")


@dataclass(frozen=True)
class Result:
    """An output stays in ncnn's own `Mat` until it is read, so the next call needs no copy."""

    mat: Any
    blob: Blob
    sizes: Sizes

    @property
    def shape(self) -> list[int]:
        return self.blob.shape_at(self.sizes)

    def fits(self, blob: Blob) -> bool:
        """Whether the `Mat` can be fed to this input as it is."""
        if blob.is_opaque:
            return True
        is_alike = blob.batch_axis == self.blob.batch_axis and blob.dtype == "float32"
        is_alike = is_alike and not blob.range  # which `converted` checks
        return is_alike and list(self._view().shape) == self.shape

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        array, shape = np.array(self._view()), self.shape
        if list(array.squeeze().shape) != [size for size in shape if size != 1]:
            given = list(array.shape)
            raise PatcherError(f"ncnn gave {self.blob.name} the shape {given}, not {shape}")
        return array.reshape(shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        return np.asarray(self)[key]

    def tokens(self, start: int, end: int) -> "Result":
        """A copy of these tokens of ncnn's own cache. `start` is a multiple of `ALIGNED_TOKENS`.

        The cache has room for more tokens than it holds, and x86 interleaves up to 16 of them.
        """
        old, room = self.mat, self.mat.cstep // self.mat.w - start
        new = ncnn.Mat(old.w, room, old.c, elemsize=old.elemsize, elempack=old.elempack)
        _bytes_of(new)[:, :room] = _bytes_of(old)[:, start : start + room]
        new.h = end - start
        return replace(self, mat=new)

    def _view(self) -> np.ndarray:
        return self.mat.numpy(batch_index=self.blob.batch_index)


class NcnnEngine:
    def __init__(
        self,
        ports: Ports,
        stored: Stored,
        threads: int | None,
        options: Sequence[str] | None,
        random: Random,
    ) -> None:
        """`options` are the `use_...` switches to have on, or None for ncnn's own."""
        if (oldest := ports.oldest_ncnn) and _numbered(ncnn.__version__) < _numbered(oldest):
            raise UsageError(f"{stored.path} needs ncnn {oldest} or later, not {ncnn.__version__}")
        self.ports, self._stored, self._random = ports, stored, random
        self._threads, self._options = threads, options
        self.param, _ = stored.path_of(ports.param), stored.path_of(ports.bin)
        self.places: dict[str, int] = {}  # ncnn's own search for a blob goes through them all
        self.tables: dict[str, Rows] = {}  # by the blob that takes their rows

    @cached_property
    def net(self) -> Any:
        net, options = ncnn.Net(), self._options
        for option in () if options is None else (*_REDUCED_PRECISION, *options):
            setattr(net.opt, f"use_{option}", option in (options or ()))
        # ncnn ignores this variable, and its threads are many times slower on cores that are busy.
        if threads := self._threads or _numbered(os.environ.get("OMP_NUM_THREADS", "") + ",0")[0]:
            net.opt.num_threads = threads
        layers = self._stored.text(self.ports.param)
        weights = self._stored.checked_path(self.ports.bin)
        layers = widened_layers(layers) if self.ports.widened else layers
        if net.load_param_mem(layers.decode(errors="replace")):
            raise UsageError(f"ncnn could not load {self.param}")
        if self.ports.widened:
            net.load_model_mem(widened_weights(weights, self.ports.widened))
        elif net.load_model(str(weights)):
            raise UsageError(f"ncnn could not load {weights}")
        self.places = {blob.name: place for place, blob in enumerate(net.blobs())}
        return net

    def release(self) -> None:
        """The next run loads the net again."""
        vars(self).pop("net", None)

    def accepted(self, given: Values) -> tuple[Values, Sizes]:
        pairs = [(blob, given[blob.name]) for blob in self.ports.inputs if blob.name in given]
        pairs = [(b, x if isinstance(x, Result) else converted(b, x)) for b, x in pairs]
        sizes = checked_sizes(self.ports, [(blob, x.shape) for blob, x in pairs])
        return {blob.name: x for blob, x in pairs}, sizes

    def supply(self, blob: Blob, sizes: Sizes) -> np.ndarray | None:
        if blob.is_opaque:  # ncnn's own cache starts as no input at all
            return None
        shape = blob.shape_at(sizes)
        if blob.role == NOISE:
            return self._random.draw(str(blob.about), shape)
        if blob.initial:
            with self.net.create_extractor() as extractor:
                first = np.array(extractor.extract(blob.initial)[1])
            return first.reshape(shape).astype(blob.dtype)
        return np.zeros(shape, blob.dtype)

    def run(self, inputs: Values, sizes: Sizes) -> Values:
        results: Values = {}
        with self.fed(inputs) as extractor:
            for shortcut in self.ports.shortcuts or ():
                shortcut.take(self.net, extractor, self.places)
            for blob in self.ports.outputs:
                status, mat = extractor.extract(self.places[blob.blob], int(bool(blob.is_opaque)))
                if status or mat.empty():
                    raise PatcherError(f"ncnn could not compute {blob.name} (status {status})")
                result = Result(mat, blob, sizes)
                results[blob.name] = np.asarray(result) if blob.role in (GUARD, COUNT) else result
        return results

    @contextmanager
    def fed(self, inputs: Values) -> Iterator[Any]:
        """An extractor that has these inputs."""
        with self.net.create_extractor() as extractor:
            empty = [x for x in self.ports.inputs if x.if_empty and 0 in inputs[x.name].shape]
            for blob in (x for x in self.ports.inputs if not (x.if_empty and x in empty)):
                if (value := inputs[blob.name]) is not None:
                    extractor.input(self.places[blob.blob], _as_mat(blob, value))
                if table := blob.table:
                    extractor.input(table.blob, _as_mat(blob, self.tables[table.blob][value]))
            for joined, other in (pair for x in empty for pair in (x.if_empty or {}).items()):
                extractor.input(joined, extractor.extract(other)[1])
            yield extractor


def _as_mat(blob: Blob, value: Result | np.ndarray) -> Any:
    if isinstance(value, Result):
        return value.mat if value.fits(blob) else _as_mat(blob, converted(blob, value))
    dense = np.ascontiguousarray(value)  # a `Mat` does not keep alive the array that it views
    view = ncnn.Mat(dense, batch_index=blob.batch_index)
    if view.dims < 3:  # ncnn rounds this up to 16 bytes, and would read past the array's end
        view.cstep = view.w * view.h
    return view.clone()


def _bytes_of(mat: Any) -> np.ndarray:
    """By channel and by row, with the rows that lie past its height."""
    view = ncnn.Mat(mat)
    view.w, view.h, view.cstep = mat.w * mat.elemsize, mat.cstep // mat.w, mat.cstep * mat.elemsize
    view.dims, view.elemsize, view.elempack = 3, 1, 1
    return view.numpy()


def _numbered(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]
