"""A draft that takes over the last one's .bin is the same as files written afresh."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.weights import Slot, Weight
from patcher.runtime.manifest import Manifest
from patcher.toolchain.ncnn_files import Drafts, NcnnFiles

MANIFEST = Manifest(param="m.param", bin="m.bin", inputs=[], outputs=[])
ARRAYS = [np.random.default_rng(n).random(size, np.float32) for n, size in enumerate((3, 3, 4, 6))]
WEIGHTS = [Weight.of(array, is_tagged) for array in ARRAYS for is_tagged in (False, True)]


def net_of(weights):
    return Net(tuple(Layer("Embed", f"e{n}", (), (), {}, (w,)) for n, w in enumerate(weights)))


@given(st.lists(st.lists(st.sampled_from(WEIGHTS + [w.in_fp16() for w in WEIGHTS]), max_size=5)))
def test_whatever_moves_grows_or_goes(series):
    with tempfile.TemporaryDirectory() as scratch:
        drafts, earlier = Drafts(MANIFEST, Path(scratch)), []
        for net in map(net_of, series):
            draft, afresh = drafts.write(net), NcnnFiles.write(net, MANIFEST, Path(scratch))
            assert draft.bin.read_bytes() == afresh.bin.read_bytes()
            assert draft.param.read_text() == afresh.param.read_text()
            assert not any(files.folder.exists() for files in earlier)
            earlier.append(draft)


def test_a_weight_that_stays_is_read_once(tmp_path):
    reads = []
    counted = Weight(lambda: reads.append(1) or ARRAYS[0], Slot(3))
    drafts = Drafts(MANIFEST, tmp_path)
    for other in WEIGHTS:
        drafts.write(net_of([counted, other]))
    assert len(reads) == 1
