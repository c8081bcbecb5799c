"""Turns a decoder that was proved as a pure function into the one that ships."""

from bisect import bisect_left
from dataclasses import replace

from patcher.bundle.bundle import Graph
from patcher.net.caching import with_own_cache
from patcher.runtime.formulas import evaluate_formula, names_in
from patcher.runtime.manifest import CACHE, FED_BY_TEXT, LENGTH, POSITIONS, STATE, Ports
from patcher.runtime.schedule import TOKENS_A_CALL, Method, generating

_NO_LIMIT = 1 << 24


def with_cache(decoder: Graph) -> Graph:
    ports = decoder.ports
    blobs = {blob.name: blob.blob for blob in ports.outputs}
    carried = {b.blob: blobs[b.about] for b in ports.inputs if b.role == CACHE and b.about}
    net, moved = with_own_cache(decoder.net, carried)
    inputs, outputs = (
        [replace(blob, is_opaque=True) if blob.blob in moved else blob for blob in each]
        for each in (ports.inputs, ports.outputs)
    )
    return replace(decoder, net=net, ports=replace(ports, inputs=inputs, outputs=outputs))


def method_of(decoder: Ports, encoder: Ports | None) -> Method:
    has_cache = any(blob.role in (CACHE, STATE) for blob in decoder.inputs)
    new = decoder.inputs[0].shape[-1]
    most = min(TOKENS_A_CALL, decoder.sizes.get(str(new), {}).get("max") or TOKENS_A_CALL)
    most = 1 if new == 1 else most
    fed = [blob.name for blob in decoder.inputs if blob.role in (None, *FED_BY_TEXT)]
    return generating(fed, most if has_cache else None, encoder.inputs[0].name if encoder else None)


def context_in(decoder: Ports, stated: int | None) -> int | None:
    """The most tokens that the decoder can read, by its configuration and by its graph."""
    new = str(decoder.inputs[0].shape[-1])
    counted = next((str(b.shape[-1]) for b in decoder.inputs if b.role == LENGTH), new)
    if counted == new and any(blob.role == STATE for blob in decoder.inputs):
        counted = ""  # only its state knows of the earlier tokens
    limits = [stated, decoder.sizes.get(counted, {}).get("max")]
    limits += [b.range[1] + 1 for b in decoder.inputs if b.role == POSITIONS and b.range]
    conditions = [c for c in decoder.conditions if names_in(c) <= {new, counted}]

    def is_too_long(length: int) -> bool:
        return not all(evaluate_formula(c, {new: 1, counted: length}) for c in conditions)

    limits.append(bisect_left(range(1, _NO_LIMIT + 1), True, key=is_too_long))
    context = min(filter(None, limits), default=_NO_LIMIT)
    return context if context < _NO_LIMIT else None
