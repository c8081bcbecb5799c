"""The rows of a batch, as transformers' `generate` reads them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import UsageError
from .manifest import Blob
from .sampling import Settings


def rows_of(blob: Blob, ids: Any, features: Any) -> np.ndarray:
    """`blob` is the input of the graph that is called first."""
    takes_ids = not blob.model_dtype.startswith("float")
    if (ids is None) == (features is None) or (takes_ids and ids is None):
        raise UsageError(f"give {blob.name}, and no other input")
    if takes_ids:
        return _id_rows(ids)
    rows = np.asarray(ids if features is None else features)
    return rows[None] if rows.ndim < len(blob.shape) else rows


def starts_of(described: Mapping[str, Any], given: Any, count: int) -> list[Any]:
    """For each row, the decoder's own prompt."""
    if given is None:
        return [None] * count
    if "start" not in described:
        raise UsageError("this model has no encoder, so it takes no decoder_input_ids")
    if len(starts := _id_rows(given)) != count:
        raise UsageError(f"decoder_input_ids must have {count} rows, not {len(starts)}")
    first, is_whole = described["start"], "speech" in described
    if described.get("takes_whole_prompt", is_whole) or (starts[:, :1] == first).any():
        return starts.tolist()
    return [[first, *start] for start in starts.tolist()]


def masks_of(
    described: Mapping[str, Any], rows: np.ndarray, given: Any, settings: Settings
) -> np.ndarray:
    """Which ids of each row are read. The files take no mask, so the others are left out."""
    if rows.dtype.kind == "f" or rows.ndim > 2:
        if not (given is None or np.all(given) or "speech" in described):
            raise UsageError("the files take no attention_mask: give one row, without padding")
        return np.ones(rows.shape[:2], bool)
    padding, has_encoder = settings.pad_token_id, "start" in described
    if given is None:  # transformers takes a pad token for padding, unless it also ends a text
        finds_padding = described.get("finds_padding", not has_encoder)
        given = (rows != padding) | (padding in settings.ends or not finds_padding)
    if (masks := np.atleast_2d(given).astype(bool)).shape != rows.shape:
        raise UsageError(f"attention_mask must be {list(rows.shape)}, not {list(masks.shape)}")
    side, rising = ("right", masks[:, ::-1]) if has_encoder else ("left", masks)
    if (rising[:, :-1] > rising[:, 1:]).any():
        raise UsageError(
            f"padding must be on the {side}; if {padding} is a token of the text, give an "
            "attention_mask that says so"
        )
    if not (masks.all() or described.get("ignores_padding", True)):
        raise UsageError("padding changes this model's text: give each row alone, without it")
    if not masks.any(1).all():
        raise UsageError("the prompt is empty")
    return masks


def padded(texts: list[list[int]], settings: Settings) -> np.ndarray:
    padding = settings.pad_token_id
    if padding is None or (padding == 0 and settings.num_beams > 1):
        padding = [*settings.ends, 0][0]
    longest = max(map(len, texts))
    return np.array([text + [padding] * (longest - len(text)) for text in texts], np.int64)


def _id_rows(ids: Any) -> np.ndarray:
    try:
        rows = np.atleast_2d(ids)
    except ValueError as error:
        raise UsageError(
            "rows of ids must be equally long: pad them, and give attention_mask"
        ) from error
    if rows.ndim != 2 or (rows.size and rows.dtype.kind not in "iu"):
        raise UsageError(f"ids must be rows of integers, not {list(rows.shape)} {rows.dtype}")
    return rows.astype(np.int64)
