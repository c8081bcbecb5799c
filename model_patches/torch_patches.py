"""torch.nn itself."""

from typing import Any

import torch
import torch.nn.functional as F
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


@module_patch("torch:istft", why="PyTorch's own takes a plain number as its `length`")
def istft_of_any_length(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if not isinstance(length, torch.SymInt) or return_complex:
        return NotImplemented
    hop, count = hop_length or n_fft // 4, input.shape[-1]
    window = torch.ones(win_length or n_fft) if window is None else window
    before = (n_fft - len(window)) // 2
    window = F.pad(window, (before, n_fft - len(window) - before))[:, None]
    frames = torch.fft.irfft(input, n_fft, -2, "ortho" if normalized else None) * window
    start, whole = n_fft // 2 if center else 0, n_fft + hop * (count - 1)

    def added(frames: Tensor) -> Tensor:
        line = F.fold(frames, (1, whole), (1, n_fft), stride=(1, hop)).flatten(-3)
        return line[..., start:]

    signal, overlap = added(frames), added(window.square().expand(-1, count))
    # Far enough out the window is zero, and PyTorch would refuse such a length.
    signal = signal / overlap.clamp(min=1e-11)
    return torch.ops.aten.pad(signal, [0, length])[..., :length]
