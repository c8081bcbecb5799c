"""Cuts a model short: it ends once the named submodules have run, and returns their outputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from patcher.errors import UsageError, nearest_hint
from patcher.sources.structure import Structure, tensors_in
from patcher.sources.subject import Subject


class _Reached(BaseException):
    """Leaves the model's `forward`, past any `except Exception` in it."""


def cut_short(subject: Subject, names: Sequence[str]) -> Subject:
    if not names:
        return subject
    if (
        subject.is_foreign
        or subject.is_exported
        or isinstance(subject.root, torch.jit.ScriptModule)
    ):
        raise UsageError("`until` needs the model's Python code, and not a saved file")
    modules = dict(subject.root.named_modules(remove_duplicate=False))
    for name in (name for name in names if not name or name not in modules):
        raise UsageError(f"the model has no submodule {name!r}{nearest_hint(name, modules)}")
    wanted = {name: modules[name] for name in names}
    return subject.computed_by(partial(_run_until, subject.function, wanted))


def _run_until(
    function: Callable[..., Any], wanted: dict[str, torch.nn.Module], /, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    outputs: dict[str, Any] = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        copies = map(Tensor.clone, tensors_in(output))  # a later layer may work in place
        outputs.setdefault(name, Structure(output).fill(copies))
        if len(outputs) == len(wanted):
            raise _Reached

    with ExitStack() as hooks, suppress(_Reached):
        for name, module in wanted.items():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        function(*args, **kwargs)
    if idle := [name for name in wanted if name not in outputs]:
        raise UsageError(f"the model never calls {idle[0]}; name one of its own submodules")
    return {name: outputs[name] for name in wanted}
