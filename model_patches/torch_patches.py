"""torch.nn itself."""

from typing import Any

import torch
from torch import Tensor

from patcher import module_patch


@module_patch(
    "torch.nn.modules.transformer:TransformerEncoder.forward",
    why="in eval mode it skips padding with nested tensors, and returns zeros there",
)
def encoder_padding(
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    is_nested = encoder.use_nested_tensor and torch.backends.mha.get_fastpath_enabled()
    if not is_nested or src_key_padding_mask is None or mask is not None or src.ndim != 3:
        return NotImplemented
    y = encoder.forward(src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask.bool()
    if encoder.mask_check:  # PyTorch skips the padding only if it is all at the end
        padding = padding & (padding[:, 1:] >= padding[:, :-1]).all()
    blank = y.new_zeros(y.shape[-1])
    return torch.where(padding[..., None], encoder.norm(blank) if encoder.norm else blank, y)
