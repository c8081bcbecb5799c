"""Finds the work in a net that the runtime can do faster: between landmarks, and in experts."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from patcher.graph.marks import LANDMARKS
from patcher.net.kinds import Binary, Shapes, is_product, value_inputs
from patcher.net.layers import Layer
from patcher.net.linear import is_linear_gemm
from patcher.net.net import Net
from patcher.net.settings import OPERATION, Clip
from patcher.runtime.shortcuts import Shortcut

_BY_ROW = {
    "BinaryOp", "Clip", "Crop", "GELU", "HardSigmoid", "HardSwish", "InnerProduct", "LayerNorm",
    "MemoryData", "Mish", "RMSNorm", "ReLU", "Reshape", "Sigmoid", "Slice", "Split", "Swish",
    "TanH", "UnaryOp",
}  # fmt: skip


def without_landmarks(net: Net) -> tuple[Net, dict[str, str]]:
    """With the kind of each blob that one wrote."""
    kinds: dict[str, str] = {}
    for layer in (layer for layer in net if layer.kind == "Clip"):
        bound = float(layer.settings.get(Clip.MOST, 0))
        found = (kind for kind, x in LANDMARKS.items() if math.isclose(bound, x, rel_tol=1e-6))
        kinds |= dict.fromkeys(layer.outputs, kind) if (kind := next(found, None)) else {}

    def change(layer: Layer) -> list[Layer]:
        return [replace(layer, kind="Noop", settings={}) if layer.outputs[0] in kinds else layer]

    return net.rewritten(change), kinds


def shortcuts_in(
    net: Net, landmarks: dict[str, str], shapes_of: Callable[[], Shapes]
) -> list[Shortcut]:
    """In running order. `shapes_of` gives those of an example, and costs a run."""
    mixtures = [*filter(None, (_mixture(net, x) for x in net if x.kind == "Slice"))]
    if not (mixtures or landmarks):
        return []
    shapes = shapes_of()
    found = [*_between(net, landmarks, shapes), *(x for x in mixtures if _has_rows(x, shapes))]
    places = {blob: place for place, layer in enumerate(net) for blob in layer.outputs}
    return sorted(found, key=lambda shortcut: places[shortcut.gives])


def _behind(net: Net, blob: str, is_border: Callable[[str], bool]) -> tuple[set[str], list[Layer]]:
    """The borders that the blob's values come from, and the layers on the way."""
    borders, layers, pending = set[str](), dict[str, Layer](), [blob]
    while pending:
        if is_border(blob := pending.pop()) or (writer := net.writers[blob]).kind == "Input":
            borders.add(blob)
        elif writer.name not in layers:
            layers[writer.name] = writer
            pending += value_inputs(writer)
    return borders, [*layers.values()]


def _between(net: Net, landmarks: dict[str, str], shapes: Shapes) -> Iterator[Shortcut]:
    """Lowering may have moved an axis, and then the graph's own layers stay in use."""
    for end, kind in (pair for pair in landmarks.items() if pair[1] != "start"):
        borders, _ = _behind(net, net.writers[end].inputs[0], landmarks.__contains__)
        if len(starts := [blob for blob in borders if blob in landmarks]) != 1:
            continue
        (*outer, width), made = shapes[starts[0]], [*shapes[end]]
        wanted = {
            "top": [*outer, made[-1]],
            "sort": [*outer, width],
            "nms": [*outer[:-1], 2, outer[-1]],
        }
        if made == wanted[kind] and (kind != "nms" or width == 6):
            yield Shortcut(kind, starts, end, [made[-1]] if kind == "top" else [])


def _is(layer: Layer | None, operation: Binary) -> bool:
    is_binary = layer is not None and layer.kind == "BinaryOp" and len(layer.inputs) == 2
    return is_binary and layer is not None and layer.setting(OPERATION) == operation


def _mixture(net: Net, gates: Layer) -> Shortcut | None:
    """A sum of products, each of one of these gates and a function of the same rows."""
    products = net.readers_of(gates)
    if len(products) != len(gates.outputs) or not all(_is(x, Binary.MUL) for x in products):
        return None
    pairs = zip(products, gates.outputs, strict=True)
    results = [product.inputs[product.inputs[0] == gate] for product, gate in pairs]
    first = net.writers[results[0]]
    while first.inputs and not (
        _is_shared(net, first.inputs[0], len(results)) and is_product(first)
    ):
        first = net.writers[first.inputs[0]]
    if not first.inputs or not (total := _sum_of(net, (x.outputs[0] for x in products))):
        return None
    rows, experts = set(net.writers[first.inputs[0]].outputs), []
    for result in results:
        sources, layers = _behind(net, result, rows.__contains__)
        if not (sources and sources <= rows and all(map(_goes_by_row, layers))):
            return None
        experts.append([*sorted(sources), result])
    return Shortcut("experts", [experts[0][0], gates.inputs[0]], total, experts)


def _is_shared(net: Net, blob: str, count: int) -> bool:
    return (writer := net.writers[blob]).kind == "Split" and len(writer.outputs) >= count


def _goes_by_row(layer: Layer) -> bool:
    return layer.kind in _BY_ROW or is_linear_gemm(layer)


def _sum_of(net: Net, blobs: Iterable[str]) -> str | None:
    terms = set(blobs)
    for layer in net:
        if len(terms) > 1 and _is(layer, Binary.ADD) and terms.issuperset(layer.inputs):
            terms = terms.difference(layer.inputs).union(layer.outputs)
    return terms.pop() if len(terms) == 1 else None


def _has_rows(mixture: Shortcut, shapes: Shapes) -> bool:
    x, shares, total = (shapes[blob] for blob in (*mixture.takes, mixture.gives))
    is_table = shares[-1] == len(mixture.constants) and math.prod(shares[:-1]) == math.prod(x[:-1])
    return is_table and x[:-1] == total[:-1] and x[0] == 1 and len(x) == 3
