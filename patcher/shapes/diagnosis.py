"""Says which input, which axis and which size made the model fail."""

from collections.abc import Sequence
from dataclasses import replace

import sympy
import torch
from torch import Tensor

from patcher.graph.sizes import substitute
from patcher.graph.types import TensorType
from patcher.report.findings import Finding
from patcher.shapes.guesses import Guess
from patcher.shapes.probe import Failure, Probe, Types, types_of, with_sizes
from patcher.shapes.repair import Freedom, changed_axes, find_fixes
from patcher.sources.inputshape import short_name
from patcher.sources.subject import Subject

_STRIDES = (64, 32, 16, 14, 8, 7, 4, 3, 2)


def diagnose(
    subject: Subject, example: Sequence[Tensor], may_run: bool = True, is_second: bool = False
) -> Finding | None:
    """A finding only if other inputs are seen to work. `may_run` allows real tensors."""
    types, probe = types_of(list(example)), Probe(subject)
    if probe.accepts(types) and may_run:  # fake tensors let some mistakes through, such as dtypes
        probe = Probe(subject, real=True)
    if probe.accepts(types):
        return None
    fixes = find_fixes(probe, types, Freedom(None, set(range(len(types)))), subject.traced)
    if not fixes or not (failure := probe.symbolic_failure(types)):
        return None
    changes = {} if fixes[0].mistake else changed_axes(types, fixes[0].types)
    binding = {s: types[i].shape[d] for (i, d), s in failure.sizes.items() if s.is_Symbol}
    message, size = _complaint(failure, binding)
    culprits = [_place(subject, axis) for axis in changes]
    why = (
        fixes[0].mistake
        or _multiple(probe, types, changes)
        or _source(failure, size, binding, changes, " and ".join(culprits))
    )
    advice = "\n".join(
        ("or " if number else "") + _advice(subject, types, fix) for number, fix in enumerate(fixes)
    )
    if is_second:
        message, advice = f"in the second example, {message}", f"in inputshape2, {advice}"
    return replace(failure.finding, code="input-shape", message=message, why=why, next=advice)


def written(tensor_type: TensorType, with_dtype: bool = True) -> str:
    suffix = short_name(str(tensor_type.dtype)) if with_dtype else ""
    return f"[{','.join(map(str, tensor_type.shape))}]{suffix}"


def _place(subject: Subject, axis: tuple[int, int]) -> str:
    return f"axis {axis[1]} of input {axis[0]} ({subject.names[axis[0]]})"


def _complaint(failure: Failure, binding: dict) -> tuple[str, sympy.Basic | None]:
    """What the layer has to say, and the size that it says it of."""
    shapes = [[substitute(size, binding) for size in shape] for shape in failure.operands]
    name = getattr(failure.operator, "overloadpacket", torch.ops.aten.alias).__name__
    layer = failure.finding.origin.module.rpartition(".")[2]
    layer = layer if layer.isidentifier() else failure.finding.origin.module_type or name
    if name == "linear" and shapes[0] and shapes[0][-1] != shapes[1][-1]:
        text = f"{layer} takes {shapes[1][-1]} features and was given {shapes[0][-1]}"
        return text, failure.operands[0][-1]
    is_plain = name in ("conv1d", "conv2d", "conv3d") and len(shapes[0]) == len(shapes[1])
    if is_plain and shapes[0][1] % shapes[1][1]:
        text = f"{layer} has weights for {shapes[1][1]} channels and was given {shapes[0][1]}"
        return text, failure.operands[0][1]
    if not shapes:
        return f"the model rejects its inputs ({failure.finding.why})", None
    listed = " and ".join(str(shape).replace(" ", "") for shape in shapes[:3])
    return f"{name} cannot take {listed} ({failure.finding.why})", None


def _source(
    failure: Failure, size: sympy.Basic | None, binding: dict, changes: dict, culprits: str
) -> str:
    """Such as "1612 = 1000 + 612, where 1000 is axis 2 of input 0"."""
    symbols = {failure.sizes[axis] for axis in changes if axis in failure.sizes} & binding.keys()
    sizes = [size] if size is not None else [n for shape in failure.operands for n in shape]
    formula = next((n for n in sizes if n.free_symbols & symbols and not n.is_Symbol), None)
    values = " and ".join(dict.fromkeys(str(binding[symbol]) for symbol in symbols))
    if formula is None:
        return f"{culprits} is {values or 'wrong'}"
    shown = {
        s: sympy.Symbol(str(n), integer=True) if s in symbols else n for s, n in binding.items()
    }
    return (
        f"{substitute(formula, binding)} = {formula.xreplace(shown)}, where {values} is {culprits}"
    )


def _multiple(probe: Probe, types: Types, changes: dict) -> str:
    """Says so if the sizes at fault are free but for a stride."""

    def accepts(step: int) -> bool:
        return probe.accepts(with_sizes(types, {axis: n + step for axis, n in changes.items()}))

    for stride in _STRIDES if changes else ():
        pairs = [(types[i].shape[d], new) for (i, d), new in changes.items()]
        is_rounded = all(old % stride and not new % stride for old, new in pairs)
        if is_rounded and accepts(stride) and not (accepts(1) or accepts(stride // 2)):
            places = " and ".join(_place(probe.subject, axis) for axis in changes)
            return f"{places} must be a multiple of {stride}"
    return ""


def _advice(subject: Subject, types: Types, fix: Guess) -> str:
    rows = enumerate(zip(subject.names, types, fix.types, strict=True))
    parts = [
        f"input {index} ({name}) the shape {written(new, new.dtype != old.dtype)}"
        for index, (name, old, new) in rows
        if new != old
    ]
    return f"give {' and '.join(parts)}"
