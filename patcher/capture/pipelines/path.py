"""Records the way that one call takes through a pipeline."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from patcher.capture.capture import failure_as_finding, fakes_of
from patcher.capture.dynamic import namespaces_of, shadowed
from patcher.capture.origins import Locator
from patcher.capture.patch_engine import module_patches
from patcher.capture.pipelines.drawing import Seeded, drawing
from patcher.capture.pipelines.escapes import Escaped, PipelineEscapes
from patcher.capture.pipelines.loops import Loops
from patcher.capture.pipelines.reach import Reach
from patcher.capture.pipelines.recorder import PipelineRecorder
from patcher.capture.pipelines.texts import Text, recording_tokenizers
from patcher.capture.state import rolled_back
from patcher.capture.torchscript import replaying_torchscript
from patcher.errors import ExportError
from patcher.graph.host_calls import ON_HOST, Claim, HostCall
from patcher.graph.ir import Program, family_of
from patcher.graph.sizes import SizeAssumption, Sizes, substitute
from patcher.graph.types import TensorType
from patcher.plugins import Patch
from patcher.report.findings import Finding, Origin
from patcher.sources.structure import Structure, tensors_in
from patcher.torch_private import (
    PythonPrinter,
    announce_export,
    fakes_listed_as_tensors,
    whole_operators,
)

RESULTS = Tensor, np.ndarray, Escaped  # what a pipeline may return


@dataclass(frozen=True)
class Request:
    """`values` has the arguments that vary: tensors, floats and texts.

    `function` takes them, and a way to say where it is if it replays a file.
    """

    function: Callable[[Mapping[str, Any], Callable[[Origin | None], None]], Any]
    values: Mapping[str, Any]
    dynamic_axes: Sequence[tuple[str, int]]
    noise: Seeded
    is_for_small_counts: bool


@dataclass(frozen=True)
class Path:
    program: Program
    names: list[str]  # of its inputs
    floats: dict[sympy.Symbol, str]
    results: Structure
    conditions: dict[sympy.Basic, Claim]  # on numbers, which the host checks
    guards: list[Claim]  # on values, which graphs check
    counts: set[sympy.Symbol]
    labels: dict[sympy.Symbol, str]
    steering: set[str]  # the floats and texts that Python reads, and that so cannot vary freely
    untokenized: set[str]
    patches: Counter[Patch]
    findings: list[Finding]

    @property
    def has_counts(self) -> bool:
        """Whether the host finds anything that follows the values."""
        calls = (node for node in self.program.graph.nodes if node.meta.get(ON_HOST))
        return bool(self.program.sizes.others) or any(map(family_of, calls))

    def in_words(self, expression: sympy.Basic) -> str:
        return _in_words(expression, self.labels)


def record_path(
    request: Request,
    root: Reach,
    open_files: Collection[str],
    disabled: Collection[str],
    tokenizers: dict[str, str],
) -> Path:
    """In the `open_files`, built-ins such as `range` and `int` keep a number symbolic."""
    locator, sizes, names = Locator(root), Sizes(), [*request.values]
    locator.outermost, sizes.locate = sys._getframe(), locator
    example = [_as_tensor(x) for x in request.values.values()]
    recorder = PipelineRecorder(locator, sizes, example, open_files)
    recorder.is_for_small_counts = request.is_for_small_counts
    given = _arguments(request, example, recorder)
    loops, stream = Loops(recorder), request.noise.stream()

    def noise(distribution: str, shape: Sequence[Any]) -> Tensor:
        call = HostCall("draw", (distribution,), stream(distribution, [*map(recorder.true, shape)]))
        return recorder.made_by_host(call, [*shape], TensorType(tuple(shape), torch.float32))

    own = [x.__globals__ for x in root.functions if x.__code__.co_filename in open_files]
    with rolled_back(root):
        with failure_as_finding(locator, recorder), whole_operators(), announce_export():
            with (
                recorder,
                recorder.listening(),
                drawing(root.generators, noise),
                PipelineEscapes(loops),
                fakes_listed_as_tensors(),
                shadowed(namespaces_of(open_files) + own, loops.stand_ins()),
                recording_tokenizers(recorder, tokenizers),
                replaying_torchscript(locator),
                module_patches(root, disabled) as applied,
            ):
                result = request.function(given, partial(setattr, locator, "replaying"))
            for origin in loops.unfinished:
                message = "a loop whose count varies is left before its end"
                raise ExportError([Finding("loop", message, origin=origin, next="cut its range")])
            recorder.builder.graph.output([*map(recorder.node, results_in(result))])
        recorder.release_written()
    locator.outermost = None
    texts = {name: x for name, x in given.items() if isinstance(x, Text)}
    return Path(
        recorder.program,
        names,
        {symbol: recorder.labels[symbol] for symbol in recorder.floats.values()},
        Structure(result, keep_objects=False, kinds=RESULTS),
        {x.expression: _claim(x, recorder) for x in reversed(sizes.conditions)},
        recorder.guards,
        recorder.counts,
        recorder.labels,
        recorder.steering | {name for name, x in texts.items() if x.is_read},
        {name for name, x in texts.items() if not x.is_tokenized},
        applied.calls,
        applied.findings,
    )


def results_in(result: Any) -> list[Tensor]:
    return [
        x.tensor if isinstance(x, Escaped) else torch.as_tensor(x)
        for x in tensors_in(result, RESULTS)
    ]


def _as_tensor(value: Any) -> Tensor:
    return (
        value
        if isinstance(value, Tensor)
        else torch.tensor(0 if isinstance(value, str) else float(value))
    )


def _arguments(
    request: Request, example: Sequence[Tensor], recorder: PipelineRecorder
) -> dict[str, Any]:
    """A size of 1 has a path of its own, since PyTorch takes every symbol for at least 2."""
    names, sizes = [*request.values], recorder.sizes
    axes = [(names.index(name), axis) for name, axis in request.dynamic_axes]
    inputs = fakes_of(example, [(n, axis) for n, axis in axes if example[n].shape[axis] > 1], sizes)
    given: dict[str, Any] = dict(zip(names, inputs, strict=True))
    for name, value in request.values.items():
        node = recorder.builder.input(f"in{names.index(name)}", TensorType.of(given[name]))
        recorder.track(given[name], node)
        if isinstance(value, str):
            given[name] = Text(value)
            given[name].node = node
        elif not isinstance(value, Tensor):
            recorder.floats[node] = symbol = sympy.Symbol(f"float{len(recorder.floats)}", real=True)
            recorder.labels[symbol] = name
    for place, axis in axes:
        size = example[place].shape[axis]
        symbol = sizes.symbols.setdefault((place, axis), sympy.Dummy(integer=True))
        recorder.labels[symbol] = f"{names[place]}.shape[{axis}]"
        condition = sympy.Ge(symbol, 2) if size > 1 else sympy.Eq(symbol, size)
        sizes.conditions.append(SizeAssumption(condition, Origin()))
        recorder.small_cases.add(condition)
    return given


def _claim(condition: SizeAssumption, recorder: PipelineRecorder) -> Claim:
    expression, origin = condition.expression, condition.origin
    text = _in_words(expression, recorder.labels)
    text += f", at {origin.location}: {origin.source}" if origin.file else ""
    is_small = expression in recorder.small_cases
    is_pinned = isinstance(expression, sympy.Eq) and not expression.has(*recorder.floats.values())
    is_periodic = any("Mod" in type(part).__name__ for part in sympy.preorder_traversal(expression))
    is_pinned = is_pinned and expression.rhs.is_number and not (is_small or is_periodic)
    if not is_pinned and expression.free_symbols <= recorder.counts:
        is_small = is_small or not substitute(expression, dict.fromkeys(recorder.counts, 0))
    return Claim(text, origin, is_small, is_pinned, expression in recorder.asked)


def _in_words(expression: sympy.Basic, labels: Mapping[sympy.Symbol, str]) -> str:
    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: sympy.Symbol) -> str:
            return labels[symbol]

        _print_Dummy = _print_Symbol

    if expression.is_Relational and expression.rhs.is_number:  # `n >= 3` for `n - 1 >= 2`
        offset, rest = expression.lhs.as_coeff_Add()
        expression = expression.func(rest, expression.rhs - offset, evaluate=False)
    return Printer().doprint(expression)
