"""One text on its way through the decoder. Its cache stays in ncnn's own `Mat`s."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from patcher.runtime.graph import Graph, as_mat, checked_sizes, converted, mat_of, sizes_in
from patcher.runtime.manifest import CACHE, ENCODED, GUARD, LENGTH, POSITIONS, STATE, Blob

_TOKENS_A_CALL = 128  # of a prompt, which bounds the memory that attention takes


class Decoding:
    def __init__(self, decoder: Graph, encoder: Graph | None, source: Any = None) -> None:
        """`source` is the encoder's input."""
        self.decoder, self.encoder, self._text = decoder, encoder, list[int]()
        self._mats: dict[str, Any] = {}  # the last outputs, by name
        self._sizes: dict[str, int] = {}
        inputs = decoder.manifest.inputs
        self._has_cache = any(blob.role in (CACHE, STATE) for blob in inputs)
        self._most = 1 if inputs[0].shape[-1] == 1 else _TOKENS_A_CALL
        if encoder:
            self._encode(encoder, source)

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """The logits of the token after these."""
        if not self._has_cache:
            self._text += ids
            return self._call(self._text, 0)
        for start in range(0, len(ids), self._most):
            piece = ids[start : start + self._most]
            logits = self._call(piece, len(self._text))
            self._text += piece
        return logits

    def _encode(self, encoder: Graph, source: Any) -> None:
        with encoder.fed([source]) as (extractor, sizes):
            for blob in encoder.manifest.outputs:
                encoder.check_guard(extractor, blob, sizes)
                self._mats[blob.name] = mat_of(extractor, blob)
        shapes = {blob.name: blob.shape_at(sizes) for blob in encoder.manifest.outputs}
        inputs = [blob for blob in self.decoder.manifest.inputs if blob.role == ENCODED]
        self._sizes = sizes_in(
            self.decoder.manifest, [(blob, shapes[blob.name]) for blob in inputs]
        )

    def _call(self, ids: Sequence[int], earlier: int) -> np.ndarray:
        graph, (logits, *others) = self.decoder, self.decoder.manifest.outputs
        with self.fed(ids, earlier) as (extractor, sizes):
            for blob in others:
                if blob.role == GUARD:
                    graph.check_guard(extractor, blob, sizes)
                else:
                    self._mats[blob.name] = mat_of(extractor, blob)
            return graph.extract(extractor, logits, sizes)[0]

    @contextmanager
    def fed(self, ids: Sequence[int], earlier: int) -> Iterator[tuple[Any, dict[str, int]]]:
        graph = self.decoder
        given = {
            None: np.array([ids]),
            POSITIONS: np.arange(earlier, earlier + len(ids))[None],
            LENGTH: np.zeros((1, earlier + 1), np.float32),
        }
        fed = [
            (blob, converted(blob, given[blob.role]))
            for blob in graph.manifest.inputs
            if blob.role in given
        ]
        sizes = checked_sizes(
            graph.manifest, [(blob, array.shape) for blob, array in fed], self._sizes
        )
        with graph.net.create_extractor() as extractor:
            for blob, array in fed:
                graph.feed(extractor, blob, array)
            for blob in (blob for blob in graph.manifest.inputs if blob.role not in given):
                if (mat := self._carried(blob, sizes)) is not None:
                    extractor.input(blob.blob, mat)
            yield extractor, sizes

    def _carried(self, blob: Blob, sizes: dict[str, int]) -> Any:
        if blob.about in self._mats:
            return self._mats[blob.about]
        # ncnn's own cache starts as no input at all.
        return None if blob.is_opaque else as_mat(blob, self.decoder.supply(blob, sizes))
