"""What a model's outputs mean, by their names and shapes: boxes, a mask, classes or vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patcher.runtime.pictures import Picture
from patcher.runtime.sampling import log_chances

_CLASSES, _VALUES = 5, 8  # that are shown
Outputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Meaning:
    kind: str  # "boxes", "mask", "labels" or "vectors"
    rows: list[dict[str, Any]]
    mask: np.ndarray | None = field(default=None, repr=False)  # a class for each place of the input

    def as_json(self) -> dict[str, Any]:
        return {self.kind: self.rows}

    def __str__(self) -> str:
        return "\n".join(map(_line, self.rows)) or "Nothing was found."


def _line(row: dict[str, Any]) -> str:
    if "values" in row:
        flat = np.ravel(row["values"])
        values = " ".join(f"{x:.4g}" for x in flat[:_VALUES]) + " ..." * (flat.size > _VALUES)
        return f"{row['name']} {row['shape']}: {values}"
    box = f"  {[round(x) for x in row['box']]}" if "box" in row else ""
    return f"{row.get('score', row.get('share')):6.1%}  {row['label']}{box}"


def meaning_of(
    outputs: Outputs,
    labels: Sequence[str] | None,
    picture: Picture | None,
    size: tuple[int, int] | None,
    threshold: float,
) -> Meaning:
    """`size` is the width and the height of the picture that was given."""

    def named(number: Any) -> dict[str, Any]:
        is_known = labels is not None and int(number) < len(labels)
        return {
            "label": labels[int(number)] if labels and is_known else f"class {int(number)}",
            "class": int(number),
        }

    own = {name.rpartition(".")[2]: x for name, x in outputs.items()}
    first = own.get("logits", next(iter(own.values())))
    if picture and size and (found := _boxes(own, picture, len(labels or ()))):
        corners, scores, classes = found
        corners = picture.in_source(corners.reshape(-1, 2), size).reshape(-1, 4)
        kept = (n for n in np.argsort(-scores, kind="stable") if scores[n] >= threshold)
        rows = [
            {**named(classes[n]), "score": float(scores[n]), "box": corners[n].tolist()}
            for n in kept
        ]
        return Meaning("boxes", rows)
    if picture and (mask := _mask(first, picture, len(labels or ()))) is not None:
        classes, counts = np.unique(mask, return_counts=True)
        rows = [{**named(classes[n]), "share": counts[n] / mask.size} for n in np.argsort(-counts)]
        return Meaning("mask", rows, mask.astype(int))
    if labels and first.shape == (1, len(labels)):
        is_chance = first.min() >= 0 and abs(first.sum() - 1) < 1e-2
        chances = first[0] if is_chance else np.exp(log_chances(first[0]))
        best = np.argsort(-chances, kind="stable")[:_CLASSES]
        return Meaning("labels", [{**named(n), "score": float(chances[n])} for n in best])
    rows = [
        {"name": name, "shape": [*x.shape], "values": x.tolist()} for name, x in outputs.items()
    ]
    return Meaning("vectors", rows)


def _mask(scores: np.ndarray, picture: Picture, classes: int) -> np.ndarray | None:
    """Three planes are a picture, and small ones with no labels are features."""
    if scores.ndim != 4:
        return None
    is_large = scores.shape[1] != 3 and [*scores.shape[2:]] == picture.size
    if not (is_large or scores.shape[1] == classes):
        return None
    is_chance = scores.min() >= 0 and scores.max() <= 1
    return scores[0].argmax(0) if scores.shape[1] > 1 else scores[0, 0] > 0.5 * is_chance


def _boxes(outputs: Outputs, picture: Picture, classes: int) -> tuple[np.ndarray, ...] | None:
    """Their corners in the model's input, their scores and their classes."""
    if outputs.keys() >= {"boxes", "scores", "labels"}:  # as torchvision has them
        return outputs["boxes"], outputs["scores"].ravel(), outputs["labels"].ravel()
    if not outputs.keys() >= {"pred_boxes", "logits"}:  # as transformers has them
        return None
    (logits,), (centres, sides) = outputs["logits"], np.split(outputs["pred_boxes"][0], 2, 1)
    if logits.shape[1] == classes:
        chances = 1 / (1 + np.exp(-logits))
    else:  # the last is for no object
        chances = np.exp([*map(log_chances, logits)])[:, :-1]
    corners = np.hstack([centres - sides / 2, centres + sides / 2]) * (picture.size[::-1] * 2)
    return corners, chances.max(1), chances.argmax(1)
