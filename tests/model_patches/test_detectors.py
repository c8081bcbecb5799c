"""torchvision's detectors give PyTorch's detections on a picture that the export never saw."""

import numpy as np
import pytest
import torch
from detectors import MAKERS, SIDE, detector

import patcher

pytestmark = pytest.mark.slow


# The two with a ResNet-50 take minutes.
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.sweep] * (x in ("retinanet", "fcos"))) for x in MAKERS],
)
def test_a_detector(name, tmp_path):
    model, (example, unseen) = detector(name), torch.rand(2, 3, SIDE, SIDE)
    patcher.export(model, tmp_path / "m.pt", ([example],), fp16=False)
    (wanted,) = model([unseen])
    got = dict(zip(wanted, patcher.load(tmp_path / "m")(unseen).values(), strict=True))
    assert len(got["scores"]) == len(wanted["scores"]) > 0
    np.testing.assert_allclose(got["scores"][:10], wanted["scores"][:10], atol=1e-3)
    for box in wanted["boxes"][:10].numpy():  # near-equal scores may trade places
        assert np.abs(got["boxes"] - box).max(1).min() < 0.1
