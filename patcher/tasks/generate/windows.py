"""Attention within the windows of a picture or a sound, as one call with a mask.

transformers calls attention once for each window, so the number of calls would follow the size.
Its helpers that find the windows are replaced here, by their names.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patcher.capture.patch_targets import swap
from patcher.capture.size_tensors import tensor_of_sizes

_BOUNDS = "cu_seqlens"  # the argument that says where each call's patches end


@dataclass(frozen=True)
class _Windows:
    """It stands in for the bounds."""

    mask: Tensor


class _Masking(TorchFunctionMode):
    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self._mask = mask

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_attention = function is F.scaled_dot_product_attention
        return function(
            *args, **(kwargs or {}) | ({"attn_mask": self._mask} if is_attention else {})
        )


@contextmanager
def windows_as_masks(model: nn.Module) -> Iterator[None]:
    masked: dict[nn.Module, ExitStack] = {}

    def enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(windows := kwargs.get(_BOUNDS), _Windows):
            return None
        masked.setdefault(module, ExitStack()).enter_context(_Masking(windows.mask))
        return args, kwargs | {_BOUNDS: tensor_of_sizes([0, windows.mask.shape[-1]])}

    def leave(module: nn.Module, *_: Any) -> None:
        masked.pop(module, ExitStack()).close()

    with ExitStack() as undo:
        swap("transformers.vision_utils", "get_vision_window_index", _in_place, undo, model)
        for home in {type(module).__module__ for module in model.modules()}:
            for name, stand_in in _Chunks().helpers().items():
                if hasattr(sys.modules[home], name):
                    undo.enter_context(patch.object(sys.modules[home], name, stand_in))
        for module in model.modules():
            if _BOUNDS in inspect.signature(module.forward).parameters:
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _in_place(original: Callable[..., Any]) -> Callable[..., Any]:
    def order_and_windows(
        grid_thw: Any,
        spatial_merge_size: int,
        window_size: int,
        patch_size: int,
        kwargs: Any = None,
    ) -> tuple[Tensor, _Windows]:
        height, width = (size // spatial_merge_size for size in grid_thw.tolist()[0][1:])
        side = window_size // spatial_merge_size // patch_size
        rows, columns = (torch.arange(size) // side for size in (height, width))
        windows = (rows[:, None] * width + columns)[..., None].repeat(1, 1, spatial_merge_size**2)
        return torch.arange(height * width), _masked(windows)

    return order_and_windows


def _masked(windows: Tensor) -> _Windows:
    return _Windows(windows.reshape(1, 1, -1, 1) == windows.reshape(1, 1, 1, -1))


class _Chunks:
    """It stands in for their lengths. A sound's frames are halved before attention, and after."""

    def helpers(self) -> dict[str, Callable[..., Any]]:
        return {
            "chunk_and_pad_features": self._cut,
            "get_valid_indices": lambda *_, **__: self._rows(),
            "get_audio_cu_seqlens": lambda *_, **__: _masked(self._rows() // (self._width // 2)),
            "get_pool_indices": lambda *_, **__: torch.arange((self._frames + 1) // 4) * 2,
        }

    def unsqueeze(self, axis: int) -> Tensor:
        starts = torch.arange(self._frames // self._width + 1) * self._width
        return (self._frames - starts).unsqueeze(axis)

    def _rows(self) -> Tensor:
        return torch.arange((self._frames + 1) // 2)

    def _cut(self, features: Tensor, lengths: Tensor, half: int, kwargs: Any = None) -> Any:
        self._frames, self._width = frames, width = features.shape[-1], 2 * half
        padded = F.pad(features, (0, width))[:, : (frames // width + 1) * width]
        return padded.unflatten(1, (-1, width)).transpose(0, 1), self
