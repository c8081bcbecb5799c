import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import roi_align

from rule_cases.kit import IMAGE, INF, X, aten, bools, case, fixed, frozen, positive, signed, whole

case(
    "matmul linear add_product",
    lambda x, w, v: (
        x @ w,
        x @ v,
        F.linear(x, w.T, v),
        torch.addmm(v, x[0], w, beta=2),
        torch.addmm(fixed(4), x[0], fixed(7, 4)),
    ),
    *(X, signed(7, 7), signed(7)),
)
case("addbmm", lambda x, y: torch.addbmm(y, x, x.mT, alpha=0.5), X, signed(5, 5))
case("bilinear", lambda a, b: F.bilinear(a, b, fixed(4, 7, 3), fixed(4)), X, signed(3, 5, 3))
case(
    "cdist pdist",
    lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1), torch.cdist(a[:3], b), F.pdist(b)),
    signed(31, 3),
    signed(7, 3),
)
case(
    "grouped_matmul",
    lambda x, i: aten._grouped_mm(x, fixed(3, 8, 4), F.pad(i.cumsum(0), (0, 1), value=9).int()),
    *(signed(9, 8), whole(0, 5, 2)),
)
case("matrix_exp", torch.matrix_exp, signed(2, 5, 5))


case(
    "convolution transposed_convolution",
    lambda x: (
        F.conv2d(x, fixed(3, 4, 2, 3), padding="same"),
        F.conv1d(x[0, 0], fixed(3, 7, 2)),
        F.conv_transpose2d(x[0], fixed(4, 3, 3, 3), stride=2),
    ),
    IMAGE,
)
case(
    "traced_convolution traced_same_convolution",
    lambda x: (
        aten.convolution(x, fixed(4, 3, 3, 3), None, [2], [1], [1], True, [1], 1),
        aten._convolution_mode(x, fixed(3, 4, 3, 3), None, [1, 1], "same", [1, 1], 1),
    ),
    IMAGE,
)
case(
    "computed_convolution",
    lambda x, w: (
        F.conv2d(x, w, w[:, 0, 0, 0], 2, 1, (1, 2), 2),
        F.conv1d(x[:, :2, 0], w[:, :, 0]),
        F.conv3d(x.view(1, 2, 4, 7, 9), w[:, :, None].expand(-1, -1, 2, -1, -1), stride=(2, 1, 2)),
        F.conv_transpose2d(x, w, None, 2, 1, 1, 2),
    ),
    *(IMAGE, signed(4, 2, 3, 2)),
)
case(
    "unfold_windows fold_windows",
    lambda x: F.fold(F.unfold(x, 3, stride=2) * 2, (7, 9), 3, stride=2),
    signed(4, 7, 9),
)
case(
    "constant_pad reflection_pad replication_pad",
    lambda x: (
        aten.constant_pad_nd(x, [1, 2], 3),
        aten.reflection_pad2d(x, [1, 2, 3, 0]),
        aten.replication_pad1d(x[0], [2, 1]),
    ),
    IMAGE,
)
case(
    "pad",
    lambda x: (
        *(
            F.pad(x, (2, -1, -2, 3), mode)
            for mode in ("constant", "circular", "reflect", "replicate")
        ),
        F.pad(x, (1, 0) * 4, value=-INF),
        F.pad(x, (1, 2) * 3, "reflect"),
    ),
    IMAGE,
)
for _n, _draw in ((1, X), (2, IMAGE), (3, signed(1, 2, 5, 6, 7))):
    _avg, _max, _adaptive_avg, _adaptive_max, _unpool = (
        getattr(F, f"{name}{_n}d")
        for name in ("avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool", "max_unpool")
    )
    case(
        f"avg_pool{_n}d",
        lambda x, f=_avg: (f(x, 2), f(x, 3, 2, 1, True), f(x, 2, 2, 1, True, False)),
        _draw,
    )
    case(
        f"max_pool{_n}d",
        lambda x, f=_max: (f(x, 2), f(x, 2, 1, 1, 2), f(x, 2, 2, 1, 1, True)),
        _draw,
    )
    case(f"max_pool{_n}d_with_indices", lambda x, f=_max: f(x, 3, 2, 1, return_indices=True), _draw)
    case(
        f"adaptive_max_pool{_n}d",
        lambda x, f=_adaptive_max: (*f(x, 3, True), *f(x, 1, True)),
        _draw,
    )
    case(f"adaptive_avg_pool{_n}d", lambda x, f=_adaptive_avg: f(x[0], 3), _draw)
    case(
        f"upsample_nearest{_n}d",
        lambda x: (F.interpolate(x, 11), F.interpolate(x, scale_factor=1.7)),
        _draw,
    )
    case(
        f"upsample_nearest_exact{_n}d", lambda x: F.interpolate(x, 11, mode="nearest-exact"), _draw
    )
    _linear = ("linear", "bilinear", "trilinear")[_n - 1]
    case(
        f"upsample_{_linear}{_n}d",
        lambda x, mode=_linear: (
            F.interpolate(x, 11, None, mode, True),
            F.interpolate(x, None, 0.7, mode),
            F.interpolate(x, 1, None, mode, True),
        ),
        _draw,
    )
case(
    "max_unpool",
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(7, 9)),
    IMAGE,
)
case(
    "upsample_bicubic2d",
    lambda x: (
        F.interpolate(x, None, 1.3, "bicubic"),
        F.interpolate(x[..., :3], 8, None, "bicubic"),
    ),
    IMAGE,
)
for _mode in ("bilinear", "bicubic"):
    case(
        f"upsample_{_mode}2d_aa",
        lambda x, m=_mode: F.interpolate(x, (3, 4), mode=m, antialias=True),
        IMAGE,
    )
case(
    "grid_sample",
    lambda x, g: (
        F.grid_sample(x, fixed(2, 3, 3, 2), align_corners=True),
        F.grid_sample(fixed(2, 3, 4, 5), g, align_corners=False),
    ),
    IMAGE,
    signed(2, 3, 3, 2),
)
case(
    "pixel_shuffle pixel_unshuffle channel_shuffle",
    lambda x: (
        F.pixel_shuffle(x[0], 2),
        F.pixel_unshuffle(x[0, :, 1:, 3:], 3),
        F.channel_shuffle(x, 2),
    ),
    IMAGE,
)
case(
    "layer_norm rms_norm group_norm batch_norm instance_norm",
    lambda x, w: (
        *(
            F.layer_norm(x, (7, 9)),
            F.rms_norm(x, (7, 9), x[0, 0]),
            F.group_norm(x, 2, w),
            F.instance_norm(x),
        ),
        *(F.batch_norm(x, fixed(4), fixed(4).exp()), F.batch_norm(x, None, None, w, w, True)),
    ),
    *(IMAGE, signed(4)),
)
case(
    "layer_norm_with_statistics group_norm_with_statistics batch_norm_with_statistics",
    lambda x: (
        *aten.native_layer_norm(x, [9], fixed(9), None, 1e-3),
        *aten.native_group_norm(x, None, fixed(4), 2, 4, 63, 2, 1e-3),
        aten._native_batch_norm_legit_no_training(
            x, None, None, fixed(4), fixed(4).exp(), 0.1, 1e-3
        )[0],
    ),
    IMAGE,
)
_attend = F.scaled_dot_product_attention
case(
    "attention",
    lambda q, k, m: (
        *(_attend(q, k, k, m, enable_gqa=True), _attend(q, q, q, is_causal=True, scale=0.2)),
        *(
            _attend(q[0], k[0, :1], k[0, :1], m[0, 0] * 3.0),
            _attend(q[:1, :2], k[:1], k[:1], m[:1].expand(1, 1, 7, 3) & (fixed(7, 3) > 0)),
        ),
    ),
    *(IMAGE, signed(2, 2, 3, 9), bools(2, 1, 1, 3)),
)
case(
    "flash_attention",
    lambda q: aten._scaled_dot_product_flash_attention_for_cpu(q, q, q, 0.0, True),
    IMAGE,
)
_projections = fixed(24, 8), fixed(24), fixed(8, 8), fixed(8)
case(
    "multi_head_attention",
    lambda x: aten._native_multi_head_attention(
        x, x, x, 8, 2, *_projections, torch.eye(2, 5).bool(), True, True, 1
    ),
    signed(2, 5, 8, scale=0.3),
)
case(
    "encoder_layer",
    lambda x: aten._transformer_encoder_layer_fwd(
        x, 8, 2, *_projections, True, True, 1e-5, *[fixed(8)] * 4, *_projections[2:] * 2
    ),
    signed(2, 5, 8, scale=0.3),
)
_lstm = frozen(nn.LSTM(7, 4, 2, bidirectional=True, proj_size=3))
_gru, _rnn = frozen(nn.GRU(7, 4, bias=False, batch_first=True)), frozen(nn.RNN(7, 4, 2))
case("lstm", lambda x, h, c: (_lstm(x), _lstm(x, (h, c))), X, signed(4, 5, 3), signed(4, 5, 4))
case(
    "gru",
    lambda x, h: (_gru(x, h), _gru(x[0], h[:, 0]), _gru(x, fixed(1, 3, 4))),
    X,
    signed(1, 3, 4),
)
case("rnn", lambda x: _rnn(x[:, :1]), X)
case(
    "inverse determinant solve",
    lambda a, b: (
        torch.linalg.inv(m := a + 9 * torch.eye(3).roll(1, 0)),
        torch.linalg.det(m),
        torch.linalg.solve(m, b),
    ),
    *(signed(2, 3, 3), signed(2, 3, 2)),
)
case(
    "roi_align",
    lambda x, at: [
        roi_align(x, [torch.cat([at, at + at.flip(0)], 1)], 3, 0.9, samples, aligned)
        for samples, aligned in ((2, False), (-1, True))
    ],
    *(signed(1, 3, 9, 11), positive(4, 2)),
)
