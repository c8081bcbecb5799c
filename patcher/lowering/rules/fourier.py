"""Fourier transforms as matrix products, in factors if they are long, or as convolutions."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_fixed
from patcher.lowering.operands import require_at_most, result_shape, with_defaults
from patcher.lowering.rules import complex_rule
from patcher.lowering.rules.complex_numbers import join, parts
from patcher.lowering.rules.creation import as_tensor
from patcher.plugins import rule

aten = torch.ops.aten

LONGEST = 4096  # a transform's two matrices are 64 MiB each at this length
_LARGEST_FACTOR = 128
_LIMIT = f"a fixed length, or one of at most {LONGEST:,}"
_WINDOW_LIMIT = f"a window of at most {LONGEST:,}"


def _basis(length: int, bins: int, sign: int, scale: Any = 1) -> Tensor:
    """exp(sign 2 pi i t k / length) at [t, k]."""
    require_at_most(length, LONGEST, "points in one transform")
    turns = torch.outer(torch.arange(length), torch.arange(bins)) % length
    if not is_fixed(length):
        angles = turns / as_tensor(length) * (sign * 2 * math.pi)
        return join(angles.cos() * scale, angles.sin() * scale)
    angles = turns.double() * (sign * 2 * math.pi / length)
    # Rounding keeps the zeros exact, so that a real bin's phase is PyTorch's.
    return join(*((f(angles).round(decimals=14) * scale) for f in (torch.cos, torch.sin)))


def _shares(length: int) -> Tensor:
    """In the first half of a real signal's spectrum, most bins stand for two."""
    bins = torch.arange(length // 2 + 1)
    return torch.where((bins == 0) | (2 * bins == length), 1, 2)


def _inverse_basis(length: int, scale: Any) -> Tensor:
    """At [k, t], for that half."""
    return (_basis(length, length // 2 + 1, 1, scale) * _shares(length)).T


def _scale(normalization: int, length: int) -> Any:
    count = length if is_fixed(length) else as_tensor(length).float()
    return count ** -(normalization / 2) if normalization else 1


def _transformed(z: Tensor, dim: int, basis: Tensor) -> Tensor:
    real, imaginary = parts(basis)
    rows = z.movedim(dim, -1)
    if not z.is_complex():
        return join(rows @ real, rows @ imaginary).movedim(-1, dim)
    return (join(*parts(rows)) @ basis).movedim(-1, dim)


def _is_long(length: int) -> bool:
    return is_fixed(length) and length > LONGEST


def _rotations(steps: Tensor, period: int, sign: int) -> Tensor:
    angles = (steps % period).double() * (sign * 2 * math.pi / period)
    return join(angles.cos(), angles.sin())


def _in_factors(z: Tensor, sign: int) -> Tensor:
    """The unscaled transform of each row, by Cooley and Tukey."""
    length = z.shape[-1]
    factor = max(n for n in range(1, _LARGEST_FACTOR + 1) if length % n == 0)
    if factor in (1, length):
        is_long = length > _LARGEST_FACTOR * 4
        return (
            _as_convolution(z, sign)
            if is_long
            else _transformed(z, -1, _basis(length, length, sign))
        )
    rest = length // factor
    z = _transformed(z.reshape(-1, factor, rest), 1, _basis(factor, factor, sign))
    z = z * _rotations(torch.outer(torch.arange(factor), torch.arange(rest)), length, sign)
    return _in_factors(z.reshape(-1, rest), sign).reshape(-1, factor, rest).mT.reshape(-1, length)


def _as_convolution(z: Tensor, sign: int) -> Tensor:
    """Bluestein's form, for a length with no small factor."""
    length = z.shape[-1]
    size = 1 << (2 * length - 1).bit_length()
    chirp = _rotations(torch.arange(length).square(), 2 * length, sign)
    kernel = torch.cat([chirp, chirp.new_zeros(size - 2 * length + 1), chirp[1:].flip(0)]).conj()
    spectrum = _in_factors(join(*(F.pad(x, (0, size - length)) for x in parts(z * chirp))), -1)
    response = torch.fft.fft(kernel.to(torch.cdouble), norm="forward").to(torch.cfloat)
    return _in_factors(spectrum * response, 1)[:, :length] * chirp


@complex_rule(aten._fft_c2c, limits=_LIMIT)
def fft(z: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    for dim in dims:
        length, sign = z.shape[dim], -1 if forward else 1
        if _is_long(length):
            rows = z.movedim(dim, -1)
            flat = _in_factors(rows.reshape(-1, length), sign) * _scale(normalization, length)
            z = flat.reshape(rows.shape).movedim(-1, dim)
        else:
            z = _transformed(z, dim, _basis(length, length, sign, _scale(normalization, length)))
    return z


@complex_rule(aten._fft_r2c, limits=_LIMIT)
def real_fft(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    length, bins = x.shape[dims[-1]], result_shape()[dims[-1]]
    if _is_long(length):
        z = fft(x.float(), dims[-1:], normalization, forward=True).narrow(dims[-1], 0, bins)
    else:
        basis = _basis(length, bins, -1, _scale(normalization, length))
        z = _transformed(x.float(), dims[-1], basis)
    return fft(z, dims[:-1], normalization, forward=True)


@complex_rule(aten._fft_c2r, limits=_LIMIT)
def inverse_real_fft(z: Tensor, dims: list[int], normalization: int, length: int) -> Tensor:
    z = fft(z.narrow(dims[-1], 0, length // 2 + 1), dims[:-1], normalization, forward=False)
    if _is_long(length):
        rows = (
            F.pad(x.movedim(dims[-1], -1) * _shares(length), (0, (length - 1) // 2))
            for x in parts(z)
        )
        return fft(join(*rows), [-1], normalization, forward=False).real.movedim(-1, dims[-1])
    return _transformed(z, dims[-1], _inverse_basis(length, _scale(normalization, length))).real


def _window(window: Tensor | None, window_length: int | None, length: int) -> Tensor:
    window = torch.ones(window_length or length) if window is None else window
    before = (length - window.shape[0]) // 2
    return F.pad(window, (before, length - window.shape[0] - before))


def _stft(
    x: Tensor,
    length: int,
    hop: Any = None,
    window_length: Any = None,
    window: Any = None,
    normalized: bool = False,
    *_: Any,
) -> Any:
    window = _window(window, window_length, length)
    if x.is_complex() or window.is_complex():
        return NotImplemented
    shape = result_shape()
    bins = shape[x.ndim - 1]
    basis = _basis(length, bins, -1, _scale(normalized, length))
    kernels = (torch.cat(parts(basis), 1) * window.float()[:, None]).T[:, None]
    frames = F.conv1d(x.float().reshape(-1, 1, x.shape[-1]), kernels, stride=hop or length // 4)
    z = join(*frames.chunk(2, 1))
    return (z if len(shape) == x.ndim + 1 else torch.view_as_real(z)).reshape(shape)


@complex_rule(aten.stft.default, limits=_WINDOW_LIMIT)
def stft(*args: Any) -> Any:
    return _stft(*args)


@rule(aten.stft.default, why="ncnn has no complex numbers", limits=_WINDOW_LIMIT)
def stft_as_pairs(*args: Any) -> Any:
    return _stft(*args)


@complex_rule(aten.istft, limits=f"{_WINDOW_LIMIT}; a real signal")
def istft(z: Tensor, length: int, *rest: Any) -> Any:
    hop, window_length, window, centred, normalized, _, _, is_complex = with_defaults(
        rest, None, None, None, True, False, None, None, False
    )
    if is_complex:
        return NotImplemented
    hop, window = hop or length // 4, _window(window, window_length, length).float()
    cosines, sines = parts(_inverse_basis(length, _scale(1 if normalized else 2, length)))
    real, imaginary = parts(z.reshape(-1, *z.shape[-2:])[:, : length // 2 + 1])
    kernels = (torch.cat([cosines, -sines]) * window)[:, None]
    signal = F.conv_transpose1d(torch.cat([real, imaginary], 1), kernels, stride=hop)
    overlap = F.conv_transpose1d(
        torch.ones(1, 1, z.shape[-1]), window.square()[None, None], stride=hop
    )
    start, samples = length // 2 if centred else 0, result_shape()[-1]
    signal, overlap = (x[..., start : start + samples] for x in (signal, overlap))
    return F.pad(signal / overlap, (0, samples - signal.shape[-1])).reshape(result_shape())
