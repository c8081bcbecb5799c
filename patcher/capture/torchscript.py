"""Replays a TorchScript graph in Python.

The file's own interpreter would run the same operators, but it tells nobody where they stand
in the source, and it turns dynamic sizes into numbers.
"""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from patcher.capture.origins import Locator, best_line
from patcher.capture.size_numbers import ON_NUMBERS
from patcher.graph.ir import leaves
from patcher.graph.types import SYMBOLIC
from patcher.report.findings import Origin
from patcher.torch_private import FakeTensor, deny_export, inlined_graph, parse_schema

_FRAME = re.compile(r'^(.+)\((\d+)\): |^  File "(.+)", line (\d+)', re.MULTILINE)

# These work on lists in place or on sizes, which must stay Python objects.
_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListUnpack": lambda items: items,
    "prim::TupleUnpack": lambda items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda value: value,
    "prim::Print": lambda *_: None,
    "aten::format": str.format,
    "aten::warn": lambda *_: None,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": lambda items, key, value: (operator.setitem(items, key, value), items)[1],
    "aten::append": lambda items, value: (items.append(value), items)[1],
    "aten::extend": lambda items, more: items.extend(more),
    "aten::insert": lambda items, index, value: items.insert(index, value),
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::reverse": lambda items: items.reverse(),
    "aten::len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    "aten::list": list,
    "aten::size": lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "aten::numel": lambda x: x.numel(),
}


@contextmanager
def replaying_torchscript(locator: Locator) -> Iterator[None]:
    """Replays every script module and function that is called inside the block."""
    with ExitStack() as undo:
        for kind in (torch.ScriptMethod, torch.jit.ScriptFunction):
            undo.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            setattr(kind, "__call__", _replacing(kind.__call__, locator))  # noqa: B010
        yield


def _replacing(run: Callable[..., Any], locator: Locator) -> Callable[..., Any]:
    def call(script: Any, *args: Any, **kwargs: Any) -> Any:
        graph = _replayable_graph(script)
        if graph is None:
            with deny_export():  # torch would otherwise call the Python source, wrongly
                return run(script, *args, **kwargs)
        args = (script.owner, *args) if isinstance(script, torch.ScriptMethod) else args
        declared = script.schema.arguments[len(args) :]
        rest = [kwargs.get(argument.name, argument.default_value) for argument in declared]
        (result,) = _Replay(locator).block(graph, [*args, *rest])
        locator.replaying = None
        return result

    return call


def _replayable_graph(script: Any) -> Any:
    if "(__torch__.torch.classes." in str(script.schema):  # a method of a C++ class
        return None
    graph = inlined_graph(script)
    return graph if _can_replay(graph) else None


def _can_replay(block: Any) -> bool:
    """Scripted code can do far more than a trace: define classes, set attributes, call Python."""
    return all(
        (node.kind() in _STRUCTURAL or node.kind() in _CONTROL or _is_operator(node.schema()))
        and all(map(_can_replay, node.blocks()))
        for node in block.nodes()
    )


def _is_operator(schema_text: str) -> bool:
    """A list or dict reaches an operator as a copy, so a write to it would be lost."""
    return "::" in schema_text and not re.search(r"[\])]\(\w!\)|\.\.\.", schema_text)


class _Replay:
    def __init__(self, locator: Locator) -> None:
        self._locator, self._caller = locator, locator()
        self._values: dict[int, Any] = {}

    def block(self, block: Any, inputs: list[Any]) -> list[Any]:
        self._store(block.inputs(), inputs)
        for node in block.nodes():
            results = self._run(node, self._load(node.inputs()))
            if node.outputsSize() == 1 and node.kind() not in _RETURN_A_LIST:
                results = [results]
            self._store(node.outputs(), results if node.outputsSize() else [])
        return self._load(block.outputs())

    def _load(self, names: Any) -> list[Any]:
        return [self._values[name.unique()] for name in names]

    def _store(self, names: Any, values: Any) -> None:
        self._values.update(zip((name.unique() for name in names), values, strict=True))

    def _run(self, node: Any, args: list[Any]) -> Any:
        kind = node.kind()
        if kind == "prim::Constant":
            return node.output().toIValue()
        if kind == "prim::GetAttr":
            return getattr(args[0], node.s("name"))
        if kind in _STRUCTURAL:
            return _STRUCTURAL[kind](*args)
        self._locator.replaying = self._origin(node)
        if kind == "prim::If":
            taken, other = node.blocks()
            return self.block(taken if args[0] else other, [])
        if kind == "prim::Loop":
            return self._loop(next(node.blocks()), *args)
        if kind == "prim::RaiseException":
            raise RuntimeError(args[0])
        if kind == "aten::slice" and not isinstance(args[0], Tensor):
            return args[0][slice(*args[1:])]
        # A trace does arithmetic on sizes with 0-d tensors. A dynamic size stays a number.
        on_numbers = ON_NUMBERS.get(kind.partition("::")[2].rstrip("_"))
        if on_numbers and _is_size_arithmetic(args):
            return on_numbers(*(x.item() if isinstance(x, Tensor) else x for x in args))
        return _operator(node.schema())(args)

    def _loop(self, body: Any, most: int, go_on: bool, *carried: Any) -> Any:
        for step in range(most):
            if not go_on:
                break
            go_on, *carried = self.block(body, [step, *carried])  # type: ignore[assignment]
        return carried

    def _origin(self, node: Any) -> Origin:
        frames = [(a or c, int(b or d)) for a, b, c, d in _FRAME.findall(node.sourceRange())]
        frames = list(takewhile(lambda frame: not frame[0].endswith("_trace.py"), frames))
        modules = re.findall(r"([^.()]+)\(([^()]*)\)", node.getModuleHierarchy())
        names, kinds = zip((self._caller.module, self._caller.module_type), *modules, strict=True)
        return Origin(".".join(filter(None, names)), kinds[-1], *best_line(frames))


_RETURN_A_LIST = {"prim::If", "prim::Loop", "prim::ListUnpack", "prim::TupleUnpack"}
_CONTROL = {"prim::Constant", "prim::GetAttr", "prim::If", "prim::Loop", "prim::RaiseException"}


def _is_size_arithmetic(args: list[Any]) -> bool:
    if any(isinstance(x, list | FakeTensor) or getattr(x, "ndim", 0) for x in args):
        return False
    return any(isinstance(x, SYMBOLIC) for x in args)


@cache
def _operator(schema_text: str) -> Callable[[list[Any]], Any]:
    schema = parse_schema(schema_text)
    namespace, name = schema.name.split("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    wants_tensor = [str(argument.type) == "Tensor" for argument in schema.arguments]
    keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]

    def call(args: list[Any]) -> Any:
        if any(isinstance(x, SYMBOLIC) for x in leaves(args)):
            args = [_as_tensor(x) if wanted else x for x, wanted in zip(args, wants_tensor)]  # noqa: B905
        split = len(args) - len(keywords)
        return op(*args[:split], **dict(zip(keywords, args[split:], strict=True)))

    return call


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, SYMBOLIC) else value
