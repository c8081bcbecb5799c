import torch
import torch.nn.functional as F

from rule_cases.kit import INF, ROWS, X, aten, bools, case, fixed, positive, signed, special, whole

case(
    "add sub rsub mul div",
    lambda x, m: (
        x.add(m, alpha=2),
        x - INF,
        torch.rsub(x, 2, alpha=3),
        x * m,
        m / x,
        m + m.flip(0),
    ),
    *(ROWS, bools(5, 37)),
)
case(
    "maximum minimum clamp clamp_max",
    lambda x, y: (x.max(y), x.min(y), x.clamp(y, y + 1), x.clamp(-INF, 0.5), x.clamp_max(y)),
    *(ROWS, signed(37)),
)
case(
    "floor_divide",
    lambda i, j: (i // 3, i // -7, i // j, torch.div(i, j, rounding_mode="trunc")),
    *(whole(-100_000, 100_000, 9, 37), whole(1, 4, 37)),
)
case("remainder", lambda i, x: (i % 3, i % -4, x % 0.7), whole(-99, 99, 9, 37), ROWS)
case("fmod", lambda i: (i.fmod(3), i.fmod(-49)), whole(-300, 300, 9, 37))
case("round_decimals", lambda x: (x.round(decimals=1), x.round(decimals=-1)), signed(37, scale=30))
case(
    "power",
    lambda x, i, p: (x**3, x**4, x**-2, x**i, 2**i, p**1.7, p**x, x.relu() ** 0.3, x**0.5),
    *(ROWS, whole(0, 6, 37), positive(5, 37)),
)
case("log", lambda m, x: (m.float().log(), x.relu().log()), bools(5, 37), ROWS)
case(
    "logaddexp", lambda m, x: torch.logaddexp(m.float().log(), m.float().log() + x), bools(37), ROWS
)
case(
    "log2 exp2 ldexp", lambda p, i: (p.log2(), p.exp2(), p.ldexp(i)), positive(37), whole(-5, 5, 37)
)
case("hypot lerp", lambda a, b: (a.hypot(b), a.lerp(b, -1.5)), ROWS, ROWS)
case("frexp nextafter", lambda a, b: (*a.frexp(), a.nextafter(b)), ROWS, ROWS)
case("fmax fmin", lambda a, b: (a.fmax(b), a.fmin(b)), special(9, 37), special(9, 37))
case("real_angle", torch.angle, ROWS)
case(
    "fake_quantize fake_quantize_with_mask",
    lambda x: (
        *aten.fake_quantize_per_tensor_affine_cachemask(x, 0.125, 3, -8, 7),
        torch.fake_quantize_per_tensor_affine(x, 0.125, 3, -8, 7),
        torch.fake_quantize_per_channel_affine(
            x, 2.0 ** -torch.arange(5), torch.zeros(5).int(), 1, -8, 7
        ),
    ),
    X,
)


case("softplus", lambda x: (F.softplus(x), F.softplus(x, 2, 1)), signed(5, 37, scale=60))
case("log_sigmoid", F.logsigmoid, signed(5, 37, scale=60))
case(
    "relu6 glu rrelu softshrink hardshrink",
    lambda x: (
        F.relu6(x),
        F.glu(x, 0),
        F.rrelu(x),
        F.softshrink(x),
        F.hardshrink(x),
    ),
    signed(6, 37, scale=4),
)
case(
    "prelu", lambda x, w: (F.prelu(x, w), F.prelu(x, fixed(1)), F.prelu(x, fixed(5))), X, signed(5)
)
