import torch

from rule_cases.kit import X, case, signed

case(
    "reshape permute transpose expand repeat flip",
    lambda x: (
        x.view(-1, 7),
        x.permute(-1, 0, 1),
        x.mT,
        x[:, :1].expand(2, -1, 4, -1),
        x.repeat(2, 2, 1, 1),
        x.flip(-1, 0),
    ),
    X,
)
case(
    "slice_along narrow select split split_with_sizes unbind cat stack",
    lambda x: (
        *(
            x[..., 1::3],
            x[::2, -4:],
            x.narrow(-1, -3, 2),
            x[-1],
            *x.chunk(2, 1),
            *x.split([2, 5], -1),
        ),
        *(torch.stack(x.unbind(1), -1), torch.cat([x[:0], x, x], -3)),
    ),
    X,
)
case("roll", lambda x: (x.roll(2), x.roll((1, -9), (0, 2))), X)
case("repeat_interleave", lambda x: (x.repeat_interleave(3, 1), x.repeat_interleave(2)), X)
case("unfold", lambda x: (x.unfold(-1, 3, 2), x.unfold(1, 2, 2)), X)
case("diagonal", lambda x: (x.diagonal(1, 0, 2), x.diagonal(-2, 1, 2)), X)
case("as_strided", lambda x: x.mT[1:].as_strided((4, 3), (5, 2)), X)
case(
    "zeros ones_like full copy",
    lambda x, v: (
        x + torch.zeros_like(x) + x.new_ones(7) * torch.full_like(x, 2),
        x.clone().copy_(v),
        x.clone().fill_(v[0]),
    ),
    *(X, signed(7)),
)
