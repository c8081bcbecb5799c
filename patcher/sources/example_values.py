"""Values for an input of which only the shape is known."""

import torch
from torch import Tensor

from patcher.graph.types import TensorType
from patcher.sources.memory import memory_errors

WIDEST_BOUND = 10


@memory_errors()
def example_values(name: str, wanted: TensorType, floats: str, bound: int) -> Tensor:
    """`floats` is "signed" or "positive", and integers are below `bound`."""
    shape, dtype = wanted.shape, wanted.dtype
    generator = torch.Generator().manual_seed(sum(name.encode()))
    if dtype.is_floating_point or dtype.is_complex:
        sample = torch.randn if floats == "signed" else torch.rand
        return sample(shape, generator=generator).to(dtype)
    if dtype == torch.bool or "mask" in name:
        return torch.ones(shape, dtype=dtype)  # verification adds padding
    most = 256 if dtype == torch.uint8 and bound == WIDEST_BOUND else bound
    return torch.randint(most, shape, generator=generator).to(dtype)


@memory_errors()
def resized(example: Tensor, wanted: TensorType) -> Tensor:
    """The example's values, stretched to another shape, so that masks stay masks."""
    example = example.to(wanted.dtype)
    if example.shape == wanted.shape:
        return example
    if example.ndim != len(wanted.shape):
        example = example.reshape([*[1] * (len(wanted.shape) - 1), -1])
    for dim, size in enumerate(wanted.shape):
        example = example.index_select(dim, torch.arange(size) * example.shape[dim] // size)
    if example.is_floating_point() and example.unique().numel() > 2:  # else values would tie
        noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(0))
        example = example * (1 - 0.1 * noise)
    return example if wanted.shape else example.flatten()[0]
