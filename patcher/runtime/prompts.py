"""A prompt's ids, with the pictures and sounds that some of them stand for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from .errors import UsageError

# How a picture's tokens are numbered along one axis of the rotary positions.
IN_TURN, STILL, BY_ROW, BY_COLUMN = "in_turn", "still", "by_row", "by_column"

_KEYS = count(-1, -1)


@dataclass(frozen=True, eq=False)
class Attachment:
    """What the model makes of a picture, a tile of one, or a sound."""

    token: int  # which stands in the prompt once for each row
    features: np.ndarray
    columns: int | None = None  # if its tokens form a grid
    key: int = field(default_factory=lambda: next(_KEYS))  # which no id and no other one has


class Prompt:
    """Unless it `is_marked`, the model is not told where the attachments are, but only fed them."""

    def __init__(
        self,
        ids: Sequence[int],
        attachments: Sequence[Attachment] = (),
        axes: Sequence[str] = (IN_TURN,),
        is_marked: bool = True,
    ) -> None:
        self.ids, self.is_marked = list(ids), is_marked
        self.keys = list(ids)  # two texts with the same keys have the same cache
        self.rows: dict[int, np.ndarray] = {}  # by place
        wanted = Counter[int]()
        for each in attachments:
            wanted[each.token] += len(each.features)
        for token, rows in wanted.items():
            if (found := self.ids.count(token)) != rows:
                raise UsageError(
                    f"the prompt has the token {token} {found} times, and its pictures or sounds "
                    f"need it {rows} times"
                )
        free = {token: np.flatnonzero(np.equal(ids, token)) for token in wanted}
        self._steps = np.ones((len(axes), len(ids) + 1), np.int64)  # from each position to the next
        for each in attachments:
            places, free[each.token] = np.split(free[each.token], [len(each.features)])
            for place, row in zip(places.tolist(), each.features, strict=True):
                self.keys[place], self.rows[place] = each.key, row
            for steps, axis in zip(self._steps, axes, strict=True):
                if each.columns and is_marked and axis != IN_TURN:
                    steps[places] = _steps_through(axis, len(places) // each.columns, each.columns)

    def positions(self, start: int, end: int) -> np.ndarray:
        """Along each axis. They go on past the prompt's end."""
        first = self._steps[:, :start].sum(1, keepdims=True) + max(start - len(self.ids) - 1, 0)
        steps = np.ones((len(self._steps), end - start), np.int64)
        known = self._steps[:, start:end]
        steps[:, : known.shape[1]] = known
        return first + steps.cumsum(1) - steps

    def end_of_run(self, end: int) -> int:
        """Past any attachments that would be cut in two there."""
        while end - 1 in self.rows and end in self.rows:
            end += 1
        return end


def _steps_through(axis: str, rows: int, columns: int) -> np.ndarray:
    row, column = np.divmod(np.arange(rows * columns), columns)
    places = {STILL: row * 0, BY_ROW: row, BY_COLUMN: column}[axis]
    return np.diff(places, append=max(rows, columns))
