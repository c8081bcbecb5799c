"""torch.ao: the modules of a statically quantised model, as floats that keep to their grids."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher import module_patch

_WHY = "pnnx does not convert quantised tensors"
_PLAIN, _FUSED = "torch.ao.nn.quantized.modules", "torch.ao.nn.intrinsic.quantized.modules"
_LEVELS = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}


def _on_grid(module: Any, x: Tensor, dtype: torch.dtype = torch.quint8) -> Tensor:
    x = x.relu() if "ReLU" in type(module).__name__ else x
    scale, zero_point = float(module.scale), int(module.zero_point)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *_LEVELS[dtype])


@module_patch(f"{_PLAIN}:Quantize.forward", why=_WHY)
def quantized_input(module: Any, x: Tensor) -> Tensor:
    return _on_grid(module, x, module.dtype)


@module_patch(f"{_PLAIN}:DeQuantize.forward", why=_WHY)
def quantized_output(module: Any, x: Tensor) -> Tensor:
    return x


@module_patch(
    *(f"{_PLAIN}.conv:Conv{rank}d.forward" for rank in "123"),
    *(f"{_FUSED}.conv_relu:ConvReLU{rank}d.forward" for rank in "123"),
    why=_WHY,
)
def quantized_convolution(module: Any, x: Tensor) -> Tensor:
    padding, convolve = module.padding, getattr(F, f"conv{len(module.kernel_size)}d")
    if module.padding_mode != "zeros":
        x, padding = F.pad(x, [n for n in padding[::-1] for _ in "ab"], module.padding_mode), 0
    options = module.stride, padding, module.dilation, module.groups
    return _on_grid(module, convolve(x, module.weight().dequantize(), module.bias(), *options))


@module_patch(
    f"{_PLAIN}.linear:Linear.forward", f"{_FUSED}.linear_relu:LinearReLU.forward", why=_WHY
)
def quantized_linear(module: Any, x: Tensor) -> Tensor:
    return _on_grid(module, F.linear(x, module.weight().dequantize(), module.bias()))


@module_patch(f"{_PLAIN}.activation:Hardswish.forward", why=_WHY)
def quantized_hardswish(module: Any, x: Tensor) -> Tensor:
    return _on_grid(module, F.hardswish(x))


@module_patch(f"{_PLAIN}.activation:ReLU6.forward", why=_WHY)
def quantized_relu6(module: Any, x: Tensor) -> Tensor:
    return F.relu6(x)


@module_patch(f"{_PLAIN}.functional_modules:QFunctional.add", why=_WHY)
def quantized_sum(module: Any, x: Tensor, y: Tensor) -> Tensor:
    return _on_grid(module, x + y)


@module_patch(f"{_PLAIN}.functional_modules:QFunctional.add_relu", why=_WHY)
def quantized_positive_sum(module: Any, x: Tensor, y: Tensor) -> Tensor:
    return _on_grid(module, (x + y).relu())


@module_patch(f"{_PLAIN}.functional_modules:QFunctional.mul", why=_WHY)
def quantized_product(module: Any, x: Tensor, y: Tensor) -> Tensor:
    return _on_grid(module, x * y)


@module_patch(f"{_PLAIN}.functional_modules:QFunctional.cat", why=_WHY)
def quantized_concatenation(module: Any, x: list[Tensor], dim: int = 0) -> Tensor:
    return _on_grid(module, torch.cat(x, dim))


@module_patch(
    "torch.ao.quantization.fake_quantize:FusedMovingAvgObsFakeQuantize.forward",
    why="its one operator both observes and rounds",
)
def settled_fake_quantization(module: Any, x: Tensor) -> Any:
    if module.observer_enabled[0]:  # its scale still moves with every call
        return NotImplemented
    if not module.fake_quant_enabled[0]:
        return x
    observer = module.activation_post_process
    grid, limits = (module.scale, module.zero_point), (observer.quant_min, observer.quant_max)
    if module.is_per_channel:
        return torch.fake_quantize_per_channel_affine(x, *grid, module.ch_axis, *limits)
    return torch.fake_quantize_per_tensor_affine(x, float(grid[0]), int(grid[1]), *limits)
