"""Watches where a model puts a picture's features, and how it numbers their tokens."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patcher.errors import Unsupported
from patcher.runtime.prompts import BY_COLUMN, BY_ROW, IN_TURN, STILL, Attachment, Prompt
from patcher.tasks.generate.cache import Tensors
from patcher.tasks.generate.towers import KINDS, Found, planes_in, rows_in

MARK_NAMES = "mm_token_type_ids", "token_type_ids"
_SAME = 1e-4  # of the largest value


@dataclass(frozen=True)
class Attaching:
    """An attachment's row takes the place of an embedding. It may add to some layers' results."""

    width: int  # of an embedding
    layers: tuple[int, ...] = ()
    axes: tuple[str, ...] = (IN_TURN,)  # of the positions
    marks: str | None = None  # the argument by which a picture's tokens come to see one another

    @property
    def row_width(self) -> int:
        return self.width * (1 + len(self.layers))

    @contextmanager
    def applied(self, model: Any, rows: Tensor, is_attached: Tensor) -> Iterator[None]:
        """The rows are zeros where nothing is attached."""
        first, *others = rows.split(self.width, -1) if self.layers else [rows]

        def merge(_: nn.Module, args: Any, kwargs: Any) -> Any:
            merged = kwargs["inputs_embeds"] * (1 - is_attached[..., None]) + first
            return args, kwargs | {"inputs_embeds": merged}

        with ExitStack() as hooks:
            decoder = model.get_decoder()
            hooks.enter_context(decoder.register_forward_pre_hook(merge, with_kwargs=True))
            for number, plane in zip(self.layers, others, strict=True):
                add = lambda _, __, hidden, plane=plane: hidden + plane  # noqa: E731
                hooks.enter_context(_layers_of(decoder)[number].register_forward_hook(add))
            yield


def prompt_with(
    model: Any, shown: Sequence[tuple[Found, Tensors]], words: Callable[[int], Tensor]
) -> Tensors:
    """The inputs of `generate` for these pictures and sounds, with a few words around each."""
    ids, given, axes = [words(3)], dict[str, list[Tensor]](), dict[str, int]()
    for found, example in shown:
        tower, is_picture = found.tower, found.tower.medium.data == KINDS["picture"][1]
        made = tower.made_of(example)
        count = len(rows_in(made, (tower.planes or [*planes_in(made)])[0]))
        word = "vision" if is_picture else "audio"
        start, end = (getattr(model.config, f"{word}_{x}_token_id", None) for x in ("start", "end"))
        run = [x for x in (start, *[tower.medium.token] * count, end) if x is not None]
        ids += [torch.tensor([run]), words(2)]
        for name, x in example.items():
            given.setdefault(name, []).append(x)
            axes[name] = tower.medium.leading - 1
    inputs = {"input_ids": (whole := torch.cat(ids, 1)), "attention_mask": torch.ones_like(whole)}
    inputs |= {name: _joined(x, axes[name]) for name, x in given.items()}
    takes = inspect.signature(model.forward).parameters
    for name in [name for name in MARK_NAMES if name in takes][:1]:
        inputs[name] = (whole == getattr(model.config, "image_token_id", -1)).long()
    return inputs


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    """As a processor joins them, padded to the largest."""
    largest = np.max([x.shape for x in tensors], 0)
    sides = ([(0, n) for n in (largest - x.shape)[axis + 1 :]] for x in tensors)
    padded = [F.pad(x, np.ravel(n[::-1]).tolist()) for x, n in zip(tensors, sides, strict=True)]
    return torch.cat(padded, axis)


def watched(model: Any, found: Found, words: Callable[[int], Tensor]) -> Attaching:
    """It also gives the tower its planes."""
    tower, decoder, seen = found.tower, model.get_decoder(), dict[Any, Any]()
    inputs, layers = prompt_with(model, [(found, found.examples[0])], words), _layers_of(decoder)

    def note(key: Any, value: Any) -> None:
        seen.setdefault(key, value.clone() if isinstance(value, Tensor) else value)

    norms = [x for x in decoder.children() if "Norm" in type(x).__name__]
    with ExitStack() as hooks:
        enter = lambda _, __, kwargs: note("entry", kwargs)  # noqa: E731
        hooks.enter_context(decoder.register_forward_pre_hook(enter, with_kwargs=True))
        for n, (layer, after) in enumerate(zip(layers, [*layers[1:], *norms[-1:]], strict=False)):
            made = lambda _, __, hidden, n=n: note((n, "made"), hidden)  # noqa: E731
            read = lambda _, args, n=n: note((n, "read"), args[0] if args else None)  # noqa: E731
            hooks.enter_context(layer.register_forward_hook(made))
            hooks.enter_context(after.register_forward_pre_hook(read))
        model.generate(**inputs, max_new_tokens=1, do_sample=False, num_beams=1)
    if (embeddings := seen.get("entry", {}).get("inputs_embeds")) is None:
        raise Unsupported("the language model is not given embeddings")
    places, features = (
        inputs["input_ids"][0] == tower.medium.token,
        tower.made_of(found.examples[0]),
    )

    def plane_of(rows: Tensor, scale: Tensor) -> Any:
        for plane in planes_in(features):
            own = rows_in(features, plane)
            if own.shape == rows.shape and (own - rows).abs().max() <= _SAME * scale.abs().max():
                return plane
        raise Unsupported("the model changes the features on their way into the language model")

    tower.planes, added = [plane_of(embeddings[0, places], embeddings)], []
    for n in range(len(layers)):
        before, after = (seen.get((n, when), embeddings[0]) for when in ("made", "read"))
        are_alike = all(torch.is_tensor(x) and x.shape == embeddings.shape for x in (before, after))
        if are_alike and (gaps := after - before).any() and not gaps[0, ~places].any():
            tower.planes.append(plane_of(gaps[0, places], after))
            added.append(n)
    columns = found.pieces()[0][tower.medium.data].shape[1] if tower.medium.is_packed else None
    attachment = Attachment(tower.medium.token, embeddings[0, places].numpy(), columns)
    axes = _axes_of(seen["entry"].get("position_ids"), inputs["input_ids"][0].tolist(), attachment)
    return Attaching(embeddings.shape[-1], tuple(added), axes)


def _axes_of(positions: Tensor | None, ids: list[int], attachment: Attachment) -> tuple[str, ...]:
    if positions is None or positions.ndim < 3:
        return (IN_TURN,)
    kinds = IN_TURN, STILL, BY_ROW, BY_COLUMN
    known = Prompt(ids, [attachment], kinds).positions(0, len(ids)).tolist()
    if not all(row in known for row in positions[:, 0].tolist()):
        raise Unsupported("the model numbers a picture's tokens in a way that the runtime lacks")
    axes = [kinds[known.index(row)] for row in positions[:, 0].tolist()]
    return (
        *(axes[1:] if axes[0] == IN_TURN and STILL in axes else axes),
    )  # the first is for masks


def _layers_of(decoder: nn.Module) -> list[nn.Module]:
    lists = (x for x in decoder.modules() if isinstance(x, nn.ModuleList))
    return [*next(lists, [])]
