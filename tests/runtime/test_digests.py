"""A device keeps files by their digests, so files that differ a little must not share one."""

from itertools import combinations, product

import numpy as np

from patcher.runtime.digests import digest


def test_each_pair_of_changed_signs_has_its_own_digest():
    pairs = [*combinations(range(32), 2)]
    signs = (np.where(np.isin(np.arange(32), pair), -1, 1).astype("<f4") for pair in pairs)
    assert len({digest(each.tobytes()) for each in signs}) == len(pairs)


def test_each_setting_of_a_layer_has_its_own_digest():
    texts = [
        "".join(f"    {n}={x} " for n, x in enumerate(each)) for each in product(range(8), repeat=3)
    ]
    for shift in range(8):
        assert len({digest(b" " * shift + text.encode()) for text in texts}) == len(texts)
