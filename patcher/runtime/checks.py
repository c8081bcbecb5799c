"""Refuses the inputs that a graph is not valid for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import UsageError
from .formulas import evaluate_formula
from .manifest import Blob, Ports
from .wording import in_words, written_shape

Shaped = Sequence[tuple[Blob, Sequence[int]]]


def checked_sizes(ports: Ports, fed: Shaped) -> dict[str, int]:
    """ncnn itself takes any shape, and answers a wrong one with garbage."""
    sizes = sizes_in(ports, fed)
    for blob, given in fed:
        if len(given) != len(blob.shape) or list(given) != blob.shape_at(sizes):
            where = "".join(f", with {name} = {size}" for name, size in sizes.items())
            raise UsageError(f"{blob.name} must be {written_shape(blob)}{where}; got {list(given)}")
    for name, size in sizes.items():
        least, most = ports.sizes[name]["min"], ports.sizes[name]["max"]
        if size < (1 if least is None else least) or size > (most or size):
            valid = f"from {least} to {most}" if most else f"at least {least}"
            raise UsageError(f"{name} must be {valid}; got {size}")
    for condition in ports.conditions:
        if not evaluate_formula(condition, sizes):
            words = in_words(condition, ports)
            raise UsageError(f"the sizes must meet {condition} ({words}); got {sizes}")
    return sizes


def sizes_in(ports: Ports, fed: Shaped) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for blob, given in fed:
        for wanted, size in zip(blob.shape, given, strict=False):
            if wanted in ports.sizes:
                sizes.setdefault(str(wanted), size)
    return sizes


def converted(blob: Blob, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"{blob.name} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{blob.name} must hold real numbers, not {array.dtype}")
    with np.errstate(invalid="ignore"):
        result = array.astype(blob.dtype, copy=False)
        if np.dtype(blob.model_dtype).kind != "f":
            whole = array.astype(blob.model_dtype)
            if not (np.array_equal(whole, array) and np.array_equal(result, array)):
                raise UsageError(
                    f"{blob.name} takes {blob.model_dtype} values that {blob.dtype} holds exactly"
                )
    if (
        blob.range
        and array.size
        and not blob.range[0] <= array.min() <= array.max() <= blob.range[1]
    ):
        raise UsageError(
            f"{blob.name} indexes a table, so it must be from {blob.range[0]} to {blob.range[1]}; "
            f"got {array.min()} to {array.max()}"
        )
    if blob.largest and array.size:
        extreme = max(array.max(), array.min(), key=abs)  # which is NaN if any value is
        if not abs(extreme) <= blob.largest:
            raise UsageError(
                f"{blob.name} holds {extreme:.6g}, and the files are proved only for finite values "
                f"up to {blob.largest:.3g}; export with an example that has such values"
            )
    return result
