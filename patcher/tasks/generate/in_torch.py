"""The loader's generator, with the exported functions in the place of their graphs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.runtime.caches import Cache
from patcher.runtime.generation import Generator
from patcher.runtime.interpreter import Sizes, Values
from patcher.runtime.manifest import Blob, Manifest, Ports
from patcher.runtime.model import Loaded
from patcher.runtime.noise import Random
from patcher.runtime.prompts import Prompt
from patcher.runtime.schedule import GENERATE
from patcher.runtime.texts import Chosen, Request
from patcher.tasks.generate.cache import Tensors
from patcher.tasks.generate.linking import method_of
from patcher.tasks.generate.steps import DECODER, ENCODER, Decoder, Encoder
from patcher.tasks.generate.towers import Tower


class _Engine:
    def __init__(self, function: Callable[..., Tensors], ports: Ports) -> None:
        self._function, self.ports = function, ports
        self.logits: list[np.ndarray] = []  # of each call

    def accepted(self, given: Values) -> tuple[Values, Sizes]:
        return given, {}

    def supply(self, blob: Blob, sizes: Sizes) -> np.ndarray:
        return np.zeros(blob.shape_at(sizes), blob.dtype)

    def run(self, inputs: Values, sizes: Sizes) -> Values:
        made = self._function(**{name: torch.tensor(x) for name, x in inputs.items()})
        self.logits += [made["logits"][0].numpy()] if "logits" in made else []
        return {name: x.numpy() for name, x in made.items()}


class InTorch(Generator):
    """`source` is an example of the encoder's input, if there is one."""

    def __init__(
        self,
        described: dict[str, Any],
        decoder: Decoder,
        source: Tensors,
        towers: Sequence[Tower] = (),
    ) -> None:
        encoded = Encoder(decoder)(**source) if source else {}
        cache = decoder.form.empty() if decoder.form else {}
        example = decoder.arguments(torch.zeros(1, 2).long(), 0, cache | encoded)
        example["input_ids"] = example["input_ids"][:, : 2 - decoder.reads_one_token]
        self.decoder = _Engine(decoder, decoder.with_roles(_ports(DECODER, example)))
        engines = {DECODER: self.decoder}
        engines |= {ENCODER: _Engine(Encoder(decoder), _ports(ENCODER, source))} if source else {}
        graphs = [engine.ports for engine in engines.values()]
        methods = {GENERATE: method_of(graphs[0], graphs[1] if source else None)}
        manifest = Manifest(graphs, methods, generation=described)
        super().__init__(Loaded(manifest, engines, {}, Random(0), {}, False))
        self._towers = {tower.kind: tower for tower in towers}
        self.chosen_from: list[np.ndarray] = []  # the scores at each step

    def _chosen(self, prompt: Prompt, cache: Cache | None, request: Request) -> Chosen:
        def note(scores: np.ndarray, new: Sequence[int]) -> None:
            if request.adjust:
                request.adjust(scores, new)
            self.chosen_from.append(scores)

        return super()._chosen(prompt, cache, replace(request, adjust=note))

    def _tower(self, name: str) -> Callable[..., Mapping[str, np.ndarray]]:
        tower = self._towers[name]
        return lambda **piece: {"": tower(**{k: torch.tensor(x) for k, x in piece.items()}).numpy()}


def _ports(name: str, example: Tensors) -> Ports:
    def blob(name: str, x: Tensor) -> Blob:
        return Blob(name, name, [*x.shape], (kind := x.numpy().dtype.name), kind, None)

    return Ports(name, "", "", [blob(*pair) for pair in example.items()], [])
