"""A draft that takes over the last one's .bin is the same as files written afresh."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from patcher.bundle.files import Drafts, Files
from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.weights import Slot, Weight
from patcher.runtime.manifest import Ports

PORTS = Ports("forward", "", "", inputs=[], outputs=[])
ARRAYS = [np.random.default_rng(n).random(size, np.float32) for n, size in enumerate((3, 3, 4, 6))]
WEIGHTS = [Weight.of(array, is_tagged) for array in ARRAYS for is_tagged in (False, True)]


def net_of(weights):
    return Net(tuple(Layer("Embed", f"e{n}", (), (), {}, (w,)) for n, w in enumerate(weights)))


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from(WEIGHTS + [w.in_fp16() for w in WEIGHTS]), max_size=5)))
def test_whatever_moves_grows_or_goes(series):
    with tempfile.TemporaryDirectory() as scratch:
        drafts, earlier = Drafts(PORTS, Path(scratch)), []
        for net in map(net_of, series):
            draft, afresh = drafts.write(net), Files.of_net(net, PORTS, Path(scratch))
            assert draft.bin.read_bytes() == afresh.bin.read_bytes()
            assert draft.param.read_text() == afresh.param.read_text()
            assert not any(files.folder.exists() for files in earlier)
            earlier.append(draft)


def test_a_weight_that_stays_is_read_once(tmp_path):
    reads = []
    counted = Weight(lambda: reads.append(1) or ARRAYS[0], Slot(3))
    drafts = Drafts(PORTS, tmp_path)
    for other in WEIGHTS:
        drafts.write(net_of([counted, other]))
    assert len(reads) == 1
