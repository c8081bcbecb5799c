"""Calibration data as users have it, turned into inputs of the model, one at a time."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.errors import UsageError
from patcher.report.findings import Finding
from patcher.runtime.views import Unreadable
from patcher.sources.arrays import read_arrays
from patcher.sources.spec import SOUNDS, Quantization
from patcher.sources.subject import Subject

Inputs = dict[str, Tensor]

# Tokens of a language model's samples, in turn. A short one is cheap to probe.
_WINDOWS = 128, 128, 32
_MOST_TOKENS = 256


class Calibration:
    """A sample has the inputs that its data gives. The example stands in for any others."""

    def __init__(self, subject: Subject, wanted: Quantization) -> None:
        self._subject, self._wanted = subject, wanted
        self.findings: list[Finding] = []  # of the files that were skipped so far
        self._model: Any = subject.root
        self._example = dict(zip(subject.arguments.names, subject.examples[0], strict=False))
        self._media = subject.media

    def __iter__(self) -> Iterator[Inputs]:
        given = self._wanted.calibration
        if not isinstance(given, str | os.PathLike):
            return self._from_python(given)
        if (path := Path(given).expanduser()).is_dir():
            return self._from_folder(path)
        if not path.is_file():
            raise UsageError(f"cannot read the calibration data {path}: No such file or folder")
        return (
            self._from_arrays(path)
            if path.suffix.lower() in (".npz", ".npy")
            else self._from_text(path)
        )

    def _from_python(self, examples: Iterable[Any]) -> Iterator[Inputs]:
        arguments = self._subject.arguments
        for number, example in enumerate(examples, 1):
            try:
                tensors = arguments.of_example(with_tensors(example))
            except UsageError as error:
                raise UsageError(f"calibration sample {number}: {error}") from None
            yield dict(zip(arguments.names, tensors, strict=True))

    def _from_arrays(self, path: Path) -> Iterator[Inputs]:
        read = read_arrays([str(path)])
        arrays = read if isinstance(read, dict) else dict(zip(self._example, read, strict=False))
        if len(self._example) == len(arrays) == 1:
            arrays = dict(zip(self._example, arrays.values(), strict=True))
        if len(read) > len(arrays) or arrays.keys() - self._example.keys():
            raise UsageError(f"the arrays in {path} must be among {', '.join(self._example)}")
        if len({x.shape[:1] for x in arrays.values()}) != 1 or not all(
            x.ndim for x in arrays.values()
        ):
            raise UsageError(
                f"the arrays in {path} must have a sample in each row, and equally many"
            )
        for rows in zip(*arrays.values(), strict=True):
            pairs = zip(arrays, rows, strict=True)
            yield {name: x[None] if x.ndim < self._example[name].ndim else x for name, x in pairs}

    def _from_folder(self, folder: Path) -> Iterator[Inputs]:
        inside = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
        files = [folder / x for x in inside if not any(part.startswith(".") for part in x.parts)]
        read = 0
        for path in files:
            try:
                sample = self._media.read(path)
            except Unreadable as error:
                message = f"{path} was left out of the calibration"
                self.findings.append(Finding("calibration", message, "warning", why=str(error)))
                continue
            if not (path.suffix.lower() in SOUNDS or self._media.knows_pictures):
                raise UsageError(
                    "the model does not say how it normalises images: give `mean` and `std`, "
                    "as in --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225, "
                    "or --mean 0 for pixels from 0 to 1"
                )
            read += 1
            yield sample
        if not read:
            raise UsageError(
                f"{folder} has no image or sound that can be read"
                if files
                else f"{folder} is empty"
            )

    def _from_text(self, path: Path) -> Iterator[Inputs]:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not UTF-8 text, a folder or an .npz file") from error
        tokenizer = self._media.from_hub("AutoTokenizer")
        if is_causal(self._model):
            ids, start = torch.tensor(tokenizer(text, verbose=False).input_ids), 0
            for length in cycle(self._lengths(_WINDOWS)):
                if (window := ids[None, start : start + length]).shape[1] < length:
                    return
                start += length
                yield self._media.own(
                    {"input_ids": window, "attention_mask": torch.ones_like(window)}
                )
        (longest,) = self._lengths([min(tokenizer.model_max_length, _MOST_TOKENS)])
        options = {"padding": not self._is_dynamic and "max_length", "max_length": longest}
        for line in filter(None, map(str.strip, text.splitlines())):
            yield self._media.own(tokenizer(line, truncation=True, return_tensors="pt", **options))

    @property
    def _is_dynamic(self) -> bool:
        return bool(self._subject.dynamic_axes) or self._wanted.any_length

    def _lengths(self, preferred: Iterable[int]) -> list[int]:
        return list(preferred) if self._is_dynamic else [self._subject.examples[0][0].shape[-1]]


def is_causal(model: Any) -> bool:
    return getattr(model, "can_generate", lambda: False)() and not model.config.is_encoder_decoder


def with_tensors(example: Any) -> Any:
    if isinstance(example, Mapping):
        return {key: with_tensors(value) for key, value in example.items()}
    if type(example) in (tuple, list):
        return type(example)(map(with_tensors, example))
    return torch.from_numpy(example) if isinstance(example, np.ndarray) else example
