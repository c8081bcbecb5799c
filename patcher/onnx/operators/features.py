"""The numeric preprocessing of classical pipelines, as scikit-learn's converter writes it."""

from itertools import pairwise

import torch
from torch import Tensor

from patcher.onnx.operators.matrices import linear
from patcher.onnx.operators.registry import choose, reads


@reads("ai.onnx.ml.ArrayFeatureExtractor")
def columns(x: Tensor, places: Tensor) -> Tensor:
    return torch.atleast_2d(x)[..., places.flatten()]


@reads("ai.onnx.ml.Binarizer")
def binarize(x: Tensor, *, threshold: float) -> Tensor:
    return (x > threshold).to(x.dtype)


@reads("ai.onnx.ml.Scaler")
def standardize(x: Tensor, *, offset: list[float], scale: list[float]) -> Tensor:
    return (x - torch.tensor(offset)) * torch.tensor(scale)


@reads("ai.onnx.ml.LinearRegressor")
def regress(
    x: Tensor, *, coefficients: list[float], targets: int, intercepts: list[float] | None = None
) -> Tensor:
    weight = torch.tensor(coefficients).reshape(targets, -1)
    return linear(torch.atleast_2d(x).float(), weight, torch.tensor(intercepts or [0.0] * targets))


@reads("TfIdfVectorizer", limits="integers, and a fixed length")
def count_ngrams(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    weights: list[float] | None = None,
) -> Tensor:
    rows, found = torch.atleast_2d(x), []
    for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1):
        grams = torch.tensor(pool_int64s[start:end]).reshape(-1, length)
        counts = torch.zeros(rows.shape[0], len(grams))
        is_wanted = min_gram_length <= length <= max_gram_length and len(grams)
        for stride in range(1, max_skip_count + 2 if length > 1 else 2) if is_wanted else ():
            if (places := rows.shape[1] - (length - 1) * stride) > 0:
                items = [rows[:, n * stride :][:, :places, None] for n in range(length)]
                hits = torch.stack([item == grams[:, n] for n, item in enumerate(items)])
                counts = counts + hits.all(0).sum(1)
        found.append(counts)
    counts = torch.cat(found, 1)
    y = counts.new_zeros(rows.shape[0], max(ngram_indexes) + 1)
    y = y.index_add(1, torch.tensor(ngram_indexes), counts)
    is_counted, is_weighed = choose("mode", mode, {"TF": (1, 0), "IDF": (0, 1), "TFIDF": (1, 1)})
    y = y if is_counted else y.clamp(max=1)
    y = y * torch.tensor(weights) if weights and is_weighed else y
    return y if x.ndim == 2 else y[0]
