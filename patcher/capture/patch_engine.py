"""Applies module patches for the length of a run, and undoes them."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from patcher.capture.patch_targets import is_borrowed, modules_for, swap
from patcher.plugins import MODULE_PATCHES, Patch
from patcher.report.findings import Finding
from patcher.sources.structure import tensors_in
from patcher.torch_private import DispatchMode, OpOverload

StandIn = Callable[[Patch, str, Callable[..., Any]], Callable[..., Any]]

_DISABLED: ContextVar[Collection[str]] = ContextVar("disabled_patches", default=())
_NO_DEVICE = re.compile(r"cuda|triton|gpu|\bcpu\b|driver|'NoneType' object", re.IGNORECASE)


@dataclass
class Applied:
    calls: Counter[Patch] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)


@contextmanager
def without_patches(names: Collection[str]) -> Iterator[None]:
    """For every run of the model in the block: the reference, probes and diagnosis too."""
    token = _DISABLED.set(names)
    try:
        yield
    finally:
        _DISABLED.reset(token)


@contextmanager
def module_patches(model: nn.Module, disabled: Collection[str]) -> Iterator[Applied]:
    """Patches the libraries that are already imported, and imports none."""
    applied = Applied()
    in_use = {kind.__module__.split(".")[0] for m in model.modules() for kind in type(m).__mro__}
    patches = [patch for name, patch in MODULE_PATCHES.by_name.items() if name not in disabled]
    patches = [patch for patch in patches if patch.name not in _DISABLED.get()]
    with _standing_in(model, patches, functools.partial(_replacement, applied)) as missing:
        for patch, target in missing:
            if target.partition(":")[0].partition(".")[0] in in_use:
                applied.findings.append(_moved(patch, target, "is not in this release"))
        yield applied


@contextmanager
def kernel_fallbacks(model: nn.Module, notes: set[str]) -> Iterator[None]:
    """For the reference: a kernel's patch is used only where the kernel itself gives no result."""
    kernels = [patch for patch in MODULE_PATCHES.by_name.values() if patch.is_kernel]
    kernels = [patch for patch in kernels if patch.name not in _DISABLED.get()]
    with _standing_in(model, kernels, functools.partial(_fallback, notes)):
        yield


@contextmanager
def _standing_in(
    model: nn.Module, patches: Iterable[Patch], make: StandIn
) -> Iterator[list[tuple[Patch, str]]]:
    """Yields the targets that do not exist."""
    missing, operators = [], {}
    with ExitStack() as undo:
        for patch, target in ((each, target) for each in patches for target in each.targets):
            name = target.partition("(")[0]
            if "::" in name:
                namespace, _, operator = name.partition("::")
                if packet := getattr(getattr(torch.ops, namespace), operator, None):
                    operators[packet] = make(patch, name, packet)
                continue
            path = target.partition(":")[2]
            for module in modules_for(target, patch.versions):
                if target.startswith("*.") and is_borrowed(module, path):
                    continue
                wrap = functools.partial(make, patch, f"{module}:{path}")
                if not swap(module, path, wrap, undo, model):
                    missing.append((patch, f"{module}:{path}"))
        if operators:
            undo.enter_context(_OperatorPatches(operators))
        yield missing


class _OperatorPatches(DispatchMode):
    def __init__(self, stand_ins: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._stand_ins.get(op.overloadpacket, op)(*args, **(kwargs or {}))


def _replacement(
    applied: Applied, patch: Patch, target: str, original: Callable[..., Any]
) -> Callable[..., Any]:
    signature = inspect.signature(patch.function)
    running: set[int | None] = set()

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            applied.findings.append(_moved(patch, target, f"takes other arguments ({error})"))
            return original(*args, **kwargs)
        owner = id(args[0]) if args and isinstance(args[0], nn.Module) else None
        if owner in running:  # the patch is calling what it replaces
            return original(*args, **kwargs)
        running.add(owner)
        try:
            result = patch.function(*args, **kwargs)
        finally:
            running.remove(owner)
        if result is NotImplemented:
            return original(*args, **kwargs)
        applied.calls[patch] += 1
        return result

    return stand_in


def _fallback(
    notes: set[str], patch: Patch, target: str, original: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        failure = None
        try:
            result = original(*args, **kwargs)
            if all(x.isfinite().all() for x in tensors_in(result)):
                return result
        except Exception as error:
            if not _is_missing_kernel(error):
                raise  # else the patch would be judged against itself on inputs that are wrong
            failure = error
        replaced = patch.function(*args, **kwargs)
        if replaced is NotImplemented and failure:
            raise failure
        if replaced is NotImplemented:
            return result
        problem = "does not run on this CPU" if failure else "overflows"
        notes.add(f"{target} {problem}, so the reference uses the patch {patch.name} for it")
        return replaced

    return stand_in


def _is_missing_kernel(error: Exception) -> bool:
    is_absent = isinstance(error, NotImplementedError | ImportError | NameError)
    return is_absent or bool(_NO_DEVICE.search(str(error)))


def _moved(patch: Patch, target: str, problem: str) -> Finding:
    return Finding(
        "patch-target",
        f"the patch {patch.name} was not applied: {target} {problem}",
        "warning",
        why=f"the patch exists because {patch.why}",
    )
