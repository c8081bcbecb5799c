"""Finds the module and the source line that an operator comes from."""

import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from patcher.report.findings import Origin

_PACKAGE = Path(__file__).parents[1]
_OURS = (_PACKAGE, _PACKAGE.with_name("model_patches"))
_LAYER_FILE = re.compile(r"[\\/]nn[\\/]modules[\\/](?!module\.py)")
_SUPPORT = {"contextlib.py", "sympy"}


class Locator:
    """Reads the Python stack, unless a replayed graph has said where it is."""

    def __init__(self, root: nn.Module) -> None:
        self._paths = {id(module): path for path, module in root.named_modules()}
        self.outermost: FrameType | None = None  # the frame that calls the model
        self.replaying: Origin | None = None

    def __call__(self) -> Origin:
        return self.replaying or self._describe(self._stack())

    def of_error(self, error: BaseException) -> Origin:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        return self.replaying or self._describe(frames)

    def _stack(self) -> Iterator[tuple[FrameType, int]]:
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame is self.outermost:
                return
            yield frame, line

    def _describe(self, frames: Iterable[tuple[FrameType, int]]) -> Origin:
        module, places = None, []
        for frame, line in frames:
            code = frame.f_code
            if _is_ours(code.co_filename):
                continue
            places.append((code.co_filename, line))
            if module is None and code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                module = owner if id(owner) in self._paths else None
            if module is not None and _is_users(code.co_filename):
                break
        file, line = best_line(places)
        if module is None:
            return Origin(file=file, line=line)
        return Origin(self._paths[id(module)], type_name(module), file, line)


def type_name(module: object) -> str:
    return getattr(module, "original_name", type(module).__name__)  # a script module has the first


def best_line(places: list[tuple[str, int]]) -> tuple[str, int]:
    """From the innermost place on, the first outside torch, or else one of torch's layers."""
    layers = (place for place in places if _LAYER_FILE.search(place[0]))
    return next((place for place in places if _is_users(place[0])), next(layers, ("", 0)))


@cache
def _is_ours(file: str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in _OURS)


@cache
def _is_users(file: str) -> bool:
    parts = Path(file.replace("\\", "/")).parts
    # A model file names the torch of the machine that wrote it.
    is_torch = ("site-packages", "torch") in pairwise(parts)
    is_torch = is_torch or Path(file).is_relative_to(Path(torch.__file__).parent)
    is_generated = file.startswith(("<eval_with_key>", "<frozen"))
    return not (is_torch or is_generated or _SUPPORT.intersection(parts) or _is_ours(file))
