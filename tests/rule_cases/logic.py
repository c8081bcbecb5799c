import torch
import torch.nn.functional as F

from rule_cases.kit import INF, ROWS, X, bools, case, coarse, signed, special, whole

for _name, _op in dict(
    less=torch.lt, greater=torch.gt, less_or_equal=torch.le, greater_or_equal=torch.ge,
    equal=torch.eq, not_equal=torch.ne,
).items():  # fmt: skip
    case(
        _name,
        lambda a, b, i, op=_op: (op(a, b), op(a, 0.5), op(a, -INF), op(i, 1), op(i, i.T)),
        *(special(9, 37), special(9, 37), whole(-2, 3, 7, 7)),
    )
case("isnan isinf isfinite", lambda x: (x.isnan(), x.isinf(), x.isfinite()), special(5, 37))
case("signbit", torch.signbit, ROWS)
case(
    "logical_not logical_and logical_or logical_xor",
    lambda a, b: (a.logical_not(), a.logical_and(b), a.logical_or(b), a.logical_xor(b)),
    *(coarse(5, 37), bools(37)),
)
case(
    "bitwise_not bitwise_and bitwise_or bitwise_xor",
    lambda a, b, i: (~a, a & b, a | b, a ^ b, ~i, i & 7, a & i),
    *(bools(5, 37), bools(5, 1), whole(-99, 99, 37)),
)
case("shift_left shift_right", lambda i: (i << 3, i >> 2), whole(-99, 99, 37))
case(
    "where",
    lambda m, a, b: (torch.where(m, a, b), torch.where(m, 2.0, -INF), torch.where(m, a, INF)),
    *(bools(5, 37), special(5, 37), special(37)),
)
case(
    "masked_fill",
    lambda x, m: [(x @ x.mT).masked_fill(m, value) for value in (-INF, INF, -3.0)],
    *(X, bools(5, 5)),
)
case("nan_to_num", lambda x: (x.nan_to_num(), x.nan_to_num(1.0, 5.0, -5.0)), special(5, 37))
case("one_hot", lambda i: F.one_hot(i, 7), whole(0, 7, 3, 5))
case("tril triu", lambda x: (x.tril(-1), x.triu(2)), special(2, 5, 7))
case(
    "cast",
    lambda x: (x.long(), x.bool(), x.to(torch.uint8), x.to(torch.int8), x.bfloat16().float()),
    signed(5, 37, scale=200),
)
