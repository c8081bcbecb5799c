"""The calls in a pipeline's graph that the loader's host runs, and not ncnn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from patcher.report.findings import Origin

# Keys of a node's `meta`.
ON_HOST = "on_host"  # of an operator for which `AS_HOST_FUNCTION` has a function
DEFINES = "defines"  # the symbols that stand for the call's results
SCOPE = "scope"  # the calls of modules that it is inside, outermost first

ROUND, END = "round", "end"  # before each round of a loop whose count varies, and after the last


@dataclass(frozen=True)
class HostCall:
    """One of the interpreter's functions. In a graph it gives what it gave for the example."""

    function: str
    constants: tuple[Any, ...] = ()
    example: Any = field(default=None, compare=False)
    claim: str = field(default="", compare=False)  # of a requirement, in words

    @property
    def __name__(self) -> str:
        return self.function

    def __call__(self, *args: Any) -> Any:
        return self.example


@dataclass(frozen=True, eq=False)
class ModuleCall:
    module: nn.Module


@dataclass(frozen=True)
class Claim:
    """Something that one way through a pipeline takes for granted."""

    text: str  # ends the sentence "the files assume that"
    origin: Origin
    is_small_case: bool = False  # about a count of 0 or 1, for which there can be another path
    fixes_a_number: bool = False  # because Python wanted it as a plain one
    is_asked: bool = False  # by the pipeline's own code, and not by an operator of its operands

    @property
    def condition(self) -> str:
        """The text without its place."""
        return self.text.partition(", at ")[0]


def _index_select(given: dict[str, Any], ndim: int) -> Sequence[Any]:
    return given["self"], *[None] * (given["dim"] % ndim), given["index"]


def _named(names: str) -> Callable[[dict[str, Any], int], Sequence[Any]]:
    """A name that the operator lacks gives None, and one with a star stands for its items."""

    def operands(given: dict[str, Any], ndim: int) -> Sequence[Any]:
        lists = (given[x[1:]] if x[0] == "*" else [given.get(x)] for x in names.split())
        return [operand for each in lists for operand in each]

    return operands


# By the operator's name: the function, and its operands from the arguments and the result's rank.
AS_HOST_FUNCTION: dict[str, tuple[str, Callable[[dict[str, Any], int], Sequence[Any]]]] = {
    "slice": ("take", _named("self dim start end step")),
    "select": ("take", _named("self dim index")),
    "slice_scatter": ("put", _named("self src dim start end step")),
    "select_scatter": ("put", _named("self src dim index")),
    "index": ("index", _named("self *indices")),
    "index_select": ("index", _index_select),
    "index_put": ("scatter", _named("self values accumulate *indices")),
    **dict.fromkeys(("cat", "concat", "concatenate"), ("concat", _named("dim *tensors"))),
    "stack": ("stack", _named("dim *tensors")),
    "nonzero": ("nonzero", _named("self")),
    "repeat_interleave": ("repeat", _named("self repeats dim")),
    "sort": ("sort", _named("self dim descending k")),
    "topk": ("sort", _named("self dim largest k")),
    "searchsorted": ("search", _named("sorted_sequence self right")),
    "_unique2": ("unique", _named("self sorted")),
    "unique_consecutive": ("unique", _named("self sorted")),
    "bincount": ("histogram", _named("self weights minlength")),
    "nms": ("nms", _named("dets scores iou_threshold")),
}
