"""What a model takes in its prompt besides text, and how the decoder must be fed with it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.errors import ExportError, PatcherError, Unsupported, summarize
from patcher.report.findings import Finding
from patcher.runtime.media import PICTURE
from patcher.tasks.generate.attaching import MARK_NAMES, Attaching, prompt_with, watched
from patcher.tasks.generate.cache import Tensors
from patcher.tasks.generate.in_torch import InTorch
from patcher.tasks.generate.probes import are_alike
from patcher.tasks.generate.processor import PROBES, processed, processor_of, with_views
from patcher.tasks.generate.steps import Decoder
from patcher.tasks.generate.towers import KINDS, Found, find_tower, kinds_of

_STEPS = 3


class Media:
    """It sets the decoder's `attaching`. `run` calls a function of the model's.

    A kind that cannot be exported is left out with a warning, unless the user's example has it.
    """

    def __init__(
        self,
        decoder: Decoder,
        described: dict[str, Any],
        example: Tensors,
        left_out: dict[str, str],
        words: Callable[[int], Tensor],
        run: Callable[..., Any],
    ) -> None:
        self._decoder, self._model, self._words = decoder, decoder.model, words
        self._described, self._example = described, example
        self.found: list[Found] = []
        self.findings: list[Finding] = []
        kinds = kinds_of(self._model)
        self.processor = processor_of(self._model) if kinds else None
        for kind in kinds:
            before = decoder.attaching, dict(described)
            try:
                if kind in left_out:
                    raise Unsupported(left_out[kind])
                self.found.append(run(self._attached, kind))
            except ExportError as error:
                cause = error.__cause__ or error
                self._leave_out(kind, cause, *before)
            except Unsupported as cause:
                self._leave_out(kind, cause, *before)

    def inputs(self, found: Sequence[Found] = ()) -> Tensors:
        """Of `generate`, with two of each kind, at different sizes where it has those."""
        shown = [(x, each) for x in found or self.found for each in (x.examples * 2)[:2]]
        shown[1::2] = [
            (x, each | {x.tower.medium.data: -each[x.tower.medium.data]}) for x, each in shown[1::2]
        ]
        return prompt_with(self._model, shown, self._words)

    def _attached(self, kind: str) -> Found:
        model, data, decoder = self._model, KINDS[kind][1], self._decoder
        shown = [self._example] if data in self._example else []
        if self.processor and kind == PICTURE:
            shown = [processed(self.processor, shape) for shape in PROBES]
        found = find_tower(model, kind, shown)
        own, earlier = watched(model, found, self._words), decoder.attaching
        if earlier and own.layers != earlier.layers:
            raise Unsupported("its features enter other layers than a picture's")
        if self.processor and kind == PICTURE:
            try:
                found.tower.medium = with_views(found.tower.medium, self.processor)
            except Unsupported as cause:
                message = f"no picture settings were written, so the files take only {data}"
                self.findings.append(Finding("no-tokenizer", message, "warning", why=str(cause)))
        every = [*self.found, found]
        media = {x.tower.kind: asdict(x.tower.medium) for x in every}
        self._described |= {"media": media, "positions": [*(earlier or own).axes]}
        self._choose_marks(earlier or own, every)
        self.rows = found.tower(**found.pieces()[0])  # as an example
        return found

    def _choose_marks(self, attaching: Attaching, every: Sequence[Found]) -> None:
        inputs, described = self.inputs(every), self._described
        name = next((name for name in MARK_NAMES if name in inputs), None)
        wanted = _own_logits(self._model, inputs)

        def matches(given: Tensors, wanted: tuple[list[int], np.ndarray]) -> bool:
            ours = InTorch(described, self._decoder, {}, [x.tower for x in every])
            options = {"max_new_tokens": _STEPS, "do_sample": False, "num_beams": 1}
            arrays = {key: x.numpy() for key, x in given.items()}
            (text,) = ours.generate(**arrays, **options, min_new_tokens=_STEPS)
            steps = zip(ours.decoder.logits[-_STEPS:], wanted[1], strict=True)
            return text.tolist() == wanted[0] and all(are_alike(*pair) for pair in steps)

        for marks in dict.fromkeys((attaching.marks, name)):
            self._decoder.attaching = replace(attaching, marks=marks)
            if matches(inputs, wanted):
                break
        else:
            raise Unsupported("the model attends to or merges its features in a way of its own")
        described["marks"], unmarked = name, {key: x for key, x in inputs.items() if key != name}
        try:
            is_needed = name and matches(unmarked, _own_logits(self._model, unmarked))
        except (ValueError, TypeError):  # transformers insists on them
            is_needed = False
        described["marks"] = name if is_needed else None

    def _leave_out(
        self,
        kind: str,
        cause: BaseException,
        attaching: Attaching | None,
        described: dict[str, Any],
    ) -> None:
        why = str(cause) if isinstance(cause, PatcherError) else summarize(cause)
        data, message = KINDS[kind][1], f"the files cannot take a {kind} in a prompt"
        if data in self._example and not self._model.name_or_path:
            raise ExportError([Finding("no-attachment", message, why=why)]) from cause
        self._decoder.attaching = attaching
        self._described.clear()
        self._described |= described | {"lacks": {**described.get("lacks", {}), data: why}}
        self.findings.append(Finding("no-attachment", message, "warning", why=why))


def special_tokens(config: Any) -> Collection[int]:
    """Which a made-up text must not have, if the model takes pictures or sounds."""
    fields = config.to_dict().items()
    return [
        x for name, x in fields if name.endswith(("token_id", "token_index")) and type(x) is int
    ]


def _own_logits(model: Any, inputs: Tensors) -> tuple[list[int], np.ndarray]:
    options = {"max_new_tokens": _STEPS, "min_new_tokens": _STEPS, "do_sample": False}
    made = model.generate(
        **inputs, **options, num_beams=1, output_logits=True, return_dict_in_generate=True
    )
    return made.sequences[0].tolist(), torch.cat(made.logits).numpy()
