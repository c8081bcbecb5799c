import torch
import torch.nn.functional as F

from rule_cases.kit import X, case, on_complex, signed

case(
    "complex_add complex_sub complex_rsub complex_mul complex_div "
    "complex_reciprocal complex_matmul",
    on_complex(lambda z: (z + 1j, z - z.flip(0), 2 - z, z * z.real, z / (z.flip(1) + 9), z @ z.mT)),
    X,
)
case(
    "complex_exp complex_log complex_power complex_sqrt magnitude phase conjugate polar",
    on_complex(
        lambda z: (
            z.exp(),
            z.log(),
            z**3,
            z.sqrt(),
            z.abs(),
            z.angle(),
            z.conj(),
            torch.polar(z.real, z.imag),
        )
    ),
    X,
)
case(
    "view_as_complex view_as_real real_part imaginary_part "
    "complex_reshape complex_cast complex_zeros complex_fill",
    on_complex(
        lambda z: (
            torch.view_as_complex(torch.view_as_real(z) * 2).imag,
            z.real.to(z.dtype).flatten(),
            torch.zeros_like(z).copy_(z[0]),
        )
    ),
    X,
)
case(
    "complex_partwise",
    on_complex(
        lambda z: (
            z[:, [0, 3], 1::2],
            z.sum(0),
            F.pad(z, (1, 2)),
            torch.cat([z, -z]).roll(1, 2),
            *z.unbind(0),
        )
    ),
    X,
)
case(
    "fft real_fft inverse_real_fft",
    on_complex(
        lambda z: (
            torch.fft.ifft2(z),
            torch.fft.rfftn(z.real, norm="ortho"),
            torch.fft.irfft(z, 9, 1),
            torch.fft.irfft2(z),
        )
    ),
    X,
)
_window = torch.hann_window(24)
case(
    "stft istft",
    lambda x: torch.istft(
        torch.stft(x, 32, 8, 24, _window, return_complex=True) * (1 + 1j),
        32,
        8,
        24,
        _window,
        length=190,
    ),
    signed(2, 201),
)
case(
    "stft_as_pairs",
    lambda x: torch.stft(x, 24, window=_window, normalized=True, return_complex=False),
    signed(101),
)
