"""What quantising cost, in the measures by which users judge each kind of output."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from patcher.report.summary import QualityFigure

_DOUBT = 2  # standard errors by which a mean must miss its goal, so that chance fails no export
_RIVALS, _LOGISTIC_AS_NORMAL = 8, 1.7
_EMBEDDINGS = re.compile(r"embed|last_hidden|pool|feature")


class Kind(Enum):
    LANGUAGE = auto()  # logits of each next token
    LOGITS = auto()
    EMBEDDING = auto()
    LABELS = auto()
    SIGNAL = auto()


@dataclass(frozen=True)
class Measure:
    """Its losses are zero for a perfect result. The goal is their mean, or else their largest."""

    name: str
    goal: float
    is_worst_case: bool = False
    is_smooth: bool = True  # so that a few samples tell it well enough for a search

    def shown(self, loss: float) -> float:
        if self is NOISE:
            return -10 * math.log10(max(loss, 1e-20))
        if self is PERPLEXITY:
            return math.exp(min(loss, 50))
        return loss if self in (KL, TOKEN_KL) else 1 - loss


AGREEMENT = Measure("same top class", 0.05, is_smooth=False)
_LIKELY_CHANGES = Measure("chance of another top class", AGREEMENT.goal)  # only for the search
KL = Measure("KL divergence", 0.01)
TOKEN_KL = Measure("KL divergence", 0.02)
PERPLEXITY = Measure("perplexity over the float net's", math.log(1.01), is_smooth=False)
MEAN_COSINE = Measure("mean cosine", 0.0005)
LEAST_COSINE = Measure("least cosine", 0.001, is_worst_case=True)
NOISE = Measure("signal to noise, dB", 10**-2.5)


def kind_of(name: str, values: np.ndarray, is_float: bool, ends_in_linear: bool) -> Kind:
    if not is_float:
        return Kind.LABELS
    if values.ndim > 1 and values.shape[-1] > 1:
        if _EMBEDDINGS.search(name.lower()) and values.ndim < 4:
            return Kind.EMBEDDING
        if "logit" in name.lower() and values.ndim < 4:
            return Kind.LOGITS
        if values.ndim == 2 and (ends_in_linear or _are_probabilities(values)):
            return Kind.LOGITS
    return Kind.SIGNAL


class Quality:
    """Gathers sample after sample. `slack` multiplies every goal."""

    def __init__(self, slack: float) -> None:
        self._slack = slack
        self._sums: dict[tuple[str, Measure], np.ndarray] = defaultdict(lambda: np.zeros(4))

    def add(
        self,
        name: str,
        kind: Kind,
        expected: np.ndarray,
        actual: np.ndarray,
        ids: Sequence[int] = (),
    ) -> None:
        """`ids` are the tokens that follow the first positions of a language model's logits."""
        if not (expected.size or actual.size):
            return
        if expected.size != actual.size:  # as a selection's are: what one lacks is a difference
            fillers = (-1, -2) if kind is Kind.LABELS else (0, 0)
            shape = np.maximum(expected.shape, actual.shape)
            expected, actual = map(_padded, (expected, actual), (shape, shape), fillers)
        with np.errstate(all="ignore"):
            found = _losses(kind, expected, actual.reshape(expected.shape), ids)
        for measure, losses in found.items():
            losses = np.nan_to_num(np.ravel(losses), nan=1e6, posinf=1e6)
            sums = self._sums[name, measure]
            sums[:3] += losses.size, losses.sum(), np.square(losses, dtype=np.float64).sum()
            sums[3] = max(sums[3], losses.max(initial=0))

    def estimate(self) -> float:
        """The worst of the smooth measures, as a multiple of its goal."""
        # Perplexity rises by about the divergence, which is far less noisy.
        shares = (
            self._loss(measure, sums)
            / (self._slack * (PERPLEXITY if measure is TOKEN_KL else measure).goal)
            for (_, measure), sums in self._sums.items()
            if measure.is_smooth or not any(m.is_smooth for _, m in self._sums)
        )
        return max(shares, default=0)

    def figures(self) -> list[QualityFigure]:
        figures = []
        for (name, measure), sums in self._sums.items():
            if measure is _LIKELY_CHANGES:
                continue
            loss = self._loss(measure, sums)
            goal = self._slack * measure.goal
            (count, total, squares, _) = sums
            spread = math.sqrt(max(squares - total**2 / count, 0)) / count
            is_met = loss - (0 if measure.is_smooth else _DOUBT * spread) <= goal
            shown = measure.shown(loss), measure.shown(goal)
            figures.append(QualityFigure(name, measure.name, *shown, loss / goal, bool(is_met)))
        return figures

    @staticmethod
    def _loss(measure: Measure, sums: np.ndarray) -> float:
        return float(sums[3] if measure.is_worst_case else sums[1] / max(sums[0], 1))


def _padded(values: np.ndarray, shape: np.ndarray, filler: int) -> np.ndarray:
    widths = [(0, more) for more in shape - values.shape]
    return np.pad(values.astype(np.float64), widths, constant_values=filler)


def _losses(
    kind: Kind, want: np.ndarray, got: np.ndarray, ids: Sequence[int]
) -> dict[Measure, np.ndarray]:
    if kind is Kind.LABELS:
        return {AGREEMENT: (want != got).astype(float)}
    if kind is Kind.SIGNAL:
        return {NOISE: noise_share(want, got)}
    if kind is Kind.EMBEDDING:
        # Tokens are pooled, as they are for search. The noise shows what pooling would hide.
        a, b = (
            x.astype(np.float64).mean(1) if x.ndim == 3 else x.astype(np.float64)
            for x in (want, got)
        )
        lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
        gaps = np.where((a == b).all(-1), 0, 1 - (a * b).sum(-1) / lengths)
        return {
            MEAN_COSINE: gaps,
            LEAST_COSINE: gaps,
            **({NOISE: noise_share(want, got)} if want.ndim == 3 else {}),
        }
    if _are_probabilities(want):
        want, got = (np.log(np.maximum(x, 1e-12)) for x in (want, got))
    p, q = (_log_softmax(x.reshape(-1, x.shape[-1])) for x in (want, got))
    divergence = np.where(np.isfinite(p), np.exp(p) * (p - q), 0).sum(-1)
    if kind is Kind.LOGITS:
        changes = (p.argmax(-1) != q.argmax(-1)).astype(float)
        return {AGREEMENT: changes, KL: divergence, _LIKELY_CHANGES: _chance_of_change(p, q)}
    if not 0 < len(ids) <= len(p):
        return {TOKEN_KL: divergence}
    places = np.arange(len(ids)), np.asarray(ids)
    return {PERPLEXITY: p[places] - q[places], TOKEN_KL: divergence}


def _chance_of_change(exact: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Were the noise drawn again. A few samples tell this far better than a count of changes."""
    best = np.argsort(-exact, -1)[:, :_RIVALS]
    exact, other = (np.take_along_axis(x, best, -1) for x in (exact, other))
    noise = np.sqrt(2 * (other - exact).var(-1, ddof=1, keepdims=True)) + 1e-12
    beaten = 1 / (1 + np.exp(_LOGISTIC_AS_NORMAL * (exact[:, :1] - exact[:, 1:]) / noise))
    return 1 - (1 - beaten).prod(-1)


def noise_share(want: np.ndarray, got: np.ndarray) -> Any:
    """Each channel counts by its own power, or the usual one, so that pixels cannot hide scores."""
    want, got = (np.where(np.isfinite(want), x, 0).astype(np.float64) for x in (want, got))
    others = tuple(axis for axis in range(want.ndim) if axis != 1 or want.ndim < 3)
    power, noise = np.square(want).mean(others), np.square(got - want).mean(others)
    return np.mean(noise / np.maximum(power, np.median(power) or power.max() or 1))


def _are_probabilities(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=1e-2))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)).astype(
        np.float32
    )
