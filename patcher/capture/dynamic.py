"""Captures a graph that holds for both examples, when their sizes differ."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from patcher.capture.capture import Captured, capture
from patcher.capture.clamped_slices import ClampedSlices
from patcher.errors import UsageError
from patcher.graph.sizes import Binding, SizeAssumption
from patcher.sources.subject import Subject, shapes_of


def capture_all_sizes(
    subject: Subject, disabled: Collection[str], at: Sequence[Tensor] | None = None
) -> Captured:
    """The attempt that assumes the least. The caller judges what it still assumes.

    A shortcut for one size, such as "pad only if needed", shows in one example alone, so both
    are tried, unless `at` names the one to run.
    """
    captured = _best_attempt(subject, disabled, at)
    # `len`, `int` and `min` fix a count as they do a size.
    if files := {item.origin.file for item in captured.frozen if item.is_about_count}:
        with _sizes_as_numbers(files):
            return _best_attempt(subject, disabled, at)
    return captured


def _best_attempt(
    subject: Subject, disabled: Collection[str], at: Sequence[Tensor] | None
) -> Captured:
    if not subject.dynamic_axes:
        return capture(subject, subject.examples[0], disabled)
    usable = [at] if at else [x for x in subject.examples[:2] if not _has_dynamic_one(subject, x)]
    if not usable:
        raise UsageError("in one of the two examples, every size that varies must be at least 2")
    attempts: list[tuple[int, int, int, Captured]] = []
    bindings: list[Binding] = []  # each capture has the same symbols
    for example in usable:
        files: set[str] = set()
        while True:
            with _sizes_as_numbers(files), ClampedSlices(bindings) if files else nullcontext():
                captured = capture(subject, example, disabled, subject.dynamic_axes)
            if not (broken := broken_conditions(subject, captured)):
                return captured
            bindings = [captured.program.sizes.bind(shapes_of(x)) for x in subject.examples]
            attempts.append((_fixed_sizes(captured), len(broken), len(attempts), captured))
            if {condition.origin.file for condition in broken} <= files:
                break
            files |= {condition.origin.file for condition in broken}
    return min(attempts)[-1]


def broken_conditions(subject: Subject, captured: Captured) -> list[SizeAssumption]:
    sizes = captured.program.sizes
    bindings = [sizes.bind(shapes_of(example)) for example in subject.examples]
    return list(dict.fromkeys(c for binding in bindings for c in sizes.violated(binding)))


def _fixed_sizes(captured: Captured) -> int:
    sizes = captured.program.sizes
    return sum(sizes.current(symbol).is_number for symbol in sizes.symbols.values())


def _has_dynamic_one(subject: Subject, example: Sequence[Tensor]) -> bool:
    """PyTorch takes a size of 1 for fixed."""
    return any(example[index].shape[axis] == 1 for index, axis in subject.dynamic_axes)


class _Number(type):
    builtin: type
    symbolic: type

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.builtin | cls.symbolic)

    def __call__(cls, value: Any = 0, *args: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return torch.sym_int(value) if cls.builtin is int else torch.sym_float(value)
        return cls.builtin(value, *args)


def _extreme(builtin: Any, symbolic: Any, *args: Any, **options: Any) -> Any:
    are_sizes = len(args) > 1 and all(isinstance(n, int | torch.SymInt) for n in args)
    return reduce(symbolic, args) if are_sizes and not options else builtin(*args, **options)


STAND_INS: dict[str, Any] = {
    "min": partial(_extreme, min, torch.sym_min),
    "max": partial(_extreme, max, torch.sym_max),
    "int": _Number("int", (int,), {"builtin": int, "symbolic": torch.SymInt}),
    "float": _Number("float", (float,), {"builtin": float, "symbolic": torch.SymFloat}),
    "len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
}


def _sizes_as_numbers(files: Collection[str]) -> AbstractContextManager[None]:
    """In these files, `int`, `float`, `len`, `min` and `max` keep a size dynamic."""
    return shadowed(namespaces_of(files), STAND_INS)


def namespaces_of(files: Collection[str]) -> list[dict[str, Any]]:
    namespaces = [vars(m) for m in list(sys.modules.values()) if files and type(m) is type(sys)]
    return [namespace for namespace in namespaces if namespace.get("__file__") in files]


@contextmanager
def shadowed(namespaces: Iterable[dict[str, Any]], stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """Hides built-ins, in the modules that do not define those names themselves."""
    with ExitStack() as undo:
        for namespace in namespaces:
            for name in stand_ins.keys() - namespace.keys():
                namespace[name] = stand_ins[name]
                undo.callback(namespace.pop, name)
        yield
