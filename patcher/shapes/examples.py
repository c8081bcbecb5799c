"""Makes the example inputs from whatever the user gave: tensors, shapes, or shapes with gaps."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from patcher.capture.reference import run_reference
from patcher.capture.state import borrowed, rolled_back
from patcher.errors import ExportError, UsageError
from patcher.graph.types import TensorType
from patcher.plugins import load_plugins
from patcher.shapes.diagnosis import diagnose, written
from patcher.shapes.probe import Axis, Probe, Types, with_sizes
from patcher.shapes.repair import Freedom, find_fixes
from patcher.sources.arguments import Call
from patcher.sources.cutting import cut_short
from patcher.sources.example_values import WIDEST_BOUND, example_values, resized
from patcher.sources.half_models import HALF_PRECISION
from patcher.sources.inputshape import DYNAMIC_ADVICE, InputShape
from patcher.sources.media import Media, own_shape
from patcher.sources.source import Source
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject

Shapes = Sequence[InputShape] | None

# From the widest values down to those that nearly every model takes.
_VALUE_RANGES = list(product(("signed", "positive"), (WIDEST_BOUND, 2, 1)))
_INTEGER_NAMES = re.compile(r"(^|[._])(ids?|tokens?|labels?|indices|index|attention_mask)$")
_FIRST_GUESSES = (64, 224, 16)
_CHEAP_TO_RUN = 1 << 20  # elements, up to which a real run is quicker than a fake one


def subject_for(
    source: Source, shapes: Shapes = None, shapes2: Shapes = None, shapes_only: bool = False
) -> Subject:
    """The shapes that are given win. Values and dtypes come from the source, if it has them.

    With `shapes_only` the model is not run, and a size that is left open may be a free one.
    """
    load_plugins()
    if source.inputs is None and isinstance(program := source.model, torch.export.ExportedProgram):
        source = replace(source, inputs=program.example_inputs and Call(*program.example_inputs))
    if source.inputs is None and not (
        shapes := shapes or source.traced_shapes or [*map(own_shape, source.media_files)]
    ):
        raise UsageError(
            "the inputs are unknown: give an example, or shapes like 'inputshape=[1,3,224,224]'"
        )
    inputs, inputs2 = source.inputs, source.inputs2
    if shapes:
        inputs, inputs2 = _call_for(source, shapes, "inputshape", shapes_only), None
    if shapes2:
        inputs2 = _call_for(replace(source, inputs=inputs), shapes2, "inputshape2", shapes_only)
    if source.media_files:
        inputs = _with_media(source, inputs)
    subject = cut_short(Subject(source.model, inputs, inputs2, source.more_inputs), source.until)
    subject.normalization, subject.optional = source.normalization, source.optional
    subject.traced = _traced_types(source, len(subject.names))
    for number, example in enumerate(subject.examples if not (shapes or shapes2) else ()):
        _screen(subject, example, number > 0)
    return subject


def _with_media(source: Source, inputs: Any) -> Call:
    """Each file goes to the first input that can take it, and that no earlier one took."""
    subject = Subject(source.model, inputs)
    given = dict(subject.media.example)
    free = dict(given)
    for path in source.media_files:
        read = Media(subject.root, free, source.normalization).read(path)
        given |= {name: x.to(given[name].dtype) for name, x in read.items()}
        free = {name: x for name, x in free.items() if name not in read}
    return Call(*subject.arguments.call(list(given.values())))


def _call_for(source: Source, shapes: Sequence[InputShape], key: str, shapes_only: bool) -> Call:
    has_values = source.inputs is not None
    stand_ins = (torch.ones(1),) * len(shapes)
    if source.form and len(source.form.names) == len(shapes):
        stand_ins = source.form.fill(stand_ins)
    subject = Subject(source.model, source.inputs if has_values else stand_ins)
    for place, name in enumerate(subject.names):  # an optional input needs no shape of its own
        if name in source.optional and len(shapes) < len(subject.names):
            shapes = [*shapes[:place], shapes[0], *shapes[place:]]
    if len(shapes) != len(subject.names):
        raise UsageError(f"{key} has {len(shapes)} shapes for the inputs {subject.names}")
    subject.traced = _traced_types(source, len(shapes))
    known = tuple(map(TensorType.of, subject.examples[0])) if has_values else subject.traced
    with borrowed(subject.root):
        types = _completed(subject, shapes, known, shapes_only)
        _screen(subject, Probe(subject).inputs(types), key == "inputshape2")
        open_dtypes = set() if known else {i for i, s in enumerate(shapes) if not s.dtype}
        if shapes_only and not has_values:
            probe = Probe(subject)
            tensors = probe.inputs(_with_inferred_dtypes(probe, types, open_dtypes))
        elif has_values:
            tensors = [resized(x, t) for x, t in zip(subject.examples[0], types, strict=True)]
        else:
            tensors = _accepted_values(subject, types, open_dtypes)
    return Call(*subject.arguments.call(tensors))


def _traced_types(source: Source, count: int) -> Types | None:
    if len(traced := source.traced_shapes or ()) != count:
        return None
    return tuple(TensorType(tuple(n or 1 for n in s.sizes), _dtype(s.dtype)) for s in traced)


def _dtype(name: str | None) -> torch.dtype:
    dtype = getattr(torch, str(name))
    return torch.float32 if dtype in HALF_PRECISION else dtype


def _screen(subject: Subject, example: Sequence[Tensor], is_second: bool) -> None:
    """Large inputs are tried as fakes first, so that a wrong size costs no time or memory."""
    if sum(x.numel() for x in example) > _CHEAP_TO_RUN:
        with borrowed(subject.root):
            if finding := diagnose(subject, example, may_run=False, is_second=is_second):
                raise ExportError([finding])


def _completed(
    subject: Subject, shapes: Sequence[InputShape], known: Types | None, shapes_only: bool
) -> Types:
    """With a size for each `?`, and a dtype for each input."""
    gaps = {
        (i, d) for i, shape in enumerate(shapes) for d, n in enumerate(shape.sizes) if n is None
    }
    freedom = Freedom(gaps, set() if known else {i for i, s in enumerate(shapes) if not s.dtype})
    probe = Probe(subject)
    if not gaps:
        return _first_guess(subject, shapes, known, 0)
    for size in _FIRST_GUESSES:
        types = _first_guess(subject, shapes, known, size)
        if not probe.accepts(types):
            types = next((fix.types for fix in find_fixes(probe, types, freedom, known)), types)
        if probe.accepts(types):
            if not shapes_only:
                _require_fixed(probe, types, gaps)
            return types
    types = _first_guess(subject, shapes, known, _FIRST_GUESSES[0])
    failure = probe.failure(types)
    assert failure
    message = f"no size for `?` was found that the model accepts, such as {written_all(types)}"
    finding = replace(failure.finding, code="input-shape", message=message, next="")
    raise ExportError([diagnose(subject, probe.inputs(types), may_run=False) or finding])


def written_all(types: Types) -> str:
    return ",".join(written(each, each.dtype != torch.float32) for each in types)


def _first_guess(
    subject: Subject, shapes: Sequence[InputShape], known: Types | None, fallback: int
) -> Types:
    def size(index: int, dim: int) -> int:
        if known and len(known[index].shape) == len(shapes[index].sizes):
            return known[index].shape[dim]
        others = (s.sizes[dim] for s in shapes if len(s.sizes) > dim and s.sizes[dim])
        return next(others, None) or (fallback if dim else 1)

    def dtype(index: int) -> torch.dtype:
        if shapes[index].dtype:
            return _dtype(shapes[index].dtype)
        if known:
            return known[index].dtype
        return torch.int64 if _INTEGER_NAMES.search(subject.names[index]) else torch.float32

    return tuple(
        TensorType(tuple(n or size(i, d) for d, n in enumerate(shape.sizes)), dtype(i))
        for i, shape in enumerate(shapes)
    )


def _require_fixed(probe: Probe, types: Types, gaps: set[Axis]) -> None:
    for index, dim in sorted(gaps):
        size = types[index].shape[dim]
        tied = [(i, d) for i, d in gaps if types[i].shape[d] == size]
        tries = [dict.fromkeys(axes, 2 * size) for axes in ([(index, dim)], tied)]
        if any(probe.accepts(with_sizes(types, sizes)) for sizes in tries):
            name = probe.subject.names[index]
            raise UsageError(f"the model takes any size for axis {dim} of {name}; {DYNAMIC_ADVICE}")


def _accepted_values(subject: Subject, types: Types, open_dtypes: set[int]) -> list[Tensor]:
    """The first values that the model turns into numbers, or else the first with which it runs."""
    has_floats, has_integers = (any(t.dtype.is_floating_point == f for t in types) for f in (1, 0))
    ranges = [
        (floats, bound)
        for floats, bound in _VALUE_RANGES
        if (has_floats or floats == "signed") and (has_integers or bound == WIDEST_BOUND)
    ]
    guesses = [
        [example_values(name, t, *limits) for name, t in zip(subject.names, types, strict=True)]
        for limits in ranges
    ]
    running = []
    for guess in guesses:
        try:
            with rolled_back(subject.root):
                outputs = tensors_in(run_reference(subject, guess))
        except Exception:  # if no guess runs, the pipeline says why the first does not
            continue
        if not any(output.isnan().any() for output in outputs):
            return guess
        running.append(guess)
    if open_dtypes and not running:
        types = _with_inferred_dtypes(Probe(subject, real=True), types, open_dtypes)
        return _accepted_values(subject, types, set())
    return (running or guesses)[0]


def _with_inferred_dtypes(probe: Probe, types: Types, open_dtypes: set[int]) -> Types:
    """The sizes may be wrong too, and that is reported later, with the dtypes right."""
    for axes in () if probe.accepts(types) else (set[Axis](), None):
        for fix in find_fixes(probe, types, Freedom(axes, open_dtypes), None)[:1]:
            if "swapped" not in fix.mistake:
                return tuple(
                    replace(a, dtype=b.dtype) for a, b in zip(types, fix.types, strict=True)
                )
    return types
