"""Fourier transforms. A last axis holds the real part, and the imaginary one if there is one."""

import torch
from torch import Tensor

from patcher.onnx.operators.registry import reads


def _numbers(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.view_as_complex(x.contiguous())


@reads("DFT")
def transform(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int, onesided: int
) -> Tensor:
    signal, axis = _numbers(x), axis % x.ndim
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis)[..., None]
    function = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(function(signal, length, axis))


@reads("STFT")
def short_time_transform(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int
) -> Tensor:
    window = torch.ones(length or x.shape[1]) if window is None else window
    signal = x if x.ndim == 2 else _numbers(x)
    is_halved = bool(onesided) and not signal.is_complex()
    options = {"center": False, "onesided": is_halved, "return_complex": True}
    spectra = torch.stft(signal, window.shape[0], step, window=window, **options)  # type: ignore[arg-type]
    return torch.view_as_real(spectra).transpose(1, 2)
