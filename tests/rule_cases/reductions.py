import math

import torch

from rule_cases.kit import (
    INF,
    ROWS,
    X,
    bools,
    case,
    coarse,
    signed,
)

case(
    "total mean product amax amin softmax cumsum",
    lambda x: (
        x.sum(),
        x.sum((0, -1)),
        x.mean(0),
        x.prod(-1),
        x.max(),
        x.amin(0),
        x.softmax(-3),
        x.cumsum(-3),
    ),
    X,
)
case("any_true all_true", lambda m: (m.any(0), m.all(-1), m.any()), bools(3, 2))
case("log_softmax", lambda x: x.log_softmax(-1), signed(1, 5, 37, scale=60))
case(
    "logsumexp",
    lambda x, m: x.masked_fill(m, -INF).logsumexp(-1),
    signed(9, 3, scale=200),
    bools(9, 3),
)
case("var std", lambda x: (x.var(), x.var(1, False), x.std((0, 2), keepdim=True), x.std(False)), X)
case("var_mean std_mean", lambda x: (*torch.var_mean(x, 1, correction=2), *torch.std_mean(x)), X)
case("vector_norm", lambda x: [x.norm(p, 1) for p in (0, 1, 2, 6, 0.5, INF, -INF)], X)
case("cumprod logcumsumexp", lambda x: (x.cumprod(1), (x * 50).logcumsumexp(-1)), X)
case("cummax cummin", lambda x: (*x.cummax(1), *x.cummin(0)), coarse(5, 37))
case("argmax argmin", lambda x: (x.argmax(1), x.argmin(0, keepdim=True), x.argmax()), coarse(5, 37))
case("max_with_index min_with_index", lambda x: (*x.max(1), *x.min(0)), coarse(5, 37))
case("topk", lambda x: (*x.topk(5), *x.topk(2, 0, largest=False), *x.topk(1)), signed(3, 1001))
case(
    "sort",
    lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)),
    coarse(5, 37),
)
case("kthvalue median", lambda x: (*x.kthvalue(3), *x.median(0), x.median()), signed(6, 37))
case("nanmedian", lambda x: x.masked_fill(x > 1, math.nan).nanmedian(1), ROWS)
case("mode", lambda x: x.mode(1).values, coarse(5, 37))
case(
    "searchsorted bucketize",
    lambda x: (
        torch.searchsorted(torch.arange(-2.0, 2), x, right=True),
        torch.bucketize(x, torch.arange(-2.0, 2)),
    ),
    coarse(5, 37),
)
case("histc", lambda x: (x.histc(7, -1, 2), x.histc(5)), ROWS)
case("nonzero_static", lambda m: m.nonzero_static(size=9), bools(3, 5))
