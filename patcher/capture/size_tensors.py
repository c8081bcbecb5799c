"""Small tensors of sizes, such as a picture's grid, whose elements stay symbolic in a capture."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patcher.graph.ir import leaves, map_leaves


def tensor_of_sizes(sizes: Sequence[Any]) -> Any:
    """A plain tensor, unless one of them is symbolic."""
    array = np.array(sizes, object)
    return SizeTensor(array) if _is_symbolic(array) else torch.tensor(sizes)


class SizeTensor:
    """It does integer arithmetic itself. For any other call it becomes a number or a tensor."""

    dtype, device = torch.int64, torch.device("cpu")

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.ndim = array, torch.Size(array.shape), array.ndim

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(function.__name__, function, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # such as a way to its memory, which it has none of
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            return getattr(self.as_tensor(), name)
        return lambda *args, **kwargs: _call(name, method, self, *args, **kwargs)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return map(_wrapped, self.array)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def item(self) -> Any:
        return self.array.item()

    def tolist(self) -> Any:
        return self.array.tolist()

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def dim(self) -> int:
        return self.ndim

    def as_tensor(self) -> Tensor:
        return torch.stack([torch.full((), x) for x in self.array.flat]).reshape(self.shape)


class KeepingSizes(TorchFunctionMode):
    """For the calls that would take a `SizeTensor` for a list or an int, and fix its numbers."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.as_tensor, torch.tensor) and isinstance(args[0], SizeTensor):
            return args[0]
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            args = args[0], _with_plain_bounds(args[1]), *args[2:]
        if any(isinstance(x, SizeTensor) for x in leaves((args, kwargs))):
            return _call(function.__name__, function, *args, **kwargs or {})
        return function(*args, **kwargs or {})


def _with_plain_bounds(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_plain_bounds, index))
    if not isinstance(index, slice):
        return index
    return slice(*map_leaves(SizeTensor, SizeTensor.item, (index.start, index.stop, index.step)))


def _call(name: str, function: Any, *args: Any, **kwargs: Any) -> Any:
    if (own := _ON_ARRAYS.get(name.strip("_"))) and all(map(_is_known, leaves((args, kwargs)))):
        operands, options = map_leaves((SizeTensor, Tensor), _as_array, (args, kwargs))
        if (result := own(*operands, **options)) is not None:
            return _wrapped(result)
    takes_numbers = name in _TAKE_NUMBERS

    def plain(x: SizeTensor) -> Any:
        return x.item() if x.array.size == 1 and takes_numbers else x.as_tensor()

    first = args[0].as_tensor() if isinstance(args[0], SizeTensor) and name != "arange" else args[0]
    args, kwargs = map_leaves(SizeTensor, plain, ((first, *args[1:]), kwargs))
    if name == "repeat_interleave" and args[0].numel() == 1:
        return args[0].reshape(1).expand(args[1])
    return function(*args, **kwargs)


def _is_known(x: Any) -> bool:
    """A real tensor is a constant. The others follow the model's inputs."""
    if isinstance(x, Tensor):
        return type(x) is Tensor and not x.is_floating_point() and x.dtype != torch.bool
    return not (isinstance(x, float) or (isinstance(x, torch.dtype) and x.is_floating_point))


def _as_array(x: Any) -> np.ndarray:
    return x.array if isinstance(x, SizeTensor) else np.array(x.tolist(), object)


def _is_symbolic(array: np.ndarray) -> bool:
    return any(isinstance(x, torch.SymInt) for x in array.flat)


def _wrapped(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_wrapped, result))
    return tensor_of_sizes(result.tolist() if isinstance(result, np.ndarray) else result)


def _same(x: np.ndarray, *_: Any, **__: Any) -> np.ndarray:
    return x


def _elementwise(function: Any) -> Callable[..., Any]:
    return lambda a, b: np.frompyfunc(function, 2, 1)(np.array(a, object), np.array(b, object))


def _swapped(function: Any) -> Callable[..., Any]:
    return lambda a, b: function(b, a)


def _along(function: Any, usual: int | None = None) -> Callable[..., Any]:
    return lambda x, dim=usual, dtype=None: function(x, dim)


def _repeated(x: np.ndarray, repeats: Any, dim: int | None = None) -> np.ndarray | None:
    repeats = np.array(repeats, object)
    return None if _is_symbolic(repeats) else np.repeat(x, repeats.astype(int), dim)


def _indexed(x: np.ndarray, index: Any) -> Any:
    return x[map_leaves(np.ndarray, lambda places: places.astype(int), index)]


def _largest(x: np.ndarray, *axes: Any, **options: Any) -> Any:
    return None if axes or options else reduce(torch.sym_max, x.flat)


def _padded(x: np.ndarray, pad: Sequence[int], mode: str = "", value: int | None = 0) -> Any:
    return np.array([*[value or 0] * pad[0], *x, *[value or 0] * pad[1]]) if x.ndim == 1 else None


_OPERATORS = "add", "sub", "mul", "floordiv", "mod"
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["to", "long", "int", "cpu", "clone", "detach", "contiguous"], _same),
    **{name: _elementwise(getattr(operator, name)) for name in _OPERATORS},
    **{f"r{name}": _swapped(_elementwise(getattr(operator, name))) for name in _OPERATORS},
    **{name: _along(getattr(np, name)) for name in ("sum", "prod", "cumsum")},
    "getitem": _indexed,
    "max": _largest,
    "cat": _along(np.concatenate, 0),
    "stack": _along(np.stack, 0),
    "unbind": _along(lambda x, dim: tuple(np.moveaxis(x, dim, 0)), 0),
    "unsqueeze": _along(np.expand_dims),
    "repeat_interleave": _repeated,
    "pad": _padded,
}
_TAKE_NUMBERS = {
    "__getitem__", "arange", "empty", "expand", "full", "interpolate", "linspace", "narrow", "ones",
    "repeat", "repeat_interleave", "reshape", "split", "unflatten", "view", "zeros",
}  # fmt: skip


def _forward(name: str) -> None:
    function = getattr(Tensor, name)
    setattr(SizeTensor, name, lambda self, *args: _call(name, function, self, *args))


for _name in (*_OPERATORS, "truediv", "pow"):
    _forward(f"__{_name}__")
    _forward(f"__r{_name}__")
for _name in ("getitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward(f"__{_name}__")
