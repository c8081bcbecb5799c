"""The schedule of a generator, on engines that only note what they are given."""

import numpy as np
import pytest

from patcher.runtime.caches import Cache
from patcher.runtime.interpreter import Interpreter
from patcher.runtime.manifest import CACHE, POSITIONS, Blob, Manifest, Ports
from patcher.runtime.prompts import Prompt
from patcher.runtime.schedule import generating
from patcher.runtime.texts import Dictated

FED = ["input_ids", "position_ids"]


def blob(name, **others):
    return Blob(name, name, [], "float32", "float32", None, **others)


class Counting:
    """Its cache counts the ids that it has read, and its logits hold that count."""

    def __init__(self):
        inputs = [blob("input_ids"), blob("position_ids", role=POSITIONS)]
        inputs.append(blob("count", role=CACHE, about="next"))
        self.ports, self.calls = (
            Ports("decoder", "", "", inputs, [blob("logits"), blob("next")]),
            [],
        )

    def accepted(self, given):
        return given, {}

    def supply(self, blob, sizes):
        return 0

    def run(self, inputs, sizes):
        self.calls.append((inputs["input_ids"][0].tolist(), inputs["position_ids"][0].tolist()))
        count = inputs["count"] + inputs["input_ids"].size
        return {"logits": np.array([[count]]), "next": count}


@pytest.mark.parametrize(
    ("most", "calls", "counts"),
    [
        (2, [([7, 8], [0, 1]), ([9], [2]), ([5], [3])], [3, 4]),
        (None, [([7, 8, 9], [0, 1, 2]), ([7, 8, 9, 5], [0, 1, 2, 3])], [3, 4]),
    ],
)
def test_a_prompt_is_read_in_pieces_and_the_cache_is_carried(most, calls, counts):
    engine = Counting()
    text = Dictated(Prompt([7, 8, 9]), Cache(engine.ports), [5])
    method = generating(FED, most, None)
    Interpreter({"decoder": engine}, carried=text.carried).run(method, {"text": text})
    assert engine.calls == calls
    assert np.ravel(text.logits).tolist() == counts


def test_a_schedule_comes_back_from_its_manifest(tmp_path):
    manifest = Manifest([Counting().ports], {"generate": generating(FED, 128, "features")})
    manifest.write(tmp_path / "m.json")
    assert Manifest.read(tmp_path / "m.json") == manifest
