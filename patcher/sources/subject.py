"""What is being converted: a model of any kind, with its example inputs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from patcher.counts.padded import Bounds
from patcher.errors import UsageError
from patcher.graph.types import TensorType
from patcher.report.findings import Finding, Origin
from patcher.sources.arguments import Arguments
from patcher.sources.extras import Extension, Extra, Padding
from patcher.sources.half_models import HALF_PRECISION, HalfAsFloat
from patcher.sources.media import Media
from patcher.sources.spec import Normalization
from patcher.sources.structure import tensors_in


class ForeignModel(nn.Module, ABC):
    """A model in another format. Calling it runs that format's own runtime, as the reference."""

    @abstractmethod
    def replay(self, at: Callable[[Origin | None], None], /, *args: Any, **kwargs: Any) -> Any:
        """The same call in PyTorch's operators, for capture. It tells `at` where it is."""

    @abstractmethod
    def fitted(self, subject: "Subject") -> "Subject":
        """With the branches and guards that its examples call for."""

    @abstractmethod
    def reworded(self, finding: Finding) -> Finding:
        """For someone who has the file, and no source."""


class Subject:
    """`examples` has a list of tensors for each set of inputs given.

    Sizes that differ between the first two stay dynamic.
    """

    needs_tensors = True
    is_piece = False  # of a pipeline, whose examples all say which sizes are dynamic

    def __init__(
        self,
        model: Any,
        inputs: Any,
        inputs2: Any = None,
        more: Iterable[Any] = (),
        keep_dtypes: bool = False,
    ) -> None:
        self.is_exported = isinstance(model, torch.export.ExportedProgram)
        self.is_foreign = isinstance(model, ForeignModel)
        if self.is_exported:
            model = model.module()
        if not callable(model) or isinstance(model, type):
            what = (
                f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
            )
            raise UsageError(f"the model must be an nn.Module or a function, not {what}")
        if inputs is None:
            raise UsageError("example inputs are needed: a tensor, a tuple or a dict of keywords")
        self.function: Callable[..., Any] = model
        owner = getattr(model, "__self__", model)
        self.root = owner if isinstance(owner, nn.Module) else nn.Module()
        self._is_half = any(x.dtype in HALF_PRECISION for x in self.root.parameters())
        self.traced: tuple[TensorType, ...] | None = None  # what a file was traced with
        self.reference_notes: set[str] = set()
        self.rounding_noise: float | None = None  # of a quantised file that is read as floats
        self.extensions: tuple[Extension, ...] = ()
        self.bounds: Bounds | None = None  # if sizes follow values
        self.normalization = Normalization()
        self.optional: Sequence[str] = ()
        self.arguments = Arguments(model, inputs)
        if self.needs_tensors and not self.arguments.names:
            kind = type(inputs).__name__
            raise UsageError(
                f"the inputs hold no tensor (got {kind}); give a tensor, tuple or dict"
            )
        given = [example for example in (inputs, inputs2, *more) if example is not None]
        first, *others = (
            [on_cpu(x, keep_dtypes) for x in self.arguments.of_example(each)] for each in given
        )
        others.sort(key=lambda other: shapes_of(other) == shapes_of(first))
        self.examples = [first, *others]
        for example in self.examples:
            self._check(example)

    @property
    def names(self) -> list[str]:
        return [*self.arguments.names, *(extra.name for extra in self.extra_inputs)]

    @property
    def media(self) -> Media:
        example = dict(zip(self.arguments.names, self.examples[0], strict=False))
        return Media(self.root, example, self.normalization)

    @property
    def extra_inputs(self) -> list[Extra]:
        return [extra for extension in self.extensions for extra in extension.inputs]

    @property
    def extra_outputs(self) -> list[Extra]:
        return [extra for extension in self.extensions for extra in extension.outputs]

    def extended(self, extension: Extension, values: Sequence[Sequence[Tensor]] = ()) -> "Subject":
        """`values` has, for each new input, its value in each example."""
        wider = copy.copy(self)
        wider.extensions = (*self.extensions, extension)
        wider.examples = [[*x, *(each[i] for each in values)] for i, x in enumerate(self.examples)]
        return wider

    def with_example(self, example: list[Tensor]) -> "Subject":
        other = copy.copy(self)
        other.examples = [*self.examples, example]
        return other

    def counted(self, most: int | None) -> "Subject":
        other = copy.copy(self)
        other.bounds = Bounds(most, next(iter(self.dynamic_axes), None))
        return other

    def computed_by(self, function: Callable[..., Any]) -> "Subject":
        other = copy.copy(self)
        other.function = function
        return other

    def without(self, role: str) -> "Subject":
        """Only for calling: its examples are not cut to fit."""
        narrower = copy.copy(self)
        narrower.extensions = tuple(
            x for x in self.extensions if all(extra.role != role for extra in x.outputs)
        )
        return narrower

    @property
    def dynamic_axes(self) -> list[tuple[int, int]]:
        return [
            (index, axis)
            for index, tensors in enumerate(
                zip(*self.examples[: None if self.is_piece else 2], strict=True)
            )
            for axis in range(tensors[0].ndim)
            if len({x.shape[axis] for x in tensors}) > 1
        ]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        with torch.no_grad():
            result, extras = self.run(self.function, [tensor.clone() for tensor in tensors])
        for padding in (each for each in self.extensions if isinstance(each, Padding)):
            return padding.applied(list(tensors_in((result, extras))), shapes_of(tensors))
        return (result, extras) if extras else result

    def run(
        self, function: Callable[..., Any], tensors: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        """The model's own result, and the extra outputs. `function` is the model, or replays it."""
        given = iter(tensors)
        args, kwargs = self.arguments.call([next(given) for _ in self.arguments.names])
        with ExitStack() as stack:
            extras = [
                stack.enter_context(each.around_call([next(given) for _ in each.inputs]))
                for each in self.extensions
            ]
            if self._is_half:
                stack.enter_context(HalfAsFloat())
            result = function(*args, **kwargs)
        return result, [tensor for outputs in extras for tensor in outputs]

    def _check(self, example: list[Tensor]) -> None:
        for name, a, b in zip(self.names, self.examples[0], example, strict=True):
            if a.ndim != b.ndim or a.dtype != b.dtype:
                raise UsageError(
                    f"input {name} is {list(a.shape)} {a.dtype} in the first example and "
                    f"{list(b.shape)} {b.dtype} in another; only sizes may differ"
                )
            if b.numel() == 0:
                raise UsageError(f"input {name} is empty, and ncnn has no empty tensors")


def shapes_of(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def on_cpu(tensor: Tensor, keep_dtype: bool) -> Tensor:
    if tensor.is_meta or tensor.layout != torch.strided:
        raise UsageError("example inputs must be dense tensors that hold values")
    dtype = torch.float32 if tensor.dtype in HALF_PRECISION and not keep_dtype else tensor.dtype
    return tensor.detach().to("cpu", dtype, memory_format=torch.contiguous_format, copy=True)
