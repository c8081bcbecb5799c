"""Finds Python values that move on with each call, and that a graph would freeze.

A count of calls in a global, or a list that grows, may change the result only after any number of
calls. So no run can clear it. Instead the value is watched, and is refused if the model reads it.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from patcher.capture.attributes import owners
from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.errors import ExportError
from patcher.report.findings import Finding, Origin
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject

_NOT_THE_MODELS = frozenset({"torch", "patcher", "numpy", "sympy", *sys.stdlib_module_names})
_CONTAINERS = list, deque, dict, set
_DEEPEST, _MOST_ITEMS = 3, 32
_FAR_AHEAD = 1_000_003  # calls
_READS = (
    "len iter reversed getitem contains bool eq ne lt le gt ge int float index neg abs mul rmul "
    "truediv rtruediv floordiv rfloordiv mod rmod divmod pow rpow round rsub and rshift"
)


@dataclass(frozen=True)
class _Place:
    """A global, a closure's variable, an attribute or an item."""

    key: Any
    name: str = field(compare=False)
    origin: Origin = field(compare=False)
    get: Callable[[], Any] = field(compare=False)
    set: Callable[[Any], object] = field(compare=False)


def _extent(value: Any) -> Any:
    """What may move on: a number, or the size of a container or a tensor."""
    if type(value) in (int, float):
        return value
    return (
        len(value)
        if type(value) in _CONTAINERS
        else value.numel()
        if type(value) is Tensor
        else None
    )


class _Observer:
    """Notes the places that each function names, with what they held when it was first entered."""

    inputs = outputs = ()  # it extends the subject only to be around the model's own call

    def __init__(self, owned: set[int]) -> None:
        self.found: dict[_Place, Any] = {}
        self._owned, self._entered = owned, set[object]()
        self._closures: dict[tuple[CodeType, str], list[Any]] = {}  # the first value and the last

    @contextmanager
    def around_call(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        earlier = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield []
        finally:
            sys.setprofile(earlier if callable(earlier) else None)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event not in ("call", "return") or not _is_the_models(frame.f_globals.get("__name__")):
            return
        local = frame.f_locals
        for name in code.co_freevars:
            extent = _extent(local.get(name))
            self._closures.setdefault((code, name), [extent, extent])[1] = extent
        own = code.co_varnames[: min(code.co_argcount, 1)] if "self" in local else ()
        if event == "call" and (key := (code, id(local.get("self")))) not in self._entered:
            self._entered.add(key)
            for name in code.co_names:
                if name in frame.f_globals:
                    self._note(_item(frame.f_globals, name, name, code), code, _DEEPEST)
            for name in (*code.co_freevars, *own):
                self._note_inside(local.get(name), name, code, _DEEPEST)

    def moved(self) -> list[_Place]:
        first = dict(self.found)
        for (code, name), (before, after) in self._closures.items():
            if before != after:
                first |= dict.fromkeys(_cells(code, name), before)
        pairs = ((place, before, _extent(place.get())) for place, before in first.items())
        changed = ((place, b > a) for place, a, b in pairs if None not in (a, b) and a != b == b)
        return [place for place, grew in changed if grew or type(place.get()) in (int, float)]

    def _note(self, place: _Place, code: CodeType, depth: int, sizes_only: bool = False) -> None:
        value = place.get()
        if _extent(value) is not None and not (sizes_only and type(value) in (int, float)):
            self.found.setdefault(place, _extent(value))
        if depth > 1:
            self._note_inside(value, place.name, code, depth - 1, sizes_only)

    def _note_inside(
        self, holder: Any, name: str, code: CodeType, depth: int, is_owned: bool = False
    ) -> None:
        """The model's own numbers become state, so only their containers' sizes are of interest."""
        if type(holder) in (list, dict) and len(holder) <= _MOST_ITEMS:
            for key in range(len(holder)) if type(holder) is list else list(holder):
                self._note(_item(holder, key, f"{name}[{key!r}]", code), code, depth, is_owned)
        elif hasattr(type(holder), "__dict__") and not isinstance(holder, Tensor):
            if isinstance(holder, ModuleType) and not _is_the_models(holder.__name__):
                return
            for owner in (holder, type(holder)):
                members = getattr(owner, "__dict__", {})
                for key in (key for key in code.co_names if key in members):
                    place = _attribute(owner, key, f"{name}.{key}", code)
                    self._note(place, code, depth, id(owner) in self._owned)


@cache
def _is_the_models(module: str | None) -> bool:
    return module == "__main__" or str(module).partition(".")[0] not in _NOT_THE_MODELS


def _origin(code: CodeType) -> Origin:
    return Origin(file=code.co_filename, line=code.co_firstlineno)


def _item(holder: Any, key: Any, name: str, code: CodeType) -> _Place:
    def get() -> Any:
        is_there = key < len(holder) if isinstance(holder, list) else key in holder
        return holder[key] if is_there else None

    return _Place((id(holder), key), name, _origin(code), get, lambda x: holder.__setitem__(key, x))


def _attribute(owner: Any, key: str, name: str, code: CodeType) -> _Place:
    functions = (lambda: vars(owner).get(key)), (lambda x: setattr(owner, key, x))
    return _Place((id(owner), key), name, _origin(code), *functions)


def _cells(code: CodeType, name: str) -> Iterator[_Place]:
    """None is found for a function that each call makes anew."""
    for function in (x for x in gc.get_referrers(code) if isinstance(x, FunctionType)):
        cell = (function.__closure__ or ())[code.co_freevars.index(name)]
        yield _Place(
            id(cell),
            name,
            _origin(code),
            lambda cell=cell: cell.cell_contents,  # type: ignore[misc]
            lambda x, cell=cell: setattr(cell, "cell_contents", x),  # type: ignore[misc]
        )


def run_without_drift(subject: Subject, inputs: Sequence[Tensor], carries_state: bool) -> Any:
    """The tensors of the model's result, unless the model reads something that moves on."""
    observer = _Observer({id(x) for _, x in owners(subject.root)} if carries_state else set())
    result = [x.clone() for x in tensors_in(run_reference(subject.extended(observer), inputs))]
    if findings := [_finding(x) for x in observer.moved() if _keeps_moving(subject, inputs, x)]:
        raise ExportError(findings)
    return result


def _keeps_moving(subject: Subject, inputs: Sequence[Tensor], place: _Place) -> bool:
    """Whether it changes on later calls too, and the model reads it."""

    def results() -> list[Tensor]:
        with rolled_back(subject.root):
            return tensors_in(run_reference(subject, inputs))

    before = _extent(place.get())
    run_reference(subject, inputs)
    value, reads = place.get(), list[str]()
    step = (_extent(value) or 0) - before
    is_number = type(value) in (int, float)
    if not step or (step < 0 and not is_number):
        return False
    if isinstance(value, Tensor):
        return True
    usual = results() if is_number else []
    watched = _watched(type(value), reads)
    extra = [value.maxlen] if isinstance(value, deque) else []
    place.set(watched(value + step * _FAR_AHEAD) if is_number else watched(value, *extra))
    try:
        with rolled_back(subject.root):
            reads.clear()
            later, was_read = tensors_in(run_reference(subject, inputs)), bool(reads)
    finally:
        place.set(value)
    return was_read or not all(map(_are_equal, usual, later))


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a != a)).all())


def _watched(kind: type, reads: list[str]) -> type:
    """A subclass that notes every use but adding to it."""

    def noting(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            reads.append(name)
            return getattr(kind, name)(self, *args)

        return method

    def summing(name: str) -> Callable[..., Any]:
        def method(self: Any, other: Any) -> Any:
            result = getattr(kind, name)(self, other)
            return result if result is NotImplemented else type(self)(result)

        return method

    names = [f"__{name}__" for name in _READS.split()] + [
        "pop",
        "popleft",
        "get",
        "values",
        "items",
    ]
    methods: dict[str, Any] = {name: noting(name) for name in names if hasattr(kind, name)}
    sums = ("__add__", "__radd__", "__sub__") if kind in (int, float) else ("__add__",)
    methods |= {name: summing(name) for name in sums if hasattr(kind, name)}
    return type(kind.__name__, (kind,), {**methods, "__hash__": kind.__hash__})


def _finding(place: _Place) -> Finding:
    verb = "changes" if type(place.get()) in (int, float) else "grows"
    return Finding(
        "state",
        f"the model keeps state: {place.name} {verb} with each call, and the model reads it",
        origin=place.origin,
        why="files can carry only attributes of the model that keep their shape, and a trace none",
        next="keep it in a buffer of fixed size, or pass it in as an input and return it",
    )
