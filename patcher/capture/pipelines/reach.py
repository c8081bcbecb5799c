"""Finds the modules and objects that a function can reach, so that they can be borrowed."""

import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from patcher.capture.attributes import is_helper

_DEEPEST, _MOST_ITEMS = 6, 256
_INSTALLED = tuple(sysconfig.get_paths()[key] for key in ("stdlib", "purelib", "platlib"))


class Reach(nn.Module):
    """Its children have the names of the variables and attributes that hold them."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        super().__init__()
        self.helpers: list[Any] = []  # such as a scheduler, whose attributes a call changes
        found = [*_reached(functions)]
        modules = [(name, x) for name, x in found if isinstance(x, nn.Module)]
        inner = {id(child) for _, x in modules for child in [*x.modules()][1:]}
        for name, module in (pair for pair in modules if id(pair[1]) not in inner):
            names = (f"{name}_{n}" if n > 1 else name for n in count(1))
            self.add_module(next(x for x in names if not hasattr(self, x)), module)
        self.helpers += [x for _, x in found if is_helper(x.__class__)]
        self.generators = tuple(x for _, x in found if isinstance(x, torch.Generator))
        self.functions = tuple(x for _, x in found if isinstance(x, FunctionType))


def _reached(functions: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    pending, seen = deque(("model", function, 0) for function in functions), set()
    while pending:
        name, value, depth = pending.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            held = _held_by(value, name, depth == 0) if depth < _DEEPEST else ()
            pending += [(str(key).replace(".", "_") or name, x, depth + 1) for key, x in held]


def _held_by(value: Any, name: str, is_given: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, MethodType):
        return (name, value.__self__), (name, value.__func__)
    if isinstance(value, partial):
        return [*((name, x) for x in (value.func, *value.args)), *value.keywords.items()]
    if isinstance(value, FunctionType):
        return _named_by(value, is_given or not value.__code__.co_filename.startswith(_INSTALLED))
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        return [(name, item) for item in value]
    if isinstance(value, Mapping) and type(value).__module__ in ("builtins", "collections"):
        return [*value.items()] if len(value) <= _MOST_ITEMS else ()
    return [*vars(value).items()] if is_helper(value.__class__) else ()


def _named_by(function: FunctionType, reads_globals: bool) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != type(cell)():  # which is empty
            yield name, cell.cell_contents
    yield from (("model", x) for x in function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    names = [*_names_in(function.__code__)] if reads_globals else []
    for name in filter(function.__globals__.__contains__, names):
        yield name, (value := function.__globals__[name])
        file = vars(value).get("__file__") if isinstance(value, ModuleType) else None
        if file and not file.startswith(_INSTALLED):
            yield from ((key, vars(value)[key]) for key in names if key in vars(value))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
