"""Tells the user what the runtime of a pipeline will refuse."""

from collections.abc import Iterator, Sequence

import sympy

from patcher.bundle.bundle import Graph
from patcher.partition.tape import Value
from patcher.report.findings import Finding
from patcher.runtime.pipelines import written
from patcher.tasks.pipeline.exploring import Explored, Explorer


def warnings_of(each: Explored) -> Iterator[Finding]:
    """The guards in graphs have warnings of their own."""
    for argument in each.arguments:
        if argument.name in each.steering and len(argument.choices or ()) > 1:
            message = f"{argument.name} steers Python, so it can only be {written(argument)}"
            why, advice = each.steering[argument.name], "`choices` adds other values"
            yield Finding("guard", message, "warning", why=why, next=advice)
    for place, moved in (each.unsteady or {}).items():
        yield Finding(
            "phase",
            f"rounding sets the phase of {each.outputs[place]}, so it is compared by its spectrum",
            "warning",
            why=f"in PyTorch, shaking the last bits moves it by {moved:.2g} of its scale",
            next="each graph still matches value by value",
        )
    for claim in each.ways[0].path.conditions.values():
        if claim.is_asked and not each.has_forked_at(claim):
            advice = "the runtime refuses other inputs; an example that is one adds a path for them"
            message = f"the files assume that {claim.condition}"
            yield Finding("guard", message, "warning", claim.origin, next=advice)


def size_limits(found: Explorer, each: Explored, graphs: Sequence[Graph]) -> Iterator[str]:
    """What the first path asks of the inputs' sizes, and the most that each graph takes."""
    path, tape = each.ways[0].path, each.ways[0].tape
    own = set(path.program.sizes.symbols.values())
    for condition, claim in reversed(path.conditions.items()):
        if condition.free_symbols <= own and not each.has_forked_at(claim):
            yield claim.condition
    most: dict[sympy.Basic, int] = {}
    values = {operand for op in tape.ops for operand in op.operands if isinstance(operand, Value)}
    for ports in (graph.ports for graph in graphs):
        for blob, column in zip(
            ports.inputs, found.partition.graphs[ports.name].takes, strict=False
        ):
            pairs = (
                pair
                for x in values.intersection(column)
                for pair in zip(x.shape, blob.shape, strict=False)
            )
            for size, name in pairs:
                if isinstance(size, sympy.Basic) and (
                    limit := ports.sizes.get(str(name), {}).get("max")
                ):
                    most[size] = min(limit, most.get(size, limit))
    yield from (f"{path.in_words(size)} <= {limit}" for size, limit in most.items())
