"""Lets a cache start empty. ncnn's Concat takes no empty blob, so the loader goes round it."""

from collections.abc import Callable
from dataclasses import replace

from patcher.errors import ExportError
from patcher.interface.preparing import Prepared
from patcher.net.net import Net
from patcher.runtime.manifest import Ports
from patcher.sources.subject import shapes_of
from patcher.verify.test_set import TestSet, Verdict

_REARRANGE = "ExpandDims", "Noop", "Permute", "Reshape", "Split", "Squeeze"


def with_empty_inputs(
    ports: Ports, net: Net, ready: Prepared, verdict_on: Callable[[Ports, TestSet], Verdict]
) -> Ports:
    """A size may be 0 if its inputs are only joined to others, and the files then match."""
    sizes = ready.captured.sizes
    example = sizes.bind(shapes_of(ready.tests.inputs[0]))
    for symbol, (name, ends) in zip(sizes.free_symbols, ports.sizes.items(), strict=True):
        joins = {x.name: _joins_of(net, x.blob) for x in ports.inputs if name in x.shape}
        if ends["min"] != 1 or not all(joins.values()):
            continue
        inputs = [replace(x, if_empty=joins.get(x.name, x.if_empty)) for x in ports.inputs]
        wider = replace(ports, inputs=inputs, sizes=ports.sizes | {name: ends | {"min": 0}})
        trial = ready.fresh.at_sizes(example | {symbol: 0})
        try:
            if trial and not verdict_on(wider, ready.tests.only([trial])).failures:
                ports = wider
        except ExportError:  # ncnn or the loader would not have it
            continue
    return ports


def _joins_of(net: Net, blob: str) -> dict[str, str] | None:
    """The result of each Concat that the blob goes into, with that layer's other operand."""
    joins: dict[str, str] = {}
    for layer in (x for x in net if blob in x.inputs):
        if layer.kind == "Concat" and len(layer.inputs) == len(set(layer.inputs)) == 2:
            joins[layer.outputs[0]] = layer.inputs[layer.inputs[0] == blob]
        elif layer.kind in _REARRANGE and len(layer.inputs) == 1:
            if not all(found := [_joins_of(net, output) for output in layer.outputs]):
                return None
            joins |= {key: x for each in filter(None, found) for key, x in each.items()}
        else:
            return None
    return joins
