"""Complex values, each held as `torch.complex(real, imaginary)` until something takes it apart."""

from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.ir import map_leaves
from patcher.lowering.operands import (
    is_constant,
    made_by,
    replaced_operator,
    result_shape,
    result_type,
)
from patcher.lowering.rules import complex_rule
from patcher.lowering.rules.creation import filled
from patcher.lowering.rules.shapes import SAME_ELEMENTS

aten = torch.ops.aten

# Linear in their tensor operands, with real coefficients: they act on each part alone.
_PARTWISE = """
    cat constant_pad_nd cumsum diagonal expand expand_as flip gather index index_select mean
    narrow neg pad permute repeat repeat_interleave roll select select_scatter slice slice_scatter
    split split_with_sizes stack sum t transpose tril triu unbind unfold index_put index_copy
    masked_fill where
"""


def parts(z: Any) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, torch.zeros_like(z)
    if is_constant(z):
        z = z.resolve_conj()
        return z.real.float(), z.imag.float()
    if (operands := made_by(z, aten.complex.default)) is None:
        raise Unsupported("its complex operand comes from an input or an unsupported operator")
    return tuple(torch.broadcast_tensors(*operands))


def join(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.complex(real.float(), imaginary.float())


def _is_real(z: Any) -> bool:
    return not (z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex))


@complex_rule(*(getattr(aten, name) for name in _PARTWISE.split()))
def complex_partwise(*args: Any, **options: Any) -> Any:
    def part(index: int) -> Any:
        def pick(x: Any) -> Any:
            is_data = not isinstance(x, Tensor) or x.is_complex() or x.is_floating_point()
            return parts(x)[index] if is_data else x

        return replaced_operator()(*map_leaves((Tensor, complex, float), pick, args), **options)

    real, imaginary = part(0), part(1)
    return join(real, imaginary) if isinstance(real, Tensor) else list(map(join, real, imaginary))


@complex_rule(*SAME_ELEMENTS)
def complex_reshape(z: Tensor, *args: Any, **options: Any) -> Tensor:
    return join(*(part.reshape(result_shape()) for part in parts(z)))


@complex_rule(aten.to, aten._to_copy, aten.type_as)
def complex_cast(z: Tensor, *args: Any, **options: Any) -> Tensor:
    dtype = result_type().dtype
    if not dtype.is_complex:
        return parts(z)[0].to(dtype)
    return torch.complex(*(part.to(dtype.to_real()) for part in parts(z)))


@complex_rule(aten.copy, aten.fill, aten.full_like, aten.new_full)
def complex_fill(*args: Any, **options: Any) -> Tensor:
    return filled(args[-1])


@complex_rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.empty_like, aten.new_empty)
def complex_zeros(*args: Any, **options: Any) -> Tensor:
    return filled(0)


@complex_rule(aten.view_as_complex)
def view_as_complex(x: Tensor) -> Tensor:
    return join(*x.unbind(-1))


@complex_rule(aten.view_as_real)
def view_as_real(z: Tensor) -> Tensor:
    return torch.stack(parts(z), -1)


@complex_rule(aten.real)
def real_part(z: Tensor) -> Tensor:
    return parts(z)[0]


@complex_rule(aten.imag)
def imaginary_part(z: Tensor) -> Tensor:
    return parts(z)[1]


@complex_rule(aten.conj, aten._conj, aten.conj_physical, aten._conj_physical)
def conjugate(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return join(real, -imaginary)


@complex_rule(aten.polar)
def polar(radius: Tensor, angle: Tensor) -> Tensor:
    return join(radius * angle.cos(), radius * angle.sin())


@complex_rule(aten.abs)
def magnitude(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return (real.square() + imaginary.square()).sqrt()


@complex_rule(aten.angle)
def phase(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return torch.atan2(imaginary, real)


@complex_rule(aten.exp)
def complex_exp(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return polar(real.exp(), imaginary)


@complex_rule(aten.log)
def complex_log(z: Tensor) -> Tensor:
    return join(magnitude(z).log(), phase(z))


@complex_rule(aten.add)
def complex_add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b * alpha if alpha != 1 else b)
    return join(p + r, q + s)


@complex_rule(aten.sub)
def complex_sub(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return complex_add(a, b, -alpha)


@complex_rule(aten.rsub)
def complex_rsub(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return complex_add(b, a, -alpha)


def _product(multiply: Any, a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b)
    if _is_real(a):
        return join(multiply(p, r), multiply(p, s))
    if _is_real(b):
        return join(multiply(p, r), multiply(q, r))
    return join(multiply(p, r) - multiply(q, s), multiply(p, s) + multiply(q, r))


@complex_rule(aten.mul)
def complex_mul(a: Any, b: Any) -> Tensor:
    return _product(torch.mul, a, b)


@complex_rule(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot)
def complex_matmul(a: Tensor, b: Tensor) -> Tensor:
    return _product(torch.matmul, a, b)


@complex_rule(aten.reciprocal)
def complex_reciprocal(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    square = real.square() + imaginary.square()
    return join(real / square, -imaginary / square)


@complex_rule(aten.div.Tensor, aten.div.Scalar)
def complex_div(a: Any, b: Any) -> Tensor:
    return a * (1 / b)


@complex_rule(aten.pow.Tensor_Scalar)
def complex_power(z: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, complex):
        return (z.log() * exponent).exp()
    return z * z if exponent == 2 else polar(magnitude(z) ** exponent, phase(z) * exponent)


@complex_rule(aten.sqrt)
def complex_sqrt(z: Tensor) -> Tensor:
    return complex_power(z, 0.5)
