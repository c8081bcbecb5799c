import torch
import torch.nn.functional as F

from rule_cases.kit import INF, ROWS, X, aten, bools, case, distinct, fixed, signed, special, whole

case(
    "index_select",
    lambda x, i: (x.index_select(1, i), x.index_select(2, torch.arange(40) * 3 % 7)),
    special(3, 5, 7),
    whole(0, 5, 9),
)
case(
    "embedding",
    lambda t, i: (F.embedding(i, t), F.embedding(i + 1, fixed(6, 4), 0)),
    ROWS,
    whole(0, 5, 2, 3),
)
case(
    "gather",
    lambda x, i: (x.gather(1, i), x.gather(0, i[:, :1].expand(2, 5, 6) % 3)),
    special(3, 5, 7),
    whole(0, 5, 2, 4, 6),
)
case("take", torch.take, X, whole(-105, 105, 4, 3))
case(
    "index",
    lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[i[:, None], j], x[..., fixed(7) > 0]),
    *(X, whole(-3, 3, 4), whole(-5, 5, 4)),
)
case(
    "scatter",
    lambda x, i, v: (x.scatter(1, i, v), x.scatter(1, i, -INF), x.scatter(1, i[:2, :, :4], v)),
    *(X, whole(0, 5, 3, 2, 7), X),
)
case(
    "scatter_reduce",
    lambda x, i, v: (
        [x.scatter_add(1, i, v)]
        + [
            x.scatter_reduce(1, i, v, how, include_self=own)
            for how in ("mean", "prod", "amax", "amin")
            for own in (True, False)
        ]
    ),
    *(X, whole(0, 5, 3, 4, 7), X),
)
case(
    "index_write index_add put",
    lambda x, i, v: (
        x.index_copy(1, i, v),
        x.index_fill(2, i, 2.5),
        x.index_add(1, i, v, alpha=2),
        x.put(i, v[0, :, 0], True),
    ),
    *(X, distinct(5, 3), signed(3, 3, 7)),
)
case(
    "index_put",
    lambda x, i, v: (
        x.index_put((i % 3, i), v, True),
        x.index_put((x > 0,), v[0]),
        aten.index_put(x, [None, i], v),
    ),
    *(X, distinct(5, 3), signed(7)),
)
case("masked_scatter", lambda x, m: x.masked_scatter(m, x.flip(0)), X, bools(5, 7))
case(
    "slice_scatter select_scatter diagonal_scatter as_strided_scatter",
    lambda x, v: (
        x.slice_scatter(x[:, :2] * 2, 1, 1, 5, 2),
        x.select_scatter(x[0] * 2, 0, -1),
        x.diagonal_scatter(v, 0, 1, 2),
        x.as_strided_scatter(v, (3, 5), (11, 2), 1),
    ),
    *(X, signed(3, 5)),
)
case(
    "embedding_bag",
    lambda i: [
        F.embedding_bag(i, fixed(9, 4), mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")
    ],
    whole(0, 9, 5, 3),
)
