"""The pass that leaves only native operators, by rules and PyTorch's own decompositions."""

import traceback
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from patcher.errors import Unsupported, summarize
from patcher.graph.exactness import decisive_nodes
from patcher.graph.ir import Program, family_of, leaves, map_leaves, origin_of, type_of
from patcher.graph.operators import is_random
from patcher.graph.recorder import Args, Kwargs
from patcher.graph.sizes import settle
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.lowering.native import NATIVE, Kind
from patcher.lowering.rewriter import Rewriter, fingerprint
from patcher.lowering.rules import ALIAS, COMPLEX, EXACT
from patcher.lowering.simplify import SIMPLIFICATIONS
from patcher.plugins import RULES, Patch
from patcher.report.findings import Finding
from patcher.report.summary import AppliedPatch
from patcher.torch_private import OpOverload, decompositions

Handlers = Mapping[Kind, Callable[..., Any]]

DECOMPOSED = "pnnx has no correct conversion, and its own definition in PyTorch stands in"


@dataclass(eq=False)
class _Application:
    name: str
    why: str


class NotFused(Exception):
    """Raised by a handler that came close. The message says what stood in the way."""


class _Crash(Exception):
    """A rule's own fault. No other rule is tried, for that would hide it."""

    @staticmethod
    def of(patch: Patch, error: Exception) -> "_Crash":
        advice = "please report it" if patch.is_built_in else "fix it, or raise Unsupported in it"
        return _Crash(
            f"the rule {patch.name} failed with {summarize(error)}",
            f"this is a fault in the rule: {advice}",
            "".join(traceback.format_exception(error)),
        )


class Lowerer(Rewriter):
    """`handlers` are a later pass's own work on native calls. They may use any operator."""

    def __init__(self, program: Program, disabled: Collection[str], handlers: Handlers) -> None:
        super().__init__(program)
        self._application: _Application | None = None
        self._disabled, self._handlers = disabled, handlers
        self._running: list[Hashable] = []
        self._visited: Any = None
        self._decisive = set() if handlers else decisive_nodes(program)
        self.declined: Counter[str] = Counter()  # why a handler left a call as it was

    def visit(self, node: Node, args: Args, kwargs: Kwargs) -> Any:
        self._visited = node.target
        if node.meta.get("sized_by_values"):
            why = "the size of its result depends on the values, and an ncnn graph's cannot"
            advice = "return a mask or a topk of fixed size, and filter it outside the model"
            return self._give_up(node.target, args, kwargs, type_of(node), why, advice)
        return self._exactly(node, args, kwargs) or super().visit(node, args, kwargs)

    def replace(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        try:
            return self._lowered(op, args, kwargs, types)
        except _Crash as crash:
            return self._give_up(op, args, kwargs, types, *crash.args)

    def _exactly(self, node: Node, args: Args, kwargs: Kwargs) -> Any:
        op: Any = node.target
        if node not in self._decisive or not family_of(node) or not self.varies(self.tensors(args)):
            return None
        is_taken = any(not patch.is_built_in for patch in self._rules(op, ""))
        call = op, map_leaves(SYMBOLIC, settle, args), kwargs, type_of(node)
        for patch in () if is_taken or _involves_complex(args, ()) else self._rules(op, EXACT):
            try:
                if result := self._attempt(patch, patch, call, []):
                    return result
            except _Crash as crash:
                return self._give_up(*call, *crash.args)
        return None

    def _lowered(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        call = op, args, kwargs, types
        is_complex = _involves_complex(args, types)
        reasons: list[str] = []
        rules = self._rules(op, COMPLEX if is_complex else "")
        # A plugin may know better than the table. Later passes see only what it let through.
        plugins = [] if self._handlers else [r for r in self._rules(op, "") if not r.is_built_in]
        for patch in plugins:
            if result := self._attempt(patch, patch, call, reasons):
                return result
        # An earlier pass has seen it.
        is_settled = bool(self._handlers) and not self.replacing and op in NATIVE
        if is_settled or (not is_complex and self._is_native(op, args, kwargs)):
            return self._keep(op, args, kwargs, types)
        shapes = op, fingerprint((args, kwargs), lambda node: str(type_of(node)))
        for patch in [patch for patch in rules if patch.is_built_in]:
            if result := self._attempt(patch, (patch, shapes), call, reasons):
                return result
        if is_random(op, args):
            why = "it draws random numbers, and ncnn has no layer for that"
            advice = "draw them outside, and pass them as an input"
            return self._give_up(*call, "; ".join(reasons) or why, advice)
        # Rules read a complex value off this call. Its definition would only limit the sizes.
        is_pair = op is torch.ops.aten.complex.default
        for function in () if reasons or is_pair else decompositions(op):
            patch = Patch(function, (), ALIAS if op.is_view else DECOMPOSED)
            key = function.__qualname__ if hasattr(function, "__qualname__") else "", shapes
            if result := self._attempt(patch, key, call, [], name=str(op.overloadpacket)):
                return result
        why = "; ".join(reasons) or "ncnn has no layer for it, and no rule replaces it"
        return self._give_up(*call, why, "write it another way, or add a @patcher.rule for it")

    def _rules(self, op: OpOverload, prefix: str) -> list[Patch]:
        names = prefix + str(op), prefix + str(op.overloadpacket)
        found = [patch for name in names for patch in reversed(RULES.by_target.get(name, []))]
        return [patch for patch in found if patch.name not in self._disabled]

    def _is_native(self, op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
        return op in NATIVE and NATIVE[op].accepts(*self.tensors(args), **kwargs)

    def _keep(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        call = op, args, kwargs, types
        for table in (SIMPLIFICATIONS, self._handlers):
            function = table.get(NATIVE[op].kind)
            try:
                if function and (result := self.apply(partial(function, op), *call)):
                    return result
            except NotFused as reason:
                self.declined[str(reason)] += 1
        result = self.builder.call(op, args, kwargs, types)
        for node in leaves(result):
            node.meta["application"] = self._application
        return result

    def _attempt(
        self, patch: Patch, key: Hashable, call: Any, reasons: list[str], name: str = ""
    ) -> Any:
        if key in self._running:  # it has led back to the very call that it replaces
            return None
        outer = self._application
        if outer is None and patch.why != ALIAS:  # the rules that it relies on go unreported
            self._application = _Application(name or patch.name, patch.why)
        self._running.append(key)
        try:
            return self.apply(patch.function, *call)
        except Unsupported as declined:
            reasons.append(str(declined))
        except Exception as error:
            if not name:  # PyTorch's own definitions decline by raising anything
                raise _Crash.of(patch, error) from error
        finally:
            self._running.pop()
            self._application = outer
        return None

    def _give_up(
        self, op: Any, args: Args, kwargs: Kwargs, types: Any, why: str, advice: str, log: str = ""
    ) -> Any:
        """Keeps the call, which is reported if an output turns out to depend on it."""
        result = self.builder.call(op, args, kwargs, types)
        call = result if isinstance(result, Node) else result[0].args[0]
        name = self._visited.overloadpacket
        if op.overloadpacket is not name:
            why = f"it comes down to {op.overloadpacket}: {why}"
        message = f"{name} cannot be converted to ncnn"
        call.meta["finding"] = Finding(
            "unsupported-op", message, origin=origin_of(call), why=why, next=advice, log=log
        )
        return result


def applied_rules(program: Program) -> list[AppliedPatch]:
    """The rules that the first pass used for something that reaches an output."""
    applications = dict.fromkeys(node.meta.get("application") for node in program.live_nodes())
    counts = Counter((each.name, each.why) for each in applications if each)
    return [AppliedPatch(name, why, count) for (name, why), count in counts.items()]


def unconverted(program: Program) -> list[Finding]:
    return [node.meta["finding"] for node in program.live_nodes() if "finding" in node.meta]


def _involves_complex(args: Args, types: Any) -> bool:
    operands = [type_of(x) if isinstance(x, Node) else x for x in leaves(args)]
    return any(
        x.dtype.is_complex if isinstance(x, TensorType) else isinstance(x, complex)
        for x in (*operands, *leaves(types))
    )
